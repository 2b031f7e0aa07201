"""Trainers' provenance entries on the ledger: writing this site's, and keeping others' keys."""

import asyncio
from dataclasses import dataclass
from functools import partial

from fedjury.node.driver.fetcher import Fetcher
from fedjury.node.runtime.clock import Clock, Notifier
from fedjury.node.runtime.diagnostics import Diagnostics
from fedjury.node.store.database import Store
from fedjury.protocol.codec import encode
from fedjury.protocol.crypto.sealing import AssociatedData, seal
from fedjury.protocol.ledger import Ledger, Provenance
from fedjury.protocol.messages import EpochLog, ListedCommitment, Update, read
from fedjury.protocol.registry import JobEntry, Registry
from fedjury.protocol.round.cutoff import EntryBody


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
        self._unwritten: dict[int, tuple[Update, tuple[ListedCommitment, ...]]] = {}
        self._taken: set[int] = set()

    def add(self, round: int, update: Update, listed: tuple[ListedCommitment, ...] = ()) -> None:
        """Take this site's own update, once it is saved. After the cut-off no list is needed."""
        entered = self.job_entry.provenance
        self._taken = {taken for taken in self._taken if (self.name, taken) not in entered}
        if round not in self._taken and (self.name, round) not in entered:
            self._taken.add(round)
            self._unwritten[round] = (update, listed)
            self.changed.notify()

    async def write_entries(self, rounds_done: int) -> None:
        """For ever. It begins with those that a crash delayed."""
        for round in range(1, rounds_done + 1):
            if (self.name, round) not in self.job_entry.provenance:
                for envelope in self.store.messages(self.job_entry.id, round):
                    message = read(self.registry.domain, envelope).message
                    if envelope.author == self.name and isinstance(message, Update):
                        self.add(round, message)
        while True:
            await self.changed.until(lambda: self._unwritten)
            for round in list(self._unwritten):
                doing = f"record the update of round {round} on the ledger"
                await self.diagnostics.retry(
                    doing, partial(self._write, round, *self._unwritten[round])
                )
                del self._unwritten[round]

    async def _write(
        self, round: int, update: Update, listed: tuple[ListedCommitment, ...]
    ) -> None:
        job = self.job_entry.id
        if (self.name, round) in self.job_entry.provenance:
            return
        key = await self.fetcher.own_key()
        await self.clock.offload(self.store.flush)
        field = partial(AssociatedData, self.registry.domain, job, round, self.name)
        data = seal(key, field("data"), update.data)
        epoch_log = seal(key, field("model"), EpochLog.of(update))
        await self.ledger.send(Provenance(job, round, data, encode(EntryBody(epoch_log, listed))))

    async def collect_keys(self) -> None:
        """A witness holds each trainer's keys, so that its entries open without its help."""
        if self.name not in self.job_entry.witnesses:
            return
        sought: set[tuple[str, bytes]] = set()
        async with asyncio.TaskGroup() as owner:
            while True:
                for trainer, keys in self.job_entry.provenance_keys.items():
                    for wanted in keys:
                        if (trainer, wanted) not in sought:
                            sought.add((trainer, wanted))
                            fetch = partial(self.fetcher.key, wanted, trainer)
                            owner.create_task(
                                self.diagnostics.retry(f"fetch {trainer}'s key", fetch)
                            )
                await self.changed.next.wait()
