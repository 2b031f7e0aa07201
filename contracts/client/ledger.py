"""The `Ledger` port over web3, for the embedded chain and for external networks alike."""

import asyncio
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    asynccontextmanager,
    closing,
    contextmanager,
    nullcontext,
)
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from fedjury.contracts import abi
from fedjury.contracts.blocks import is_embedded
from fedjury.contracts.client.external import ExternalRoute
from fedjury.contracts.client.founding import PATIENCE, deploy_registry
from fedjury.contracts.client.hosted import HostedRoute, Proof
from fedjury.contracts.client.http import over_http
from fedjury.contracts.client.route import OUTAGES, Route, describe
from fedjury.contracts.client.rpc import Rpc
from fedjury.contracts.mirror import Mirror
from fedjury.contracts.wire import OutageError, Transport
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Call, Domain, Entry, Join, Profile

Way = Transport | str
"""A transport, or an external ledger's URL."""


def _connect(way: Way) -> AbstractAsyncContextManager[Transport]:
    return over_http(way) if isinstance(way, str) else nullcontext(way)


@contextmanager
def _without_waiting() -> Iterator[None]:
    try:
        yield
    except OUTAGES as outage:
        raise OutageError(describe(outage)) from None


class Client:
    def __init__(self, route: Route) -> None:
        self.domain = route.domain
        self.mirror = route.mirror
        self._route = route
        self._hosted = route if isinstance(route, HostedRoute) else None

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        path: Path | None,
        domain: Domain,
        signer: Signer,
        way: Way,
        *,
        confirmations: int | None = None,
    ) -> AsyncIterator[Self]:
        """Keep the mirror at `path`, or one in memory, up to date. The ledger need not be up.

        An external ledger's block counts once `confirmations` more follow it: by default none
        under QBFT or on anvil, and two otherwise.
        """
        async with _connect(way) as transport:
            mirror = Mirror(path, domain)
            with closing(mirror.database):
                route: Route
                if is_embedded(domain):
                    route = HostedRoute(Rpc(transport), mirror, signer)
                else:
                    route = ExternalRoute(Rpc(transport), mirror, signer, confirmations)
                following = asyncio.create_task(route.run())
                try:
                    yield cls(route)
                finally:
                    route.fail(FedjuryError("the ledger's client has been closed"))
                    following.cancel()
                    await asyncio.wait([following])

    @property
    def signer(self) -> Signer:
        """Set it once a Change to a new address has been sent."""
        return self._route.signer

    @signer.setter
    def signer(self, signer: Signer) -> None:
        self._route.signer = signer

    @property
    def trouble(self) -> str:
        return self._route.read_trouble or self._route.write_trouble

    async def send(self, call: Call) -> None:
        """Return once the call is in the mirror, waiting out outages.

        A call that this member has already made counts as sent. A cancelled one may still land.
        Raises RefusedError and HistoryError.
        """
        await self._route.send(call, abi.encode_call(call))

    async def follow(self) -> AsyncIterator[Sequence[Entry]]:
        seen = 0
        while True:
            batch = self.mirror.entries(seen)
            seen += len(batch)
            yield batch
            await self._beyond(seen)

    async def _beyond(self, count: int) -> None:
        await self._route.until(lambda: self.mirror.count > count)

    async def sync(self) -> None:
        """Mirror all that the ledger has now. Raises OutageError if it cannot be reached."""
        self._route.check()
        with _without_waiting():
            await self._route.catch_up()

    def entries(self) -> list[Entry]:
        return self.mirror.entries()

    def head(self) -> bytes:
        """For peers to `compare`: signed by the embedded chain's host, and empty otherwise."""
        return self._hosted.head() if self._hosted else b""

    def compare(self, peer_head: bytes) -> None:
        """Halt with HistoryError in `follow` and `send` if this proves a fork. Takes any bytes."""
        if self._hosted:
            self._hosted.compare(peer_head)

    @property
    def proof(self) -> Proof | None:
        """The embedded host's signed misdeed, if there has been one."""
        return self._hosted.proof if self._hosted else None


async def deploy(way: Way, signer: Signer, name: str, profile: Profile) -> Domain:
    """Found a federation. On an embedded chain `signer` is its authority. Raises FedjuryError."""
    async with _connect(way) as transport:
        with _without_waiting():
            return await deploy_registry(Rpc(transport), signer, Join(name, profile))


async def join(
    way: Way,
    domain: Domain,
    invitation: Signer,
    name: str,
    profile: Profile,
    *,
    confirmations: int | None = None,
) -> None:
    """Use an invitation's key. Raises FedjuryError at once if the ledger cannot be reached."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "mirror.sqlite")
        async with Client.open(
            path, domain, invitation, way, confirmations=confirmations
        ) as client:
            await client.sync()
            try:
                await asyncio.wait_for(client.send(Join(name, profile)), PATIENCE)
            except TimeoutError:
                cause = client.trouble or "the ledger has not confirmed the admission"
                raise FedjuryError(f"{cause}; join again with the same keys") from None
