"""A network in memory that can drop, delay, duplicate and partition."""

import asyncio
import itertools
import random
from collections import defaultdict, deque
from collections.abc import AsyncIterator, Callable, Collection, Iterable
from contextlib import asynccontextmanager
from functools import partial

from fedjury.node.runtime.clock import Clock
from fedjury.node.transport.link import Accept, Link
from fedjury.protocol.ledger import Profile

SEGMENT_BYTES = 2**14


class Network:
    """Its settings may be changed at any time, and apply to each frame on its own."""

    def __init__(self, clock: Clock, seed: int) -> None:
        self.loss = 0.0
        """The chance that a frame is dropped."""
        self.duplication = 0.0
        """The chance that it arrives twice."""
        self.delay = (0.0, 0.0)
        """The least and the most seconds that it takes. Frames can overtake each other."""
        self.rates: dict[str, float] = {}
        """Bytes a second each way, at those sites whose links share a slow line."""
        self.tap: Callable[[str, str, bytes], object] | None = None
        """Is shown each frame's sender, recipient and bytes."""
        self.listeners: dict[bytes, Port] = {}
        self.starts = itertools.count()
        """Each start of a node is another process, whose links wait for the last one's to end."""
        self._clock = clock
        self._random = random.Random(seed)
        self._sides: dict[str, int] = {}
        self._free_at: defaultdict[tuple[str, str], float] = defaultdict(float)

    def partition(self, *groups: Iterable[str]) -> None:
        """Cut each group off from every other, and from all who are in none."""
        self._sides = {name: side for side, group in enumerate(groups, 1) for name in group}

    def heal(self) -> None:
        """End every fault."""
        self._sides, self.loss, self.duplication, self.delay = {}, 0.0, 0.0, (0.0, 0.0)
        self.rates = {}

    def connects(self, one: str, other: str) -> bool:
        return self._sides.get(one) == self._sides.get(other)

    def transit(self, source: str, target: str) -> float | None:
        """How long one frame takes, or None if it is lost."""
        if not self.connects(source, target) or (self.loss and self._random.random() < self.loss):
            return None
        return self.delay[1] and self._random.uniform(*self.delay)

    def queue(self, source: str, target: str, size: int, passed: Callable[[], object]) -> None:
        """Give some bytes their turn on the slow lines at either end."""
        now = end = self._clock.now()
        for line in ((source, "up"), (target, "down")):
            if rate := self.rates.get(line[0]):
                self._free_at[line] = max(now, self._free_at[line]) + size / rate
                end = max(end, self._free_at[line])
        self._clock.call_later(end - now, passed)

    def carry(self, source: str, target: str, arrive: Callable[[], object]) -> None:
        twice = self.duplication and self._random.random() < self.duplication
        for _ in range(2 if twice else 1):
            if seconds := self.transit(source, target):
                self._clock.call_later(seconds, arrive)
            elif seconds is not None:
                arrive()


class _End:
    other: "_End"

    def __init__(self, network: Network, name: str) -> None:
        self.name = name
        self.inbox: asyncio.Queue[bytes | None] = asyncio.Queue()
        self.process, self.sent, self.received = "", 0, 0
        self._network = network
        self._outbox: deque[bytes] = deque()

    async def send(self, frame: bytes) -> None:
        if self._network.tap:
            self._network.tap(self.name, self.other.name, frame)
        if not (self._outbox or self._network.rates.keys() & {self.name, self.other.name}):
            self._post(frame)
            return
        self.sent += len(frame)
        self._outbox.append(frame)
        if len(self._outbox) == 1:
            self._feed(0, 0)

    def _feed(self, passed: int, offset: int) -> None:
        """Put the next segment on the line, when the one before has passed."""
        if self._network.connects(self.name, self.other.name):
            self.other.received += passed
        if self._outbox and offset == len(self._outbox[0]):
            self._post(self._outbox.popleft())
            offset = 0
        if self._outbox:
            size = min(SEGMENT_BYTES, len(self._outbox[0]) - offset)
            feed = partial(self._feed, size, offset + size)
            self._network.queue(self.name, self.other.name, size, feed)

    async def receive(self) -> bytes:
        frame = await self.inbox.get()
        if frame is None:
            raise ConnectionError("the link was closed")
        return frame

    def close(self) -> None:
        self._outbox.clear()
        self._post(None)

    def _post(self, frame: bytes | None) -> None:
        arrive = partial(self.other.inbox.put_nowait, frame)
        self._network.carry(self.name, self.other.name, arrive)


class Port:
    """One node's transport."""

    def __init__(self, network: Network, name: str, certificate: bytes) -> None:
        self._network = network
        self._name = name
        self._certificate = certificate
        self._process = str(next(network.starts))
        self._trusted: Collection[bytes] = ()
        self._calls: asyncio.Queue[tuple[bytes, _End]] = asyncio.Queue()

    def trust(self, certificates: Collection[bytes]) -> None:
        self._trusted = certificates

    @asynccontextmanager
    async def open(self, accept: Accept) -> AsyncIterator[None]:
        async def handle(caller: bytes, end: _End) -> None:
            try:
                await accept(caller, end)
            finally:
                end.close()

        async def listen() -> None:
            while True:
                owner.create_task(handle(*await self._calls.get()))

        self._network.listeners[self._certificate] = self
        try:
            async with asyncio.TaskGroup() as owner:
                owner.create_task(listen())
                yield
        finally:
            del self._network.listeners[self._certificate]

    @asynccontextmanager
    async def dial(self, profile: Profile) -> AsyncIterator[Link]:
        port = self._network.listeners.get(profile.certificate)
        if port is None or self._network.transit(self._name, port._name) is None:
            raise ConnectionError("nothing answers there")
        if self._certificate not in port._trusted:
            raise ConnectionError("it does not accept this site's certificate")
        near, far = _End(self._network, self._name), _End(self._network, port._name)
        near.other, far.other = far, near
        near.process, far.process = port._process, self._process
        port._calls.put_nowait((self._certificate, far))
        try:
            yield near
        finally:
            near.close()
