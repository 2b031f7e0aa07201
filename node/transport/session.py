"""Requests and replies in both directions over one link."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

from fedjury.node.runtime.clock import Clock, Notifier, Timer
from fedjury.node.runtime.diagnostics import Diagnostics, PeerError, explain
from fedjury.node.transport import wire
from fedjury.node.transport.link import Link
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.round.timeouts import SLOWEST_LINK

HEARTBEAT_SECONDS = 1.0
SILENCE_SECONDS = 6.0
TROUBLE_SECONDS = 5.0
MAX_OPEN_REQUESTS = 32
MAX_UNANSWERED = 2 * MAX_OPEN_REQUESTS
"""Twice what an honest peer keeps open, as it may give up on a request and ask again."""
MAX_UNANSWERED_BYTES = 8 * 2**20
MAX_LEDGER_ANSWERS = 8
MAX_BULK_ANSWERS = 4
"""Large answers wait in memory until the peer reads them, so only so many are made at a time."""
FRAMES_PER_SECOND = 5000
MAX_AHEAD_BYTES = 2 * wire.MAX_FRAME_BYTES
"""So many bytes of a link's traffic can earn a request time."""
LOST = "the link was lost"


@dataclass(frozen=True)
class Gossip:
    """The ledger heads that ride on heartbeats."""

    head: Callable[[], bytes] = bytes
    compare: Callable[[bytes], object] = len


