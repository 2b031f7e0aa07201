"""The real registry on the real EVM, reached over the network in memory."""

import math
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from dataclasses import dataclass

from fedjury.contracts import abi
from fedjury.contracts.embedded.inline import InlineChain
from fedjury.contracts.embedded.replay import loading_calls
from fedjury.node.harness.network import Network
from fedjury.node.runtime.clock import Clock, Notifier
from fedjury.node.store.database import Store
from fedjury.node.succession.ledgers import Ask
from fedjury.node.succession.messages import GetBlocks, Pledge
from fedjury.node.succession.rollback import roll_back
from fedjury.protocol.codec import decode, digest, encode
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.ledger import Call, Domain, Entry, RefusedError
from fedjury.protocol.succession import Move, Statement, inheritance

RETRY_SECONDS = 0.5
PAGE_ENTRIES = 64


class SharedChain:
    """Each entry is decoded once, however many nodes follow it."""

    def __init__(self, chain: InlineChain, host: str) -> None:
        self.chain = chain
        self.host = host
        self.grown = Notifier()


@dataclass(eq=False)
class Chains:
    """A federation's, oldest first, with any that were set up and never moved to."""

    first: Domain
    by_domain: dict[Domain, SharedChain]
    is_served: Callable[[SharedChain], bool]


@dataclass(eq=False)
class MemoryLedger:
    """A site's `Ledger`, and its `Ledgers` too. A peer's blocks are its entries, taken on trust."""

    chains: Chains
    network: Network
    clock: Clock
    name: str
    signer: Signer
    store: Store

    def __post_init__(self) -> None:
        self.domain = self.chains.first
        self.trouble = ""
        self.moves: tuple[Move, ...] = ()
        self.pledge = Pledge(self.domain)
        self.mirrored = {self.domain: 0}
        """How many entries this site has of each ledger."""
        self._adopted: tuple[Move, Sequence[Entry]] | None = None

    @property
    def shared(self) -> SharedChain:
        return self.chains.by_domain[self.domain]

    def entries(self, after: int = 0, most_bytes: float = math.inf) -> list[Entry]:
        last = min(self.mirrored[self.domain], after + most_bytes / 1024 + 1)
        return self.shared.chain.entries[after : int(last)]

    async def send(self, call: Call) -> None:
        await self._reach_host()
        try:
            self.shared.chain.apply(self.signer, call)
        except RefusedError:
            entries = self.shared.chain.entries
            if not any(e.author == self.name and e.event == call for e in reversed(entries)):
                raise
        self.shared.grown.notify()
        await self._reach_host()

    async def follow(self) -> AsyncIterator[Iterable[Entry]]:
        shared, domain = self.shared, self.domain
        entries = shared.chain.entries
        yield entries[: self.mirrored[domain]]
        while True:
            await shared.grown.until(lambda: len(entries) > self.mirrored[domain])
            await self._reach_host()
            news = entries[self.mirrored[domain] :]
            self.mirrored[domain] += len(news)
            yield news

    async def _reach_host(self) -> None:
        shared = self.shared
        while self.name != shared.host:
            is_up = self.chains.is_served(shared)
            seconds = self.network.transit(self.name, shared.host) if is_up else None
            self.trouble = f"no link to {shared.host}" if seconds is None else ""
            if seconds is not None:
                if seconds:
                    await self.clock.sleep(seconds)
                return
            await self.clock.sleep(RETRY_SECONDS)

    def save(self, pledge: Pledge) -> None:
        self.pledge = pledge

    def blocks(self, request: GetBlocks) -> bytes:
        last = min(self.mirrored.get(request.ledger, 0), request.after + PAGE_ENTRIES)
        return encode(self.chains.by_domain[request.ledger].chain.entries[request.after : last])

    async def branch(self, ask: Ask) -> list[Entry]:
        entries: list[Entry] = []
        while page := decode(list[Entry], await ask(GetBlocks(self.domain, len(entries)))):
            entries += page
        return entries

    async def set_up(self, entries: Sequence[Entry], external: bool) -> list[Entry]:
        authority = Signer(digest("harness authority", len(self.chains.by_domain)))
        nobody = abi.NO_FOUNDER
        chain = InlineChain(authority, nobody.name, nobody.profile, self.shared.chain.clock)
        inherited = inheritance(entries, self.name, chain.domain)
        for call in loading_calls(self.chains.first, inherited):
            chain.apply(authority, call)
        chain.entries[:] = inherited
        self.chains.by_domain[chain.domain] = SharedChain(chain, self.name)
        return inherited

    async def check(self, statement: Statement, inherited: Sequence[Entry]) -> None:
        """As on an embedded chain, there is nothing to check."""

    async def adopt(self, move: Move, inherited: Sequence[Entry]) -> None:
        self._adopted = move, inherited

    def finish_move(self) -> None:
        """Once the node has stopped."""
        if self._adopted is None:
            return
        (move, inherited), self._adopted = self._adopted, None
        roll_back(self.store, self.name, self.chains.first, self.entries(), inherited)
        self.moves += (move,)
        self.domain = move.statement.successor
        self.pledge, self.mirrored[self.domain] = Pledge(self.domain), len(inherited)
