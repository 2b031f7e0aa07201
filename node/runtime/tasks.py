"""Giving background tasks an owner."""

import asyncio
import os
import signal
import threading
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager, suppress
from typing import Any, TypeVar

T = TypeVar("T")


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A TaskGroup that raises its first failure as itself, so that callers can catch it."""
    try:
        async with asyncio.TaskGroup() as owner:
            yield owner
    except BaseExceptionGroup as errors:
        raise first(errors) from None


@asynccontextmanager
async def running(work: Coroutine[Any, Any, None]) -> AsyncIterator[None]:
    """Run beside the block and no longer."""
    async with task_group() as owner:
        task = owner.create_task(work)
        yield
        task.cancel()


def first(error: BaseException) -> BaseException:
    return first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def run_until_stopped(work: Coroutine[Any, Any, T], tied: bool = False) -> T | None:
    """Return None if SIGTERM or Ctrl-C ends the work; either lets it tidy up.

    With `tied`, so does the end of standard input, which a parent causes even when it is killed.
    """

    async def main() -> T:
        loop, task = asyncio.get_running_loop(), asyncio.current_task()
        assert task

        def stop(*_: object) -> None:
            with suppress(RuntimeError):  # The loop has already closed.
                loop.call_soon_threadsafe(lambda: task.cancelling() or task.cancel())

        for name in (signal.SIGTERM, signal.SIGINT):
            signal.signal(name, stop)
        if tied:
            threading.Thread(target=lambda: stop(os.read(0, 1)), daemon=True).start()
        return await work

    with suppress(asyncio.CancelledError):
        return asyncio.run(main())
    return None
