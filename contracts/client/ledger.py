"""The `Ledger` port, for the embedded chain and for external networks alike."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from fedjury.contracts import abi
from fedjury.contracts.blocks import is_embedded
from fedjury.contracts.client.backend import OUTAGES, Backend, describe
from fedjury.contracts.client.embedded import EmbeddedBackend
from fedjury.contracts.client.external import ExternalBackend
from fedjury.contracts.client.founding import CONFIRM_SECONDS, deploy_registry
from fedjury.contracts.client.http import over_http
from fedjury.contracts.client.rpc import Rpc
from fedjury.contracts.history import FraudProof
from fedjury.contracts.mirror import Mirror
from fedjury.contracts.wire import PAGE_BYTES, OutageError, Transport
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Call, Domain, Entry, Join, Profile
from fedjury.protocol.succession import Move

Connection = Transport | str
"""A transport, or an external ledger's URL."""


def _connect(connection: Connection) -> AbstractAsyncContextManager[Transport]:
    return over_http(connection) if isinstance(connection, str) else nullcontext(connection)


@contextmanager
def without_waiting(explain: Callable[[Exception], str] = describe) -> Iterator[None]:
    try:
        yield
    except OUTAGES as outage:
        raise OutageError(explain(outage)) from None


@dataclass(frozen=True)
class _Stored:
    """A stretch of the mirror's entries, read a page at a time."""

    mirror: Mirror
    after: int
    last: int

    def __iter__(self) -> Iterator[Entry]:
        seen = self.after
        while seen < self.last and (page := self.mirror.entries(seen, PAGE_BYTES)):
            del page[self.last - seen :]
            seen += len(page)
            yield from page


class Client:
    def __init__(self, backend: Backend) -> None:
        self.domain = backend.domain
        self.mirror = backend.mirror
        self._backend = backend
        self._embedded = backend if isinstance(backend, EmbeddedBackend) else None

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        path: Path | None,
        domain: Domain,
        signer: Signer,
        connection: Connection,
        *,
        confirmations: int | None = None,
        moves: Sequence[Move] = (),
    ) -> AsyncIterator[Self]:
        """Keep the mirror at `path`, or one in memory, up to date. The ledger need not be up.

        `domain` is the federation's first ledger, and `moves` lead from there to the present one.
        An external ledger's block counts once `confirmations` more follow it: by default none
        under QBFT or on anvil, and two otherwise.
        """
        moved = moves[-1].statement if moves else None
        async with _connect(connection) as transport, Mirror.open(path, domain, moved) as mirror:
            backend: Backend
            if is_embedded(mirror.domain):
                backend = EmbeddedBackend(Rpc(transport), mirror, signer)
            else:
                from fedjury.contracts.client.web3_rpc import Web3Rpc  # web3 is slow to import.

                backend = ExternalBackend(Web3Rpc(transport), mirror, signer, confirmations)
            following = asyncio.create_task(backend.run())
            try:
                yield cls(backend)
            finally:
                backend.fail(FedjuryError("the ledger's client has been closed"))
                following.cancel()
                await asyncio.wait([following])

    @property
    def signer(self) -> Signer:
        """Set it once a Change to a new address has been sent."""
        return self._backend.signer

    @signer.setter
    def signer(self, signer: Signer) -> None:
        self._backend.signer = signer

    @property
    def trouble(self) -> str:
        return self._backend.read_trouble or self._backend.write_trouble

    async def send(self, call: Call) -> None:
        """Return once the call is in the mirror, waiting out outages.

        A call that this member has already made counts as sent. A cancelled one may still land.
        Raises RefusedError, or the FedjuryError that has stopped the client.
        """
        await self._backend.send(call, abi.encode_call(call))

    async def follow(self) -> AsyncIterator[Iterable[Entry]]:
        seen = 0
        while True:
            batch = _Stored(self.mirror, seen, self.mirror.count)
            seen = batch.last
            yield batch
            await self._beyond(seen)

    async def _beyond(self, count: int) -> None:
        await self._backend.until(lambda: self.mirror.count > count)

    async def sync(self) -> None:
        """Mirror all that the ledger has now. Raises OutageError if it cannot be reached."""
        self._backend.check()
        with without_waiting(self._backend.tolerate):
            await self._backend.catch_up()

    def entries(self, after: int = 0, most_bytes: float = math.inf) -> list[Entry]:
        return self.mirror.entries(after, most_bytes)

    def head(self) -> bytes:
        """For peers to `compare`: signed by the embedded chain's host, and empty otherwise."""
        return self._embedded.head() if self._embedded else b""

    def compare(self, peer_head: bytes) -> None:
        """Halt with HistoryError in `follow` and `send` if this proves a fork. Takes any bytes."""
        if self._embedded:
            self._embedded.compare(peer_head)

    @property
    def proof(self) -> FraudProof | None:
        """The embedded host's signed misbehaviour, if there has been one."""
        return self._embedded.proof if self._embedded else None


async def deploy(connection: Connection, signer: Signer, name: str, profile: Profile) -> Domain:
    """Found a federation. On an embedded chain `signer` is its authority. Raises FedjuryError."""
    async with _connect(connection) as transport:
        with without_waiting():
            return await deploy_registry(Rpc(transport), signer, Join(name, profile))


async def join(
    connection: Connection,
    domain: Domain,
    invitation: Signer,
    name: str,
    profile: Profile,
    *,
    confirmations: int | None = None,
) -> None:
    """Use an invitation's key. Raises FedjuryError at once if the ledger cannot be reached."""
    async with Client.open(
        None, domain, invitation, connection, confirmations=confirmations
    ) as client:
        await client.sync()
        try:
            await asyncio.wait_for(client.send(Join(name, profile)), CONFIRM_SECONDS)
        except TimeoutError:
            cause = client.trouble or "the ledger has not confirmed the admission"
            raise FedjuryError(f"{cause}; join again with the same keys") from None
