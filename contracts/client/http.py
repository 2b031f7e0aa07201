"""A transport to an external ledger's URL. No message of its own shows more than the host."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp
from yarl import URL

from fedjury.contracts.client.rpc import MAX_REPLY, MalformedError, TooLongError
from fedjury.contracts.wire import Transport, is_loopback
from fedjury.protocol.errors import FedjuryError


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

    async def transport(request: bytes) -> bytes:
        try:
            async with session.post(address, data=request, allow_redirects=False) as response:
                if response.status in (401, 403):
                    raise FedjuryError(f"{shown} refuses this site's credentials; correct them")
                body = bytearray()
                async for chunk in response.content.iter_any():
                    body += chunk
                    if len(body) > MAX_REPLY:
                        raise TooLongError(f"the answer of {shown} is too long")
                # Some nodes give a JSON-RPC error an HTTP error's status too.
                if response.status == 200 or b'"jsonrpc"' in body:
                    return bytes(body)
                passing = response.status >= 500 or response.status in (408, 429)
                kind = ConnectionError if passing else MalformedError
                raise kind(f"{shown} answers with HTTP status {response.status}")
        except aiohttp.ClientError as error:
            # Its text may quote the whole URL.
            raise ConnectionError(f"no answer from {shown} ({type(error).__name__})") from None
        except ValueError:
            raise FedjuryError(
                f"the host name or credentials of {shown} cannot be sent; check its URL"
            ) from None

    async with aiohttp.ClientSession(headers=headers, trust_env=not local) as session:
        yield transport
