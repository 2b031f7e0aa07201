"""Time and threads, behind one object that the harness can replace."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from typing import Protocol, TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


class Timer(Protocol):
    def cancel(self) -> None: ...


class Clock:
    """Monotonic: no node ever compares its time with another's."""

    def now(self) -> float:
        return time.monotonic()

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        return asyncio.get_running_loop().call_later(seconds, callback)

    async def offload(self, work: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """Run what would block the event loop. Cancelling the caller does not stop it."""
        return await asyncio.to_thread(work, *arguments)

    @asynccontextmanager
    async def timeout(
        self, seconds: float, earned: Callable[[], float] = float
    ) -> AsyncIterator[None]:
        """`earned` says how many more seconds the block has earned so far."""
        timer: Timer
        granted = 0.0

        def review() -> None:
            nonlocal timer, granted
            if (more := earned() - granted) > 0:
                timer, granted = self.call_later(more, review), granted + more
            else:
                scope.reschedule(0)

        async with asyncio.timeout(None) as scope:
            timer = self.call_later(seconds, review)
            try:
                yield
            finally:
                timer.cancel()

    async def sleep(self, seconds: float) -> None:
        await self.wait(asyncio.Event(), seconds)

    async def wait(self, event: asyncio.Event, seconds: float) -> None:
        """Return when the event is set or the time is up, whichever comes first."""
        if seconds == float("inf"):
            await event.wait()
            return
        with suppress(TimeoutError):
            async with self.timeout(seconds):
                await event.wait()


class Notifier:
    """Wakes all who wait for something to change."""

    def __init__(self) -> None:
        self.next = asyncio.Event()

    def notify(self) -> None:
        self.next.set()
        self.next = asyncio.Event()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.next.wait()
