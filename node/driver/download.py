"""Pulling a model from its holders, in chunks, onto the disk.

A download begins at the likeliest holder. If it lasts, all who have the model share the work, and
a chunk that is overdue at one is asked of another. So no holder needs a short deadline, and none
can stall a download that another could serve.
"""

import asyncio
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from fedjury.node.runtime.clock import Clock
from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.store.retention import incoming
from fedjury.node.transport.hedging import first_answer
from fedjury.node.transport.peers import Peers
from fedjury.node.transport.wire import CHUNK_BYTES, GetChunk
from fedjury.roles.storage import files
from fedjury.roles.storage.models import Hasher, ModelStore, hash_file

WINDOW = 4
SHARED_WINDOW = 16
"""Chunks that one holder is asked for at a time, and that a site's downloads share, down to two.

With more on their way, each would have to be smaller to arrive in time.
"""
BUFFER_BYTES = 6 * CHUNK_BYTES
"""How far the chunks may run ahead of what is written."""
SMALLEST_CHUNK = 2**12
FIRST_CHUNK = 2**15
CHUNK_SECONDS = 2.0
"""What a chunk of that size should take. A link's other messages wait about as long."""
LOOK_SECONDS = 0.5
"""So often a download looks for overdue chunks, and a site's downloads for one more holder."""
TURN_SECONDS = 15.0


@dataclass
class Pace:
    """The size of chunk that suits the link to one holder."""

    chunk: int = FIRST_CHUNK
    seconds: float = 0.0
    """What the last one took."""

    def note(self, length: int, seconds: float) -> None:
        # Downloads that share a line see one delay. Were the aim the same, any split would last.
        aim = CHUNK_SECONDS * (FIRST_CHUNK / length) ** (1 / 3)
        fitting = int(length * aim / max(seconds, aim / 4))
        chunk = max(self.chunk, fitting) if seconds < aim else min(self.chunk, fitting)
        self.chunk, self.seconds = min(max(chunk, SMALLEST_CHUNK), CHUNK_BYTES), seconds


class _Part:
    """The start of a model, on the disk. Its methods block."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.hash = Hasher()
        self.size = 0

    def resume(self) -> None:
        self.path.parent.mkdir(exist_ok=True)
        self.path.touch()
        if (size := self.path.stat().st_size) != self.size:
            self.hash, self.size = hash_file(self.path), size

    def append(self, chunks: Sequence[memoryview]) -> None:
        with self.path.open("ab") as file:
            for chunk in chunks:
                files.append(file, chunk)
                self.hash.update(chunk)
                self.size += len(chunk)


@dataclass(eq=False)
class Download:
    """Resumes where it broke off, also after a restart and from another holder.

    Once false bytes have come, each holder fills a part of its own, and can spoil only that.
    """

    job: bytes
    model: bytes
    size: int
    models: ModelStore
    peers: Peers
    clock: Clock
    paces: defaultdict[str, Pace] = field(default_factory=lambda: defaultdict(Pace))
    """By holder. They outlive the download."""
    advanced: Callable[[int], object] = int
    """Is told each number of bytes that is written."""
    count: Callable[[], int] = lambda: 1
    """How many downloads share the site's line, with this one."""

    def __post_init__(self) -> None:
        self._parts: dict[tuple[str, ...], _Part] = {}
        self._false: set[str] = set()
        self._turn = 0.0
        """After false bytes, how long a holder works alone before the next begins too."""

    async def pull(self, holders: Sequence[str]) -> None:
        """Return when the model is here. Raises PeerError if every holder has failed."""
        if not self._turn:
            part = await self._fill(holders, ())
        else:
            order = sorted(holders, key=self._false.__contains__)
            alone = [partial(self._fill, [holder], (holder,)) for holder in order]
            part = await first_answer(self.clock, alone, self._turn)
        await _uncancelled(self.clock.offload(self.models.adopt, part.path, self.model))
        for other in self._parts.values():
            other.path.unlink(missing_ok=True)

    async def _fill(self, holders: Sequence[str], owner: tuple[str, ...]) -> _Part:
        if owner not in self._parts:
            name = f"{self.model.hex()}.{self.job.hex()}.{self.size}.{len(self._parts)}"
            self._parts[owner] = _Part(incoming(self.models.folder) / name)
        part, began = self._parts[owner], self.clock.now()
        await _uncancelled(self.clock.offload(part.resume))
        senders = await _Transfer(self, part, holders).run()
        if part.hash.digest() == self.model:
            return part
        part.path.unlink()
        self._false.update(senders if len(senders) == 1 else ())
        self._turn = self._turn or max(TURN_SECONDS, 2 * (self.clock.now() - began))
        sender = " and ".join(sorted(senders)) or "an earlier holder"
        raise PeerError(f"what {sender} sent does not have the model's hash")


@dataclass(eq=False)
class _Chunk:
    holder: str
    start: int
    stop: int
    asked_at: float
    data: bytes = b""


