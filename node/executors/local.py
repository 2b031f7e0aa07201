"""The daemon's end of its long-lived worker process."""

import asyncio
import sys
from contextlib import suppress
from typing import cast

from fedjury.node.executors.frames import Result, Start, frame
from fedjury.protocol.codec import decode
from fedjury.protocol.errors import FedjuryError, PermanentError
from fedjury.protocol.work import Answer, Request

ABANDONED_SECONDS = 5.0
"""Work that nobody wants any more may take so long to finish before the worker is replaced."""


class WorkerProcess:
    """Answers one request at a time, in order. It starts when needed, and again if it dies."""

    def __init__(self, start: Start) -> None:
        self._start = start
        self._process: asyncio.subprocess.Process | None = None
        self._turn = asyncio.Lock()
        self._answer: asyncio.Task[Result | None] | None = None

    async def start(self) -> asyncio.subprocess.Process:
        if self._process is None or self._process.returncode is not None:
            pipe = asyncio.subprocess.PIPE
            self._process = await asyncio.create_subprocess_exec(
                sys.executable, "-P", "-m", "fedjury.node.executors", stdin=pipe, stdout=pipe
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
            with suppress(ProcessLookupError):
                process.kill()
            assert process.stdin
            process.stdin.close()
            await process.wait()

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
    try:
        return decode(Result, await pipe.readexactly(int.from_bytes(await pipe.readexactly(4))))
    except asyncio.IncompleteReadError:
        return None
