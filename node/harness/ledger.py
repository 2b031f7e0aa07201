"""The real registry on the real EVM, reached over the network in memory."""

from collections.abc import AsyncIterator, Callable, Sequence
from dataclasses import dataclass

from fedjury.contracts.embedded.inline import InlineChain
from fedjury.node.harness.network import Network
from fedjury.node.runtime.clock import Clock, Notifier
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.ledger import Call, Entry, RefusedError

RETRY_SECONDS = 0.5


class SharedChain:
    """Each entry is decoded once, however many nodes follow it."""

    def __init__(self, chain: InlineChain, host: str, is_up: Callable[[], bool]) -> None:
        self.chain = chain
        self.host = host
        self.is_up = is_up
        self.grown = Notifier()


@dataclass(eq=False)
class MemoryLedger:
    shared: SharedChain
    network: Network
    clock: Clock
    name: str
    signer: Signer

    def __post_init__(self) -> None:
        self.domain = self.shared.chain.domain
        self.trouble = ""
        self._mirrored = 0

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

    async def follow(self) -> AsyncIterator[Sequence[Entry]]:
        chain = self.shared.chain
        yield chain.entries[: self._mirrored]
        while True:
            await self.shared.grown.until(lambda: len(chain.entries) > self._mirrored)
            await self._reach_host()
            news = chain.entries[self._mirrored :]
            self._mirrored += len(news)
            yield news

    async def _reach_host(self) -> None:
        shared = self.shared
        while self.name != shared.host:
            seconds = self.network.transit(self.name, shared.host) if shared.is_up() else None
            self.trouble = f"no link to {shared.host}" if seconds is None else ""
            if seconds is not None:
                if seconds:
                    await self.clock.sleep(seconds)
                return
            await self.clock.sleep(RETRY_SECONDS)
