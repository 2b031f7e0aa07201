"""Pulling a model from its holders, in chunks, onto the disk."""

import asyncio
from collections import deque
from collections.abc import Coroutine, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fedjury.node.runtime.clock import Clock
from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.store.retention import incoming
from fedjury.node.transport.peers import Peers
from fedjury.node.transport.wire import CHUNK_BYTES, GetChunk
from fedjury.roles.storage.models import Hasher, ModelStore, hash_file

WINDOW = 4
"""Chunks asked for and not yet written."""
SMALLEST_CHUNK = 2**15
TURN_SECONDS = 15.0
"""After so long the next holder is tried, so that one that drips cannot stall a download."""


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

    def append(self, chunk: bytes) -> None:
        with self.path.open("ab") as file:
            file.write(chunk)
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

    def __post_init__(self) -> None:
        self._chunk = CHUNK_BYTES // 4
        self._parts: dict[str, _Part] = {}
        self._separate_parts = False

    async def pull(self, holders: Sequence[str]) -> bool:
        """Give each holder a turn. Return whether the model is here, or else still on its way.

        Raises PeerError if it is neither.
        """
        clock, models = self.clock, self.models
        reason = "no member that holds it is online"
        moving = False
        for holder in holders:
            part = self._part(holder if self._separate_parts else "")
            await _uncancelled(clock.offload(part.resume))
            if failure := await self._pull_from(holder, part):
                reason = failure
            elif part.size < self.size:
                moving = True
            elif part.hash.digest() == self.model:
                await _uncancelled(clock.offload(models.adopt, part.path, self.model))
                for other in self._parts.values():
                    other.path.unlink(missing_ok=True)
                return True
            else:
                reason = f"what {holder} sent does not have the model's hash"
                part.path.unlink()
                self._separate_parts = True
        if moving:
            return False
        raise PeerError(reason)

    def _part(self, owner_name: str) -> _Part:
        if owner_name not in self._parts:
            name = f"{self.model.hex()}.{self.job.hex()}.{self.size}.{len(self._parts)}"
            self._parts[owner_name] = _Part(incoming(self.models.folder) / name)
        return self._parts[owner_name]

    async def _pull_from(self, holder: str, part: _Part) -> str:
        """Return why the holder failed, if it did.

        No error may reach the TaskGroup: one that holds an error drops a cancellation.
        """
        clock = self.clock
        end, asked = clock.now() + TURN_SECONDS, part.size
        window: deque[asyncio.Task[bytes | str]] = deque()
        failure: str | OSError = ""
        async with asyncio.TaskGroup() as owner:
            while part.size < self.size and not failure:
                while asked < self.size and len(window) < WINDOW and clock.now() < end:
                    length = min(self._chunk, self.size - asked)
                    window.append(owner.create_task(self._ask(holder, asked, length)))
                    asked += length
                if not window:
                    break
                chunk = await window.popleft()
                if isinstance(chunk, str):
                    failure = chunk
                    break
                try:
                    await _uncancelled(clock.offload(part.append, chunk))
                except OSError as error:
                    failure = error
            for task in window:
                task.cancel()
        if isinstance(failure, OSError):
            raise failure
        return failure

    async def _ask(self, holder: str, offset: int, length: int) -> bytes | str:
        """Return the chunk, or why not.

        On a slow line chunks shrink, or one frame would take so long that the link drops.
        """
        clock = self.clock
        began = clock.now()
        try:
            request = GetChunk(self.job, self.model, offset, length)
            chunk = await self.peers.ask(holder, request, 30)
        except PeerError as error:
            return str(error)
        finally:
            factor = 2 if clock.now() - began < 1 else 0.5
            self._chunk = int(min(max(self._chunk * factor, SMALLEST_CHUNK), CHUNK_BYTES))
        return chunk if len(chunk) == length else f"{holder} has a file of another size"


async def _uncancelled(write: Coroutine[Any, Any, None]) -> None:
    """A write that outlived its cancelled download would race with the next one."""
    task = asyncio.ensure_future(write)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await asyncio.wait([task])
        raise
