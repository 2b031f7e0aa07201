"""Proxies on the way to a peer or a ledger. Only the proxy knows where the names lead."""

import asyncio
import base64
import datetime
import os
import ssl
from contextlib import asynccontextmanager, closing, suppress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding

from fedjury.contracts.client import http
from fedjury.node.config.certificates import as_pem
from fedjury.node.config.endpoints import free_loopback_endpoints, parse_endpoint
from fedjury.protocol.errors import FedjuryError
from tests.node.transport.ends import caller, greet, server

PEER, LEDGER = "north.invalid:7470", "ledger.invalid"
OK = b"HTTP/1.1 200 OK\r\n\r\n"


@pytest.fixture(autouse=True)
def no_other_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)


@pytest.fixture
def issued(tmp_path):
    """A server's context for localhost, with a certificate from the authority in ca.pem."""
    ca_key, key = Ed25519PrivateKey.generate(), Ed25519PrivateKey.generate()
    ca, host = (x509.Name.from_rfc4514_string(f"CN={name}") for name in ("Hospital", "localhost"))
    times = datetime.datetime(2000, 1, 1), datetime.datetime(2999, 1, 1)

    def issue(subject, public, *extensions):
        builder = x509.CertificateBuilder(ca, subject, public, x509.random_serial_number(), *times)
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key())
        for extension in (signer, x509.SubjectKeyIdentifier.from_public_key(public), *extensions):
            builder = builder.add_extension(extension, type(extension) is x509.BasicConstraints)
        return builder.sign(ca_key, None)

    usage = x509.KeyUsage(*[False] * 5, True, *[False] * 3)
    root = issue(ca, ca_key.public_key(), x509.BasicConstraints(True, None), usage)
    leaf = issue(host, key.public_key(), x509.SubjectAlternativeName([x509.DNSName("localhost")]))
    (tmp_path / "ca.pem").write_bytes(root.public_bytes(Encoding.PEM))
    own = tmp_path / "own.pem"
    own.write_bytes(as_pem(key.private_bytes_raw(), leaf.public_bytes(Encoding.DER)))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(own)
    return context


@asynccontextmanager
async def proxy(attend, context=None):
    """Yields its address, and the heads of the requests that it gets."""
    heads = []

    async def handle(reader, writer):
        with closing(writer), suppress(OSError, EOFError):
            heads.append(await reader.readuntil(b"\r\n\r\n"))
            await attend(reader, writer)

    async with await asyncio.start_server(handle, "127.0.0.1", ssl=context) as door:
        yield f"localhost:{door.sockets[0].getsockname()[1]}", heads


def answering(status, *headers):
    async def attend(reader, writer):
        writer.write("\r\n".join((status, *headers, "Content-Length: 0", "", "")).encode())

    return attend


def wanting(*schemes):
    return answering("HTTP/1.1 407 No", *(f"Proxy-Authenticate: {scheme}" for scheme in schemes))


async def complaints(folder, url, monkeypatch):
    """About a peer, and about a ledger."""
    monkeypatch.setenv("HTTPS_PROXY", url)
    async with caller(folder, proxy=url) as sockets:
        with pytest.raises(ConnectionError) as peer:
            await greet(sockets, PEER)
    async with http.over_http(f"https://{LEDGER}/s3cret") as transport:
        with pytest.raises(ConnectionError) as ledger:
            await transport(b"{}")
    said = str(peer.value), str(ledger.value)
    assert "s3cret" not in "".join(said)
    return said


@pytest.mark.parametrize("scheme", ["http", "https"])
async def test_calls_go_through_a_proxy(tmp_path, issued, monkeypatch, scheme):
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    (endpoint,) = free_loopback_endpoints(1)

    async def pump(reader, writer):
        with closing(writer), suppress(OSError):
            while data := await reader.read(2**16):
                writer.write(data)

    async def tunnel(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*parse_endpoint(endpoint))
        writer.write(OK)
        await asyncio.gather(pump(reader, far_writer), pump(far_reader, writer))

    async with (
        server(tmp_path, endpoint),
        proxy(tunnel, issued if scheme == "https" else None) as (place, heads),
        caller(tmp_path, proxy=f"{scheme}://site:s3cret@{place}") as sockets,
    ):
        await greet(sockets, PEER)
    assert heads[0].split()[:2] == [b"CONNECT", PEER.encode()]
    assert base64.b64encode(b"site:s3cret") in heads[0]