class _Transfer:
    """Fills a part from all the holders that serve it."""

    def __init__(self, download: Download, part: _Part, holders: Sequence[str]) -> None:
        self._download, self._part, self._holders = download, part, holders
        self._clock = download.clock
        self._serving = dict.fromkeys(holders[:1])
        self._failures: dict[str, str] = {}
        self._chunks: list[_Chunk] = []
        """Those that are asked for, or are here and not yet written."""
        self._asking: dict[_Chunk, asyncio.Task[None]] = {}
        self._senders: set[str] = set()
        self._wake = asyncio.Event()

    async def run(self) -> set[str]:
        """Return whose bytes were written. Raises PeerError or OSError.

        No error may reach the TaskGroup: one that holds an error drops a cancellation.
        """
        failure: Exception | None = None
        async with asyncio.TaskGroup() as self._owner:
            try:
                await self._fill()
            except (PeerError, OSError) as error:
                failure = error
            for task in self._asking.values():
                task.cancel()
        if failure:
            raise failure
        return self._senders

    async def _fill(self) -> None:
        clock, part, turns = self._clock, self._part, itertools.cycle(self._holders)
        look_at, looks, seen = clock.now() + LOOK_SECONDS, 0, part.size
        while part.size < self._download.size:
            self._wake.clear()
            if not self._serving:
                self._probe([h for h in self._holders if h not in self._failures][:WINDOW])
            if clock.now() >= look_at:
                # Another holder's line serves other sites. Near the end it would gain little here.
                pace, seen = (part.size - seen) / LOOK_SECONDS, part.size
                lasts = self._download.size - seen > pace * CHUNK_SECONDS
                look_at, looks = clock.now() + LOOK_SECONDS, looks + lasts
            if looks >= self._download.count():
                looks, others = 0, itertools.islice(turns, len(self._holders))
                self._probe(list(itertools.islice(filter(self._is_idle, others), 1)))
            self._ask_for_more()
            if ready := list(self._in_order()):
                await _uncancelled(clock.offload(part.append, ready))
                self._download.advanced(sum(map(len, ready)))
                self._chunks = [chunk for chunk in self._chunks if chunk.stop > part.size]
            elif self._asking:
                await clock.wait(self._wake, look_at - clock.now())
            else:
                reasons = (self._failures[holder] for holder in self._holders[:3])
                raise PeerError("; ".join(reasons) or "no other member can hold it")

    def _is_idle(self, holder: str) -> bool:
        return holder not in self._serving and not self._open_at(holder)

    def _open_at(self, holder: str) -> int:
        return sum(chunk.holder == holder for chunk in self._asking)

    def _probe(self, holders: Sequence[str]) -> None:
        """Ask for a byte that nothing waits for, to learn who has the model."""
        for holder in filter(self._is_idle, holders):
            self._start(_Chunk(holder, 0, 1, self._clock.now()))

    def _ask_for_more(self) -> None:
        paces = self._download.paces
        window = min(WINDOW, max(2, SHARED_WINDOW // self._download.count()))
        for _ in range(window):
            for holder in self._serving:
                patience = max(LOOK_SECONDS, 2 * paces[holder].seconds)
                if self._open_at(holder) < window and (
                    chunk := self._gap(holder, math.inf) or self._gap(holder, patience)
                ):
                    self._chunks.append(chunk)
                    self._start(chunk)

    def _gap(self, holder: str, patience: float) -> _Chunk | None:
        """The first bytes that are not here, and that no holder was asked for of late."""
        now, start, stop = self._clock.now(), self._part.size, self._download.size
        for chunk in sorted(self._chunks, key=lambda chunk: chunk.start):
            if chunk.data or chunk.holder == holder or now - chunk.asked_at < patience:
                if chunk.start > start:
                    stop = chunk.start
                    break
                start = max(start, chunk.stop)
        stop = min(stop, start + self._download.paces[holder].chunk)
        fits = start < stop <= self._part.size + BUFFER_BYTES
        return _Chunk(holder, start, stop, now) if fits else None

    def _in_order(self) -> Iterator[memoryview]:
        size = self._part.size
        for chunk in sorted(self._chunks, key=lambda chunk: chunk.start):
            if chunk.data and chunk.start <= size < chunk.stop:
                self._senders.add(chunk.holder)
                yield memoryview(chunk.data)[size - chunk.start :]
                size = chunk.stop

    def _start(self, chunk: _Chunk) -> None:
        self._asking[chunk] = self._owner.create_task(self._ask(chunk))

    async def _ask(self, chunk: _Chunk) -> None:
        download, holder, length = self._download, chunk.holder, chunk.stop - chunk.start
        try:
            request = GetChunk(download.job, download.model, chunk.start, length)
            data = await download.peers.ask(holder, request, 30)
            if len(data) != length:
                raise PeerError(f"{holder} has a file of another size")
        except PeerError as error:
            self._failures[holder] = str(error)
            self._serving.pop(holder, None)
            self._chunks = [other for other in self._chunks if other is not chunk]
        else:
            chunk.data = data
            download.paces[holder].note(length, self._clock.now() - chunk.asked_at)
            self._serving[holder] = None
        del self._asking[chunk]
        self._wake.set()


async def _uncancelled(write: Coroutine[Any, Any, None]) -> None:
    """A write that outlived its cancelled download would race with the next one."""
    task = asyncio.ensure_future(write)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise
