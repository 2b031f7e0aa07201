"""Asking several peers for one thing, so that a slow one is neither cut off nor waited for."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from fedjury.node.runtime.clock import Clock
from fedjury.node.runtime.diagnostics import PeerError

T = TypeVar("T")


async def first_answer(
    clock: Clock, attempts: Sequence[Callable[[], Awaitable[T]]], seconds: float
) -> T:
    """Start one more attempt whenever one fails or `seconds` pass. Raises the first's PeerError."""
    tasks: list[asyncio.Future[T]] = []
    ended = asyncio.Event()
    try:
        while True:
            errors = [task.exception() for task in tasks if task.done()]
            for task in tasks:
                if task.done() and not isinstance(task.exception(), PeerError):
                    return task.result()
            if len(errors) == len(attempts):
                raise PeerError(str(errors[0]) if errors else "no member that has it is online")
            if len(tasks) < len(attempts):
                tasks.append(asyncio.ensure_future(attempts[len(tasks)]()))
                tasks[-1].add_done_callback(lambda _: ended.set())
            ended.clear()
            await clock.wait(ended, seconds)
    finally:
        if pending := [task for task in tasks if task.cancel()]:
            await asyncio.wait(pending)
