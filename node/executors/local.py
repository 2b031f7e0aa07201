"""The daemon's end of its long-lived worker, be that a child process or behind a launcher."""

import asyncio
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

from fedjury.node.executors.frames import Result, Start, body, frame
from fedjury.node.executors.watch import Watch
from fedjury.protocol.codec import decode
from fedjury.protocol.errors import FedjuryError, PermanentError
from fedjury.protocol.work import Answer, Request
from fedjury.roles import progress

STOP_SECONDS = 5.0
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
        self._watch = Watch()

    async def start(self) -> asyncio.subprocess.Process:
        if self._process is None or self._process.returncode is not None:
            pipe = asyncio.subprocess.PIPE
            self._process = await asyncio.create_subprocess_exec(
                *self._command, stdin=pipe, stdout=pipe, limit=LONGEST_LINE
            )
            self._watch.started()
            assert self._process.stdin
            self._process.stdin.write(frame(self._start))
        return self._process

    def hindrance(self, grace: float) -> str:
        """Why the others should not wait for the worker's answers just now, if so."""
        is_busy = self._answer and not self._answer.done()
        return self._watch.hindrance(grace) if is_busy else ""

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
                    async with asyncio.timeout(STOP_SECONDS):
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
            while self._answer and not self._answer.done():
                if (left := self._watch.seconds_left()) > 0:
                    await asyncio.wait([self._answer], timeout=min(left, 1))
                else:
                    self._watch.killed()
                    await self.stop()
            process = await self.start()
            assert process.stdin and process.stdout
            process.stdin.write(frame(request))
            self._watch.asked((type(request), getattr(request, "job", None)))
            self._answer = asyncio.create_task(self._read(process.stdout))
            try:
                result = await asyncio.shield(self._answer)
            finally:
                self._watch.abandoned()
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

    async def _read(self, pipe: asyncio.StreamReader) -> Result | None:
        async for line in pipe:
            if found := body(line):
                result = decode(Result, found)
                if not result.stage:
                    self._watch.answered(failed=bool(result.error))
                    return result
                self._watch.heard(result.stage, result.idle)
                if result.progress:
                    progress.log.info("%s", result.progress)
        return None
