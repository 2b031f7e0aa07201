"""A clock that jumps to the next timer whenever every node is waiting."""

import asyncio
import heapq
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar, TypeVarTuple

from fedjury.node.runtime.clock import Clock, Timer

T = TypeVar("T")
Ts = TypeVarTuple("Ts")


@dataclass
class _Timer:
    callback: Callable[[], object] | None

    def cancel(self) -> None:
        self.callback = None


@contextmanager
def numbered_tasks() -> Iterator[None]:
    """A TaskGroup cancels tasks in the order of their hashes, which are otherwise addresses."""
    loop, numbers = asyncio.get_running_loop(), itertools.count()

    class Task(asyncio.Task[Any]):
        def __init__(self, loop: asyncio.AbstractEventLoop, coroutine: Any, **options: Any) -> None:
            self._number = next(numbers)
            super().__init__(coroutine, loop=loop, **options)

        def __hash__(self) -> int:
            return self._number

    former = loop.get_task_factory()
    loop.set_task_factory(Task)
    try:
        yield
    finally:
        loop.set_task_factory(former)


class VirtualClock(Clock):
    """Computing takes no time and no thread, so the machine's speed changes nothing."""

    def __init__(self) -> None:
        self._now = 0.0
        self._timers: list[tuple[float, int, _Timer]] = []
        self._order = itertools.count()
        self._wanted = asyncio.Event()

    def now(self) -> float:
        return self._now

    def call_later(self, seconds: float, callback: Callable[[], object]) -> Timer:
        timer = _Timer(callback)
        # A wait too short to change a float would never let time pass.
        due = self._now + (seconds and max(seconds, 1e-6))
        heapq.heappush(self._timers, (due, next(self._order), timer))
        self._wanted.set()
        return timer

    async def offload(self, work: Callable[[*Ts], T], *arguments: *Ts) -> T:
        await asyncio.sleep(0)
        return work(*arguments)

    async def run(self) -> None:
        # asyncio has no public way to ask whether any other callback is ready to run.
        ready = asyncio.get_running_loop()._ready  # type: ignore[attr-defined]
        while True:
            await asyncio.sleep(0)
            while ready:
                await asyncio.sleep(0)
            while self._timers and self._timers[0][2].callback is None:
                heapq.heappop(self._timers)
            if not self._timers:
                self._wanted.clear()
                await self._wanted.wait()
                continue
            self._now = self._timers[0][0]
            while self._timers and self._timers[0][0] <= self._now:
                if callback := heapq.heappop(self._timers)[2].callback:
                    callback()
