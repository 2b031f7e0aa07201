"""Which model files a node keeps once a round is over.

It keeps global models, its own updates, and the updates whose keeper it is, until they outgrow the
job's budget: then the oldest rounds' go. The round's other updates are spares, which stay while
they fit a budget of their own, newest first. Everything else goes. One file can serve several
rounds and jobs, so the store lists each use, and the file is removed with its last.
"""

import time
from collections.abc import Collection
from pathlib import Path
from typing import cast, get_args

from fedjury.node.store.database import ModelKind, Outcome, Store
from fedjury.protocol.codec import decode
from fedjury.protocol.messages import Message, Record, Update
from fedjury.protocol.registry import JobEntry
from fedjury.roles.storage.models import ModelStore

LEAST_BYTES = 64 * 2**10
"""What a file counts for at least, so that a budget bounds their number too."""
KEPT_ROUNDS = 2
"""A job's latest rounds stay whatever the budget, as its starting model does."""
STRAY_SECONDS = 24 * 3600
"""How long a file may wait for the job that made it to list it."""
MODEL_FILES = f"{'[0-9a-f]' * 64}.safetensors"


def incoming(models: Path) -> Path:
    """Where downloads are written until they are whole."""
    return models / "incoming"


class Retention:
    def __init__(
        self, store: Store, models: ModelStore, member: str, spare_bytes: int, job_bytes: int = 0
    ) -> None:
        self.spare_bytes = spare_bytes
        self.job_bytes = job_bytes
        """0 sets no limit."""
        self._store = store
        self._models = models
        self._member = member
        self._sizes: dict[bytes, int] = {}
        self._began = self._swept = time.time()

    def prune(self, job_entry: JobEntry, last: Outcome | None, leftovers: bool = False) -> None:
        """Sort the files of a job's last finished round. Doing it twice does no harm.

        With `leftovers`, which is only for between the job's rounds, also remove what abandoned
        downloads and work left.
        """
        job, done = job_entry.id, last.round if last else 0
        with self._store.write_lock:  # So that no job can claim a file while it is removed.
            if last:
                self._sort(job, done, last.record)
                self._trim(job, done)
            if job_entry.state == "cancelled" and done >= job_entry.committed_rounds:
                self._sort(job, done + 1, None)
            self._fit(self.spare_bytes)
            if leftovers:
                self._drop_leftovers(job)
        if last:
            self._set_aside(job, done, last.next_start.base)

    def purge(self, job: bytes, but: Collection[bytes], unlisted: bool) -> tuple[int, int]:
        """Remove a job's files. Return how many have gone, and their bytes.

        Those that another job uses stay. Doing it twice does no harm. With `unlisted`, also those
        that no job lists, as a crash, a withdrawal or a restored backup leaves them.
        """
        with self._store.write_lock:
            self._store.note_removed(job, purged=True)
            holdings = [holding for holding in self._store.holdings(job) if holding[0] not in but]
            paths = {self._models.path(model) for model, _, _ in holdings}
            files = self._models.folder.glob(MODEL_FILES) if unlisted else ()
            strays = {path for path in files if not self._store.uses(bytes.fromhex(path.stem))}
            sizes = {path: path.stat().st_size for path in paths | strays if path.exists()}
            for path in strays:
                path.unlink(missing_ok=True)
            for model, kind, round in holdings:
                self._release(job, model, round, kind)
            self._drop_leftovers(job)
        gone = [size for path, size in sizes.items() if not path.exists()]
        return len(gone), sum(gone)

    def _trim(self, job: bytes, done: int) -> None:
        # 0.1.0 promised to keep everything, so an upgrade takes nothing from its jobs.
        if not self.job_bytes or ((spec := self._store.job(job)) and spec.is_retired):
            return
        size = max(map(self._size, self._store.held(job, done, "global")), default=LEAST_BYTES)
        while True:
            count, oldest = self._store.count_kept(job)
            if count * size <= self.job_bytes or oldest > done - KEPT_ROUNDS:
                return
            self._store.note_removed(job, oldest)  # First, or an audit would miss the files.
            for kind in get_args(ModelKind):
                for model in self._store.held(job, oldest, kind):
                    self._release(job, model, oldest, kind)

    def _drop_leftovers(self, job: bytes) -> None:
        for part in incoming(self._models.folder).glob(f"*.{job.hex()}.*"):
            part.unlink(missing_ok=True)
        if (now := time.time()) - self._swept > STRAY_SECONDS / 24:
            self._swept = now
            for path in self._models.folder.glob(MODEL_FILES):
                self._drop_stray(path, now)

    def _drop_stray(self, path: Path, now: float) -> None:
        # An older file may be evidence that a lost or restored store no longer lists.
        made_lately = self._began < path.stat().st_mtime < now - STRAY_SECONDS
        if made_lately and not self._store.uses(bytes.fromhex(path.stem)):
            path.unlink()

    def _sort(self, job: bytes, round: int, record: Record | None) -> None:
        kept, assigned = self._own_updates(job, round), set[bytes]()
        kept.update(self._store.held(job, round, "inherited"))
        if record:
            for trainer, source in record.candidates.items():
                (kept if self._member in record.keepers_of(trainer) else assigned).add(source.model)
        for model in self._store.held(job, round, "draft"):
            self._release(job, model, round, "draft")
        # Slices stay for another round, since a slower site may still be fetching them.
        for old in (round - 1,) if record else (round - 1, round):
            for model in self._store.held(job, old, "slice"):
                self._release(job, model, old, "slice")
        for model in self._store.held(job, round, "update"):
            if model in kept:
                continue
            if model in assigned:
                self._store.hold(job, model, "spare", round)
            else:
                self._release(job, model, round, "update")

    def _set_aside(self, job: bytes, round: int, next_base: bytes) -> None:
        held = self._store.held
        for model in {*held(job, round, "update"), *held(job, round - 1, "global")} - {next_base}:
            self._models.set_aside(model)

    def _own_updates(self, job: bytes, round: int) -> set[bytes]:
        """Also one that came too late to be assigned, since the site's provenance names it."""
        messages = (
            decode(cast(type[Message], Message), envelope.body)
            for envelope in self._store.messages(job, round)
            if envelope.author == self._member
        )
        return {message.model for message in messages if isinstance(message, Update)}

    def _fit(self, budget: int) -> None:
        sizes: dict[bytes, int] = {}
        for job, model, round in self._store.spares():
            if model not in sizes:
                sizes[model] = self._sizes.get(model) or self._size(model)
                budget -= sizes[model]
            if budget < 0:
                self._release(job, model, round, "update", "spare")
        self._sizes = sizes

    def _size(self, model: bytes) -> int:
        size = self._models.path(model).stat().st_size if self._models.has(model) else 0
        return max(size, LEAST_BYTES)

    def _release(self, job: bytes, model: bytes, round: int, *kinds: ModelKind) -> None:
        # The file goes first: after a crash in between, the rows lead here again.
        if self._store.uses(model) <= {(job, kind, round) for kind in kinds}:
            self._models.path(model).unlink(missing_ok=True)
        self._store.release(job, model, round, kinds)
