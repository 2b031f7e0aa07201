import asyncio
import socket
import ssl
from contextlib import AsyncExitStack, closing, suppress

import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding

from fedjury.node.config.endpoints import free_loopback_endpoints, parse_endpoint
from fedjury.node.transport import listener
from fedjury.node.transport.tls import Credential
from fedjury.protocol.errors import FedjuryError
from tests.node.transport.ends import MEMBER, SERVER, STRANGER, caller, greet, server


@pytest.fixture
def endpoint():
    return free_loopback_endpoints(1)[0]


@pytest.mark.parametrize(("bound", "advertised"), [("127.0.0.1", "localhost"), ("[::1]", "[::1]")])
async def test_a_member_connects_by_host_name_or_ipv6(tmp_path, endpoint, bound, advertised):
    if bound == "[::1]" and not socket.has_dualstack_ipv6():
        pytest.skip("this machine has no IPv6")
    port, (dead,) = parse_endpoint(endpoint)[1], free_loopback_endpoints(1)
    async with server(tmp_path, f"{bound}:{port}"), caller(tmp_path) as sockets:
        await greet(sockets, "not an endpoint", dead, f"{advertised}:{port}")


async def test_a_stranger_cannot_connect_and_an_impostor_is_not_believed(tmp_path, endpoint):
    async with server(tmp_path, endpoint) as peers:
        async with caller(tmp_path, STRANGER) as sockets:
            with pytest.raises(ConnectionError, match="does not accept this site's certificate"):
                await greet(sockets, endpoint)
        async with caller(tmp_path) as sockets:
            with pytest.raises(ConnectionError, match="its certificate is not the one"):
                await greet(sockets, endpoint, expecting=STRANGER)
        assert not peers.links()


@pytest.mark.parametrize("transport", ["plaintext", "no certificate", "TLS 1.2"])
async def test_there_is_no_weaker_way_in(tmp_path, endpoint, transport):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    if transport == "TLS 1.2":
        context.load_cert_chain(Credential(MEMBER, tmp_path).file)
        context.maximum_version = ssl.TLSVersion.TLSv1_2
    answer = b""
    async with server(tmp_path, endpoint):
        with suppress(OSError):
            reader, writer = await asyncio.open_connection(
                *parse_endpoint(endpoint), ssl=None if transport == "plaintext" else context
            )
            with closing(writer):
                writer.write(b"GET /fedjury/1 HTTP/1.1\r\nHost: x\r\n\r\n")
                answer = await reader.read(100)
    assert b"HTTP" not in answer


async def test_bad_certificates_in_the_registry_lock_nobody_else_out(tmp_path, endpoint):
    real, key = x509.load_der_x509_certificate(MEMBER.certificate), Ed25519PrivateKey.generate()
    times = (real.not_valid_before_utc, real.not_valid_after_utc)
    namesake = x509.CertificateBuilder(real.subject, real.subject, key.public_key(), 1, *times)
    damaged = [
        MEMBER.certificate[:at]
        + bytes([MEMBER.certificate[at] ^ bit])
        + MEMBER.certificate[at + 1 :]
        for at in range(len(MEMBER.certificate))
        for bit in (1, 128)
    ]
    bad = [b"x", bytes(4096), namesake.sign(key, None).public_bytes(Encoding.DER), *damaged]
    async with server(tmp_path, endpoint, also_trusted=bad), caller(tmp_path) as sockets:
        await greet(sockets, endpoint)


async def test_idle_connections_do_not_shut_a_member_out(tmp_path, endpoint, monkeypatch):
    monkeypatch.setattr(listener, "MAX_HANDSHAKES", 8)
    async with server(tmp_path, endpoint), caller(tmp_path) as sockets, AsyncExitStack() as stack:
        idle = [await asyncio.open_connection(*parse_endpoint(endpoint)) for _ in range(40)]
        for _, writer in idle:
            stack.callback(writer.close)
        await greet(sockets, endpoint)
        async with asyncio.timeout(listener.HANDSHAKE_SECONDS / 2):
            assert await idle[0][0].read() == b""


async def test_a_member_that_keeps_calling_is_made_to_wait(tmp_path, endpoint, monkeypatch):
    monkeypatch.setattr(listener, "CALL_SECONDS", 600)
    async with server(tmp_path, endpoint), caller(tmp_path) as sockets:
        for _ in range(listener.MAX_CALLS):
            await greet(sockets, endpoint)
        with pytest.raises(ConnectionError):
            await greet(sockets, endpoint)


async def test_a_port_in_use_is_named(tmp_path, endpoint):
    complaint = f"cannot listen on {endpoint}: Address already in use"
    with (
        socket.create_server(parse_endpoint(endpoint)),
        pytest.raises(FedjuryError, match=complaint),
    ):
        async with server(tmp_path, endpoint):
            await asyncio.Event().wait()


async def test_a_peer_cannot_redirect_a_call_to_another_server(tmp_path, endpoint):
    connections = []

    def bystander(reader, writer):
        connections.append(writer)
        writer.close()

    async def redirect(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        target = f"http://127.0.0.1:{other.sockets[0].getsockname()[1]}/"
        writer.write(f"HTTP/1.1 302 Found\r\nLocation: {target}\r\n\r\n".encode())
        writer.close()

    context = Credential(SERVER, tmp_path).for_callers([MEMBER.certificate])
    async with (
        await asyncio.start_server(bystander, "127.0.0.1") as other,
        await asyncio.start_server(redirect, *parse_endpoint(endpoint), ssl=context),
        caller(tmp_path) as sockets,
    ):
        with pytest.raises(ConnectionError, match="another version"):
            await greet(sockets, endpoint)
    assert not connections
