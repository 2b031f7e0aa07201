"""A transport to an external ledger's URL. No message of its own shows more than the host."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from urllib.request import getproxies, proxy_bypass

import aiohttp
from yarl import URL

from fedjury.contracts.client import connections
from fedjury.contracts.client.rpc import MAX_REPLY, MalformedError, TooLongError
from fedjury.contracts.wire import LONG_POLL, Transport, is_loopback
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.round.timeouts import SLOWEST_LINK

ANSWER_SECONDS = LONG_POLL + 40
"""Beyond the time that the bytes themselves may take."""


@asynccontextmanager
async def over_http(url: str, token: str = "") -> AsyncIterator[Transport]:
    """Credentials are `user:password@` in the URL, a key in its path, or a bearer `token`."""
    try:
        address = URL(url)
        if address.scheme not in ("http", "https") or not address.host or not token.isprintable():
            raise ValueError
    except ValueError:
        raise FedjuryError(
            "the ledger's URL or token is malformed; give http(s)://host:port"
        ) from None
    local = is_loopback(address.host)
    shown = address.origin()
    if token and (address.user or address.password):
        raise FedjuryError(f"{shown} has both a password and a token; give one")
    if (token or address.user or address.password) and address.scheme == "http" and not local:
        raise FedjuryError(f"credentials for {shown} would travel in the clear; use https")
    headers = {"Content-Type": "application/json"}
    if token:
        headers["Authorization"] = f"Bearer {token}"
    proxy = None if local else await asyncio.to_thread(_proxy_for, address)

    async def transport(request: bytes) -> bytes:
        try:
            async with (
                asyncio.timeout(ANSWER_SECONDS + len(request) / SLOWEST_LINK) as limit,
                session.post(address, data=request, allow_redirects=False) as response,
            ):
                if proxy and response.status == 407:
                    asked = response.headers.getall("Proxy-Authenticate", ())
                    raise ConnectionError(connections.proxy_refusal(407, asked, proxy))
                if response.status in (401, 403):
                    raise FedjuryError(f"{shown} refuses this site's credentials; correct them")
                body, due = bytearray(), limit.when() or 0
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > MAX_REPLY:
                        raise TooLongError(f"the answer of {shown} is too long")
                    if not limit.expired():
                        limit.reschedule(due + len(body) / SLOWEST_LINK)
                # Some nodes give a JSON-RPC error an HTTP error's status too.
                if response.status == 200 or b'"jsonrpc"' in body:
                    return bytes(body)
                passing = response.status >= 500 or response.status in (408, 429)
                kind = ConnectionError if passing else MalformedError
                raise kind(f"{shown} answers with HTTP status {response.status}")
        except (aiohttp.ClientError, TimeoutError) as error:
            raise ConnectionError(f"no answer from {shown}: {_reason(error, proxy)}") from None
        except ValueError:
            raise FedjuryError(
                f"the host name or credentials of {shown} cannot be sent; check its URL"
            ) from None

    limits = aiohttp.ClientTimeout(sock_connect=30, sock_read=ANSWER_SECONDS)
    async with aiohttp.ClientSession(headers=headers, proxy=proxy, timeout=limits) as session:
        yield transport


def _proxy_for(address: URL) -> URL | None:
    """Not by aiohttp's `trust_env`, which also sends out the passwords in ~/.netrc."""
    named = getproxies().get(address.scheme)
    if not named or proxy_bypass(address.host or ""):
        return None
    with suppress(ValueError):
        proxy = URL(named if "://" in named else f"http://{named}")
        if proxy.scheme in ("http", "https") and proxy.host:
            return proxy
    raise FedjuryError(
        f"{address.scheme.upper()}_PROXY is not a URL like http://host:3128; write it so, "
        f"or add {address.host} to NO_PROXY"
    )


def _reason(error: Exception, proxy: URL | None) -> str:
    if fault := connections.connection_fault(error, proxy):
        return fault
    match error:
        case aiohttp.ClientConnectorCertificateError() if connections.has_unknown_issuer(error):
            return (
                f"its certificate is from an authority that is not trusted here, or "
                f"{connections.INSPECTED}; name that authority's file in SSL_CERT_FILE"
            )
        case aiohttp.ClientConnectorCertificateError():
            return f"its certificate is not valid ({connections.certificate_fault(error)})"
        case aiohttp.ClientConnectorSSLError():
            return "what answers there does not speak TLS"
        case TimeoutError():
            return "it takes too long"
    return f"the connection broke off ({type(error).__name__})"
