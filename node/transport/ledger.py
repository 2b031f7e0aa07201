"""Opening the transport to a home's ledger. Each kind is slow to import, and a site needs one."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path

from fedjury.contracts.wire import Transport
from fedjury.node.config.home import Home
from fedjury.protocol.crypto.keys import Signer


@asynccontextmanager
async def open_chain(
    home: Home, authority: Signer, paused: Callable[[], str] = str
) -> AsyncIterator[Transport]:
    from fedjury.contracts.embedded.host import EmbeddedChain  # Only the host needs the EVM.

    async with EmbeddedChain.open(home.chain, authority, paused=paused) as chain:
        yield chain.answer


async def lacking(file: Path, request: bytes) -> bytes:
    """The transport of a site that cannot reach its ledger, but can still take part in a move."""
    raise ConnectionError(f"{file} is missing; restore it and restart, or agree on `fedjury move`")


def open_external(home: Home) -> AbstractAsyncContextManager[Transport]:
    """The transport to a home's external ledger, with its credentials."""
    from fedjury.contracts.client.http import over_http

    access = home.access()
    return over_http(access.url, access.token)