@pytest.mark.parametrize(
    ("attend", "user", "cause"),
    [
        (wanting("Negotiate", "NTLM"), "site:s3cret@", "the proxy wants NTLM or Negotiate"),
        (wanting('Digest realm="a, basic one", nonce="1"'), "", "the proxy wants Digest"),
        (wanting("NTLM", 'Basic realm="x"'), "site:s3cret@", "refuses the user name and password"),
        (wanting('NTLM, Basic realm="x"'), "", "wants a user name and password"),
        (answering("HTTP/1.1 403 No"), "", "the proxy forbids that address"),
        (answering("HTTP/1.1 503 No"), "", "the proxy cannot reach it"),
        (answering("SSH-2.0-OpenSSH"), "site:s3cret@", "is no HTTP proxy"),
    ],
)
async def test_a_proxys_refusal_is_named(tmp_path, monkeypatch, attend, user, cause):
    async with proxy(attend) as (place, _):
        for said in await complaints(tmp_path, f"http://{user}{place}", monkeypatch):
            assert cause in said


async def test_a_proxy_that_inspects_tls_is_named(tmp_path, issued, monkeypatch):
    async def inspect(reader, writer):
        writer.write(OK)
        await writer.start_tls(issued)

    async with proxy(inspect) as (place, _):
        for said in await complaints(tmp_path, f"http://{place}", monkeypatch):
            assert "inspects TLS, and shows a certificate of its own" in said


async def test_a_fault_in_reaching_the_proxy_is_not_blamed_on_the_far_end(
    tmp_path, issued, monkeypatch
):
    def plain(reader, writer):
        writer.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
        writer.close()

    async with (
        proxy(None, issued) as (untrusted, _),
        await asyncio.start_server(plain, "127.0.0.1") as door,
    ):
        for url, cause in {
            f"http://{free_loopback_endpoints(1)[0]}": "the proxy cannot be reached",
            f"https://{untrusted}": "the proxy's own certificate is not trusted",
            f"https://127.0.0.1:{door.sockets[0].getsockname()[1]}": "proxy does not speak TLS",
        }.items():
            for said in await complaints(tmp_path, url, monkeypatch):
                assert cause in said


async def test_no_password_from_netrc_is_sent(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password s3cret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    async with proxy(answering("HTTP/1.1 200 OK")) as (place, heads):
        monkeypatch.setenv("HTTP_PROXY", place)
        async with http.over_http(f"http://{LEDGER}") as transport:
            await transport(b"{}")
    assert heads[0].startswith(b"POST http://ledger.invalid")
    assert b"authorization" not in heads[0].lower()


async def test_a_kind_of_proxy_that_cannot_be_used_is_named(monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", "socks5://site:s3cret@localhost:1080")
    with pytest.raises(FedjuryError, match=r"^HTTPS_PROXY is not a URL like http://host:3128"):
        await http.over_http(f"https://{LEDGER}").__aenter__()


@pytest.mark.parametrize("piece", [2000, 1], ids=["slow", "trickling"])
async def test_a_ledgers_answer_has_time_for_as_long_as_it_keeps_pace(monkeypatch, piece):
    monkeypatch.setattr(http, "ANSWER_SECONDS", 0.5)

    async def drip(reader, writer):
        writer.write(f"HTTP/1.1 200 OK\r\nContent-Length: {20 * piece}\r\n\r\n".encode())
        for _ in range(20):
            await asyncio.sleep(0.05)
            writer.write(bytes(piece))
            await writer.drain()

    async with proxy(drip) as (place, _), http.over_http(f"http://{place}") as transport:
        if piece > 1:
            assert await transport(b"{}") == bytes(20 * piece)
        else:
            with pytest.raises(ConnectionError, match="takes too long"):
                await transport(b"{}")