@dataclass(eq=False)
class Session:
    peer: str
    link: Link
    clock: Clock
    diagnostics: Diagnostics
    answer: Callable[[wire.LinkRequest], Awaitable[bytes]]
    gossip: Gossip

    def __post_init__(self) -> None:
        self.last_heard = self.clock.now()
        self._ids = itertools.count()
        self._waiting: dict[int, asyncio.Future[wire.Reply]] = {}
        self._asking = asyncio.Semaphore(MAX_OPEN_REQUESTS)
        self._unanswered = 0
        self._unanswered_bytes = 0
        self._answered = Notifier()
        self._ledger_answers = asyncio.Semaphore(MAX_LEDGER_ANSWERS)
        self._bulk_answers = asyncio.Semaphore(MAX_BULK_ANSWERS)
        self._sending_chunk = asyncio.Lock()
        """Other frames overtake those that wait here. Else the peer's chunks, which this site's
        requests call for, would stand still while its own are on the line."""
        self._delivered = 0
        """How many of the link's sent bytes have arrived, or have had their time."""
        self._head = b""
        self._trouble_ends: Timer | None = None
        self._tasks: set[asyncio.Task[None]] = set()
        self._ended = asyncio.Event()

    def end(self) -> None:
        self._ended.set()

    async def run(self) -> None:
        """Serve the link until it fails, falls silent or is ended."""
        try:
            async with asyncio.TaskGroup() as self._owner:
                self._spawn(self._read)
                self._spawn(self._send_heartbeats)
                await self._watch()
                self._ended.set()
                for task in self._tasks:
                    task.cancel()
        finally:
            self._ended.set()
            for name, waiter in self._waiting.items():
                if not waiter.done():
                    waiter.set_result(wire.Reply(name, refusal=LOST))

    def _spawn(self, work: Callable[[], Awaitable[None]]) -> None:
        """The link's failure must not reach the group, which could lose a cancellation over it."""

        async def guarded() -> None:
            try:
                await work()
            except InvalidError as error:
                self.diagnostics.log.warning("dropped the link to %s: %s", self.peer, error)
                self.end()
            except OSError as error:
                self.diagnostics.log.debug("the link to %s ended: %s", self.peer, error)
                self.end()

        if not self._ended.is_set():
            self._tasks.add(task := self._owner.create_task(guarded()))
            task.add_done_callback(self._tasks.discard)

    async def ask(self, request: wire.LinkRequest, seconds: float) -> bytes:
        """Raises PeerError.

        The peer has `seconds`, and the time that the bytes before its answer may take.
        """
        name, link = next(self._ids), self.link
        frame, sent, received = wire.write_frame(wire.Ask(name, request)), link.sent, link.received
        ahead = sent - self._delivered + len(frame)

        def earned() -> float:
            return min(ahead + link.received - received, MAX_AHEAD_BYTES) // SLOWEST_LINK

        try:
            async with self.clock.timeout(seconds, earned), self._asking:
                if self._ended.is_set():
                    raise ConnectionError
                self._waiting[name] = asyncio.get_running_loop().create_future()
                await link.send(frame)
                reply = await self._waiting[name]
        except TimeoutError:
            raise PeerError(f"no answer in {seconds + earned():.0f} s") from None
        except OSError:
            raise PeerError(LOST) from None
        finally:
            self._waiting.pop(name, None)
        self._delivered = max(self._delivered, sent)
        if reply.refusal:
            raise PeerError(reply.refusal)
        return reply.body

    async def _watch(self) -> None:
        # Counting beats rather than seconds: a pause of our own is not the peer's silence.
        silent = 0.0
        while silent < SILENCE_SECONDS and not self._ended.is_set():
            heard, received = self.last_heard, self.link.received
            await self.clock.wait(self._ended, HEARTBEAT_SECONDS)
            if self.link.received > received:  # A frame can take longer than any silence.
                self.last_heard = self.clock.now()
            self._delivered = min(self._delivered + SLOWEST_LINK, self.link.sent)
            if head := self._head:  # Once a beat, however many the peer sends.
                self._head = b""
                self.gossip.compare(head)
            silent = silent + HEARTBEAT_SECONDS if self.last_heard == heard else 0

    async def _send_heartbeats(self) -> None:
        while True:
            await self.link.send(wire.write_frame(wire.Heartbeat(self.gossip.head())))
            await self.clock.sleep(HEARTBEAT_SECONDS)

    async def _read(self) -> None:
        second = self.clock.now()
        for count in itertools.count(1):
            data = await self.link.receive()
            frame = wire.read_frame(data)
            self.last_heard = self.clock.now()
            match frame:
                case wire.Heartbeat(head):
                    self._head = head
                case wire.Reply(name) if name in self._waiting and not self._waiting[name].done():
                    self._waiting[name].set_result(frame)
                case wire.Ask():
                    await self._answered.until(self._has_room)
                    self._unanswered += 1
                    self._unanswered_bytes += len(data)
                    self._spawn(partial(self._reply, frame, len(data)))
            if count % FRAMES_PER_SECOND == 0:
                await self.clock.sleep(max(0, second + 1 - self.clock.now()))
                second = self.clock.now()
            elif count % 50 == 0:
                await asyncio.sleep(0)  # Buffered frames arrive without ever yielding.

    def _has_room(self) -> bool:
        return self._unanswered < MAX_UNANSWERED and self._unanswered_bytes < MAX_UNANSWERED_BYTES

    def _turn(self, request: wire.LinkRequest) -> AbstractAsyncContextManager[None]:
        if isinstance(request, wire.Deliver | wire.ProveRunning | wire.CopyRuns):
            return nullcontext()
        return self._ledger_answers if isinstance(request, wire.AskLedger) else self._bulk_answers

    async def _reply(self, ask: wire.Ask, size: int) -> None:
        async with self._turn(ask.request):
            frame = wire.write_frame(await self._reply_to(ask))
            is_chunk = isinstance(ask.request, wire.GetChunk)
            async with self._sending_chunk if is_chunk else nullcontext():
                await self.link.send(frame)
        self._unanswered -= 1
        self._unanswered_bytes -= size
        self._answered.notify()

    async def _reply_to(self, ask: wire.Ask) -> wire.Reply:
        try:
            body = await self.answer(ask.request)
        except (PeerError, InvalidError) as error:
            return wire.Reply(ask.id, refusal=str(error)[:1000])
        except (FedjuryError, OSError) as error:
            # The detail may name this site's files, so it stays here.
            self._note_trouble(f"cannot answer a peer: {explain(error)}")
            return wire.Reply(ask.id, refusal="it has trouble with its own disk")
        except Exception as error:
            self.diagnostics.bug(f"answering {self.peer}", error)
            return wire.Reply(ask.id, refusal="it met a fault of its own")
        return wire.Reply(ask.id, body)

    def _note_trouble(self, text: str) -> None:
        """It stands while it recurs, even if other requests succeed between."""
        self.diagnostics.trouble(self, text)
        if self._trouble_ends:
            self._trouble_ends.cancel()
        forget = partial(self.diagnostics.troubles.pop, self, None)
        self._trouble_ends = self.clock.call_later(TROUBLE_SECONDS, forget)
