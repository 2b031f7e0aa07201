"""Pulling a model from its holders, in chunks, onto the disk."""

import asyncio
import hashlib
from collections import Counter, deque
from collections.abc import Coroutine, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from fedjury.node.driver.context import Context
from fedjury.node.journal import PeerError
from fedjury.node.net.wire import CHUNK_BYTES, GetChunk

WINDOW = 4
"""Chunks asked for and not yet written."""
SMALLEST_CHUNK = 2**15
TURN_SECONDS = 15.0
"""After so long the next holder is tried, so that one that drips cannot stall a download."""


class Download:
    """Resumes where it broke off, also after a restart and from another holder."""

    def __init__(self, context: Context, job: bytes, model: bytes, size: int) -> None:
        self._context = context
        self._job = job
        self._model = model
        self._size = size
        self._part = incoming(context.workshop.models.folder) / f"{model.hex()}.{job.hex()}.{size}"
        self._hash = hashlib.sha256()
        self._offset = 0
        self._chunk = CHUNK_BYTES // 4
        self._senders: set[str] = set()
        self._corrupted: Counter[str] = Counter()

    async def pull(self, holders: Sequence[str]) -> None:
        """Raises PeerError if the model is not whole when each holder has had its turn."""
        clock = self._context.clock
        await clock.offload(self._resume)
        reason = "no member that holds it is online"
        for holder in sorted(holders, key=self._corrupted.__getitem__):
            if self._corrupted and self._senders != {holder}:
                self._restart()  # To find who sends false bytes, take them all from one.
            try:
                await self._take_turn(holder)
            except PeerError as error:
                reason = str(error)
                continue
            if self._hash.digest() == self._model:
                models = self._context.workshop.models
                await clock.offload(partial(models.adopt, self._part, self._model))
                return
            reason = f"what {holder} sent does not have the model's hash"
            self._corrupted.update(self._senders)
            self._restart()
        raise PeerError(reason)

    def _resume(self) -> None:
        self._part.parent.mkdir(exist_ok=True)
        self._part.touch()
        if self._part.stat().st_size != self._offset:
            with self._part.open("rb") as file:
                self._hash = hashlib.file_digest(file, "sha256")
                self._offset = file.tell()

    def _restart(self) -> None:
        self._part.write_bytes(b"")
        self._hash, self._offset, self._senders = hashlib.sha256(), 0, set()

    def _append(self, chunk: bytes) -> None:
        with self._part.open("ab") as file:
            file.write(chunk)
        self._hash.update(chunk)
        self._offset += len(chunk)

    async def _take_turn(self, holder: str) -> None:
        clock = self._context.clock
        end = float("inf") if self._corrupted else clock.now() + TURN_SECONDS
        asked, window = self._offset, deque[asyncio.Task[bytes]]()
        try:
            async with asyncio.TaskGroup() as owner:
                while self._offset < self._size:
                    while asked < self._size and len(window) < WINDOW and clock.now() < end:
                        length = min(self._chunk, self._size - asked)
                        window.append(owner.create_task(self._ask(holder, asked, length)))
                        asked += length
                    if not window:
                        raise PeerError(f"{self._offset} of {self._size} bytes are here")
                    chunk = await window.popleft()
                    self._senders.add(holder)
                    await _to_the_end(clock.offload(partial(self._append, chunk)))
        except* (PeerError, OSError) as errors:
            raise errors.exceptions[0] from None

    async def _ask(self, holder: str, offset: int, length: int) -> bytes:
        """On a slow line chunks shrink, or one frame would take so long that the link drops."""
        clock = self._context.clock
        began = clock.now()
        try:
            request = GetChunk(self._job, self._model, offset, length)
            chunk = await self._context.peers.ask(holder, request, 30)
        finally:
            factor = 2 if clock.now() - began < 1 else 0.5
            self._chunk = int(min(max(self._chunk * factor, SMALLEST_CHUNK), CHUNK_BYTES))
        if len(chunk) != length:
            raise PeerError(f"{holder} has a file of another size")
        return chunk


def incoming(models: Path) -> Path:
    return models / "incoming"


async def _to_the_end(write: Coroutine[Any, Any, None]) -> None:
    """A write that outlived its cancelled download would race with the next one."""
    task = asyncio.ensure_future(write)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise
