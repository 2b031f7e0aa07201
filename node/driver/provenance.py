"""Trainers' provenance entries on the ledger: writing this site's, and keeping others' keys."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from functools import partial

from fedjury.node.driver.fetcher import Fetcher
from fedjury.node.runtime.clock import Clock, Notifier
from fedjury.node.runtime.diagnostics import Diagnostics
from fedjury.node.store.database import Release, Store
from fedjury.protocol.crypto.sealing import AssociatedData, key_needed, seal, unseal
from fedjury.protocol.errors import PermanentError
from fedjury.protocol.ledger import Ledger, Provenance
from fedjury.protocol.messages import EpochLog, Update, read
from fedjury.protocol.registry import JobEntry, Registry


@dataclass(eq=False)
class ProvenanceLog:
    name: str
    job_entry: JobEntry
    registry: Registry
    ledger: Ledger
    fetcher: Fetcher
    store: Store
    clock: Clock
    diagnostics: Diagnostics
    changed: Notifier

    def __post_init__(self) -> None:
        self._unwritten: dict[int, Update] = {}

    def add(self, round: int, update: Update) -> None:
        """Take this site's own update, once it is saved."""
        self._unwritten[round] = update
        self.changed.notify()

    async def write_entries(self, rounds_done: int) -> None:
        """For ever, off the round's critical path. It begins with those that a crash delayed."""
        for round in range(1, rounds_done + 1):
            if (self.name, round) not in self.job_entry.provenance:
                for envelope in self.store.messages(self.job_entry.id, round):
                    message = read(self.registry.domain, envelope).message
                    if envelope.author == self.name and isinstance(message, Update):
                        self._unwritten[round] = message
        while True:
            await self.changed.until(lambda: self._unwritten)
            for round in list(self._unwritten):
                doing = f"record the update of round {round} on the ledger"
                await self.diagnostics.retry(
                    doing, partial(self._write, round, self._unwritten[round])
                )
                del self._unwritten[round]

    async def release_once(self, round: int, train: Callable[[], Awaitable[Update]]) -> Update:
        """A private job's one update for this round. Raises FedjuryError.

        Two would cost twice the privacy. The registry takes one entry from a trainer in a round,
        so an update may leave only once the entry there is its own. That holds even for a home
        that was copied, or restored from a backup.
        """
        job, place = self.job_entry.id, (self.name, round)
        saved = self.store.item(job, "release", Release)
        if not (saved and saved.round == round) and place not in self.job_entry.provenance:
            saved = Release(round, await train())
            await self.clock.offload(self.store.save_item, job, "release", saved)
        if saved and saved.round == round:
            await self._write(round, saved.update)
            await self.changed.until(lambda: place in self.job_entry.provenance)
            if self._entered_model(round) == saved.update.model:
                return saved.update
        raise PermanentError(
            "an earlier copy of this home has released the round's update, and a second would cost "
            "privacy; this site trains again in the next round"
        )

    def _entered_model(self, round: int) -> bytes | None:
        entry = self.job_entry.provenance[self.name, round].event
        assert isinstance(entry, Provenance)
        key = self.fetcher.keys.get(key_needed(entry.model))
        field = AssociatedData(self.registry.domain, self.job_entry.id, round, self.name, "model")
        return unseal(key, field, EpochLog, entry.model).model if key else None

    async def _write(self, round: int, update: Update) -> None:
        job = self.job_entry.id
        if (self.name, round) in self.job_entry.provenance:
            return
        key = await self.fetcher.own_key()
        await self.clock.offload(self.store.flush)
        field = partial(AssociatedData, self.registry.domain, job, round, self.name)
        data = seal(key, field("data"), update.data)
        epoch_log = seal(key, field("model"), EpochLog(update.model, update.epochs))
        await self.ledger.send(Provenance(job, round, data, epoch_log))

    async def collect_keys(self) -> None:
        """A witness holds each trainer's keys, so that its entries open without its help."""
        if self.name not in self.job_entry.witnesses:
            return
        provenance, seen = self.job_entry.provenance, 0
        searches: dict[str, dict[bytes, asyncio.Task[bytes]]] = {}
        async with asyncio.TaskGroup() as owner:
            while True:
                for entry in itertools.islice(provenance.values(), seen, None):
                    assert isinstance(entry.event, Provenance)
                    wanted = key_needed(entry.event.data)
                    sought = searches.setdefault(entry.author, {})
                    # An honest trainer has one key, and one more for each removal or key change.
                    changes = len(self.registry.members[entry.author].retired)
                    if wanted not in sought and len(sought) <= self.registry.removals + changes:
                        fetch = partial(self.fetcher.key, wanted, entry.author)
                        search = self.diagnostics.retry(f"fetch {entry.author}'s key", fetch)
                        sought[wanted] = owner.create_task(search)
                seen = len(provenance)
                await self.changed.next.wait()
