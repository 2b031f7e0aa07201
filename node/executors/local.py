"""The daemon's end of its long-lived worker, be that a child process or behind a launcher."""

import asyncio
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

from fedjury.node.executors.frames import Result, Start, body, frame
from fedjury.protocol.codec import decode
from fedjury.protocol.errors import FedjuryError, PermanentError
from fedjury.protocol.work import Answer, Request

ABANDONED_SECONDS = 5.0
"""Work that nobody wants any more may take so long to finish before the worker is replaced."""
IDLE_SECONDS = 60.0
LONGEST_LINE = 1 << 30


def command(launcher: Sequence[str] = (), processes: int = 1) -> list[str]:
    worker = [sys.executable, "-P", "-m", "fedjury.node.executors"]
    torchrun = [sys.executable, "-P", "-m", "torch.distributed.run", "--standalone", "--no-python"]
    several = [*torchrun, f"--nproc-per-node={processes}"] if processes > 1 else []
    return [*launcher, *several, *worker]


class WorkerProcess:
    """Answers one request at a time, in order. It starts when needed, and again if it dies."""

    def __init__(self, start: Start, launcher: Sequence[str] = ()) -> None:
        self._start, self._command = start, command(launcher, start.processes)
        self._last_used = 0.0
        self._process: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()
        self._answer: asyncio.Task[Result | None] | None = None

    async def start(self) -> asyncio.subprocess.Process:
        if self._process is None or self._process.returncode is not None:
            pipe = asyncio.subprocess.PIPE
            self._process = await asyncio.create_subprocess_exec(
                *self._command, stdin=pipe, stdout=pipe, limit=LONGEST_LINE
            )
            assert self._process.stdin
            self._process.stdin.write(frame(self._start))
        return self._process

    async def stop(self) -> None:
        process, self._process = self._process, None
        if self._answer:
            self._answer.cancel()
            self._answer = None
        if process:
            assert process.stdin
            process.stdin.close()
            # A launcher must be given the time to end what it has started.
            with suppress(ProcessLookupError, TimeoutError):
                if self._command != command():
                    process.terminate()
                    async with asyncio.timeout(ABANDONED_SECONDS):
                        await process.wait()
            with suppress(ProcessLookupError):
                process.kill()
            await process.wait()

    async def release_when(self, is_idle: Callable[[], bool]) -> None:
        """For ever: give a cluster's machine back while there is no job."""
        while True:
            await asyncio.sleep(IDLE_SECONDS)
            async with self._turn:
                if is_idle() and time.monotonic() - self._last_used > IDLE_SECONDS:
                    await self.stop()

    async def ask(self, request: Request) -> object:
        """Raises FedjuryError."""
        async with self._turn:
            if self._answer and not self._answer.done():
                _, running = await asyncio.wait([self._answer], timeout=ABANDONED_SECONDS)
                if running:
                    await self.stop()
            process = await self.start()
            assert process.stdin and process.stdout
            process.stdin.write(frame(request))
            self._answer = asyncio.create_task(_read(process.stdout))
            result = await asyncio.shield(self._answer)
            self._last_used = time.monotonic()
            if result is None:
                await self.stop()
                raise FedjuryError(
                    f"the worker process ended with status {process.returncode}; "
                    "if it ran out of memory, lower the batch size or give it more"
                )
        if result.error:
            raise (PermanentError if result.permanent else FedjuryError)(result.error)
        return decode(cast(type[Answer], Answer), result.answer)


async def _read(pipe: asyncio.StreamReader) -> Result | None:
    async for line in pipe:
        if found := body(line):
            return decode(Result, found)
    return None
