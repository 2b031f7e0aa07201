"""Opening the transport to a home's ledger. Each kind is slow to import, and a site needs one."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from fedjury.contracts.wire import Transport
from fedjury.node.config.home import Home
from fedjury.protocol.crypto.keys import Signer


@asynccontextmanager
async def open_chain(home: Home, authority: Signer) -> AsyncIterator[Transport]:
    from fedjury.contracts.embedded.host import EmbeddedChain  # Only the host needs the EVM.

    async with EmbeddedChain.open(home.chain, authority) as chain:
        yield chain.answer


def open_external(home: Home) -> AbstractAsyncContextManager[Transport]:
    """The transport to a home's external ledger, with its credentials."""
    from fedjury.contracts.client.http import over_http

    access = home.access()
    return over_http(access.url, access.token)
