"""The real registry on the real EVM, reached over the network in memory."""

from collections.abc import AsyncIterator, Callable, Sequence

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


class MemoryLedger:
    def __init__(
        self, shared: SharedChain, network: Network, clock: Clock, name: str, signer: Signer
    ) -> None:
        self.domain = shared.chain.domain
        self.trouble = ""
        self._shared = shared
        self._network = network
        self._clock = clock
        self._name = name
        self._signer = signer
        self._mirrored = 0

    async def send(self, call: Call) -> None:
        await self._reach_host()
        try:
            self._shared.chain.apply(self._signer, call)
        except RefusedError:
            entries = self._shared.chain.entries
            if not any(e.author == self._name and e.event == call for e in reversed(entries)):
                raise
        self._shared.grown.notify()
        await self._reach_host()

    async def follow(self) -> AsyncIterator[Sequence[Entry]]:
        chain = self._shared.chain
        yield chain.entries[: self._mirrored]
        while True:
            await self._shared.grown.until(lambda: len(chain.entries) > self._mirrored)
            await self._reach_host()
            news = chain.entries[self._mirrored :]
            self._mirrored += len(news)
            yield news

    async def _reach_host(self) -> None:
        shared = self._shared
        while self._name != shared.host:
            seconds = self._network.transit(self._name, shared.host) if shared.is_up() else None
            self.trouble = f"no link to {shared.host}" if seconds is None else ""
            if seconds is not None:
                if seconds:
                    await self._clock.sleep(seconds)
                return
            await self._clock.sleep(RETRY_SECONDS)
