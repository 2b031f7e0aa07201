"""A job's two sums of counts: class counts before its first round, and figures after its last."""

import os
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np

from fedjury.node.config.identity import Keyring
from fedjury.node.driver.fetcher import Fetcher
from fedjury.node.executors.compute import Compute
from fedjury.node.runtime.clock import Clock, Notifier
from fedjury.node.runtime.diagnostics import Diagnostics, PeerError
from fedjury.node.runtime.tasks import task_group
from fedjury.node.runtime.text import listed
from fedjury.node.store.database import Item, Outcome, Store
from fedjury.node.store.history import final_figures
from fedjury.protocol.codec import digest, encode
from fedjury.protocol.crypto.sealing import AssociatedData, exchange_key, key_needed, seal, unseal
from fedjury.protocol.errors import InvalidError, PermanentError
from fedjury.protocol.job import Job
from fedjury.protocol.ledger import Ledger, Post
from fedjury.protocol.privacy import pooled_counts, secure_sum
from fedjury.protocol.privacy.budget import Budget
from fedjury.protocol.privacy.pooled_counts import MaskedCounts, Topics
from fedjury.protocol.privacy.secure_sum import SMALLEST_COHORT, Group, Party
from fedjury.protocol.registry import JobEntry, Registry
from fedjury.protocol.round.cutoff import majority
from fedjury.protocol.round.timeouts import SLOWEST
from fedjury.protocol.tensors import Array
from fedjury.protocol.work import CountClasses, Counted, Summarise
from fedjury.roles.workloads import final_counts


@dataclass(frozen=True)
class Sum:
    topics: Topics
    request: CountClasses | Summarise
    length: int
    began_at: int
    """The position on the ledger whose keys it uses."""
    hiding: Collection[str]
    """The sites that are known to add more than zeros, and so hide the others."""


@dataclass(eq=False)
class SecureSums:
    keyring: Keyring
    job_entry: JobEntry
    registry: Registry
    ledger: Ledger
    fetcher: Fetcher
    store: Store
    compute: Compute
    clock: Clock
    diagnostics: Diagnostics
    changed: Notifier

    async def pool_class_counts(self, job: Job) -> None:
        """Return when the first round can start."""
        job_entry, length = self.job_entry, len(job.workload.classes)
        known = self.store.item(job_entry.id, "class counts", tuple[int, ...])
        if job.pools_class_counts and known is None:
            request = CountClasses(job_entry.id, job.workload, Budget.of(job).class_counts)
            sites = secure_sum.cohort(job)
            wanted = Sum(pooled_counts.CLASS_COUNTS, request, length, job_entry.started_at, sites)
            counts = await self._pool(job, wanted) or (1,) * length
            await self._save("class counts", tuple(max(0, count) for count in counts))

    async def pool_statistics(self, job: Job) -> None:
        job_entry, sites, name = self.job_entry, secure_sum.cohort(job), self.keyring.name
        if self.store.item(job_entry.id, "statistics", tuple[int, ...]) is None:
            seat = sites.index(name) if name in sites else 0, len(sites)
            request = CountClasses(job_entry.id, job.workload, job.privacy_cost, seat)
            length, began_at = job.workload.statistics, job_entry.started_at
            wanted = Sum(pooled_counts.CLASS_COUNTS, request, length, began_at, sites)
            await self._save("statistics", await self._pool(job, wanted) or ())

    async def pool_figures(self, job: Job, last: Outcome) -> None:
        job_id, length, reporters = self.job_entry.id, final_counts.length(job), last.record.reports
        enough = len(reporters) >= SMALLEST_COHORT
        possible = job.figures and length and enough and length <= secure_sum.MAX_VALUES
        if not possible or final_figures(self.store, job_id):
            return
        request = Summarise(job_id, job.workload, last.record.model, Budget.of(job).figures)
        ended_at = self.job_entry.opened_at(last.round + 1)
        wanted = Sum(pooled_counts.FIGURES, request, length, ended_at, reporters)
        if pooled := await self._pool(job, wanted):
            await self._save("figures", final_counts.figures(job, pooled))

    async def _save(self, item: Item, value: object) -> None:
        async def attempt() -> None:
            await self.clock.offload(self.store.save_item, self.job_entry.id, item, value)
            await self.clock.offload(self.store.flush)

        await self.diagnostics.retry(f"save the job's {item}", attempt)
        self.changed.notify()

    async def _pool(self, job: Job, wanted: Sum) -> tuple[int, ...] | None:
        """The total of the groups that open. No wait is endless, so no site can stall the job."""
        if job.privacy == "private" and not wanted.request.privacy_cost:  # That means no noise.
            raise PermanentError(f"its `epsilon` has no share for the {wanted.topics.name}")
        name, groups, began = self.keyring.name, secure_sum.count_groups(job), self.clock.now()
        party = self._party(groups, wanted)
        if party and (name, wanted.topics.counts) not in self.job_entry.posts:
            await self._contribute_in_time(party, wanted)
        patience = max(4 * job.grace, SLOWEST * (self.clock.now() - began))
        patience = job.grace if self._is_too_late(wanted) else patience
        totals, missing = [], list(secure_sum.cohort(job))
        for group in sorted(groups, key=lambda group: name not in group.members):
            own = party if name in group.members else None
            try:
                contributed = await self._contributions(group, own, wanted, patience)
                totals.append(await self._open(group, own, wanted.topics, contributed, patience))
                missing = [site for site in missing if site not in contributed]
            except InvalidError as error:
                self.diagnostics.log.warning(
                    "job %s: no %s from %s: %s", job.name, wanted.topics.name, group.name, error
                )
        if totals and missing:
            self.diagnostics.log.warning(
                "job %s: the pooled %s leave out %s", job.name, wanted.topics.name, listed(missing)
            )
        return tuple(np.sum(totals, axis=0).tolist()) if totals else None

    def _party(self, groups: tuple[Group, ...], wanted: Sum) -> Party | None:
        """None also if this site has replaced its keys since the sum began."""
        name, secret = self.keyring.name, self.keyring.identity.exchange
        for group in (group for group in groups if name in group.members):
            keys = secure_sum.exchange_keys(self.registry, group, wanted.began_at)
            if keys[name] == exchange_key(secret):
                sum_id = digest("sum", self.job_entry.id, wanted.topics.counts)
                return Party(group, name, secret, keys, sum_id)
        return None

    def _is_too_late(self, wanted: Sum) -> bool:
        """Whether the others are past the class counts, and need this site for the rounds."""
        job_entry = self.job_entry
        trainers = [site for site, roles in job_entry.roles.items() if "trainer" in roles]
        has_begun = len(job_entry.provenance_order.get(1, ())) >= majority(trainers) > 0
        return wanted.topics == pooled_counts.CLASS_COUNTS and has_begun

    async def _contribute_in_time(self, party: Party, wanted: Sum) -> None:
        async with task_group() as owner:
            contributing = owner.create_task(self._contribute(party, wanted))
            contributing.add_done_callback(lambda _: self.changed.notify())
            await self.changed.until(lambda: contributing.done() or self._is_too_late(wanted))
            contributing.cancel()

    async def _contribute(self, party: Party, wanted: Sum) -> None:
        # Saved before it leaves: counting again after a crash would be a second release.
        item: Item = "figures share" if wanted.topics == pooled_counts.FIGURES else "counts share"
        post = self.store.item(self.job_entry.id, item, MaskedCounts)
        if post is None:
            count = partial(self.compute.ask, wanted.request, Counted)
            values = (await self.diagnostics.retry("count for a secure sum", count)).values
            shares, masks = await self.clock.offload(party.deal, os.urandom(32))
            hidden = secure_sum.masked(np.array(values, pooled_counts.COUNT), masks)
            await self._save(item, post := MaskedCounts(hidden.tobytes(), shares))
        await self._post(wanted.topics.counts, encode(post))

    async def _contributions(
        self, group: Group, party: Party | None, wanted: Sum, patience: float
    ) -> dict[str, MaskedCounts]:
        """Raises InvalidError."""
        topics = wanted.topics
        fixed = partial(pooled_counts.contributions, self.job_entry, group, topics, wanted.length)
        if not await self._within(patience, lambda: fixed() is not None) and party:
            await self._post(topics.waited, b"")
        await self._within(patience, lambda: fixed() is not None)
        contributed = fixed() or {}
        hiding = sum(site in wanted.hiding for site in contributed)
        if len(contributed) < group.least or hiding < SMALLEST_COHORT:
            raise InvalidError("too few of its sites have contributed to hide each other's")
        return contributed

    async def _open(
        self,
        group: Group,
        party: Party | None,
        topics: Topics,
        contributed: dict[str, MaskedCounts],
        patience: float,
    ) -> Array:
        """Raises InvalidError."""
        topic, posts = topics.unmasking, self.job_entry.posts
        if party:
            key = await self.diagnostics.retry("save a key", self.fetcher.own_key)
            shares = party.unmask(pooled_counts.dealt(contributed))
            await self._post(topic, seal(key, self._associated_data(party.name, topic), shares))
        unmaskings: dict[str, bytes] = {}
        deadline = self.clock.now() + patience
        while True:
            posted = [site for site in group.members if (site, topic) in posts]
            for site in (site for site in posted if site not in unmaskings):
                with suppress(PeerError, InvalidError):
                    key = await self.fetcher.key(key_needed(posts[site, topic]), site)
                    place = self._associated_data(site, topic)
                    unmaskings[site] = unseal(key, place, bytes, posts[site, topic])
            if (total := pooled_counts.total(group, contributed, unmaskings.items())) is not None:
                return total
            if self.ledger.trouble:
                deadline = self.clock.now() + patience
            elif self.clock.now() > deadline:
                raise InvalidError("too few of its sites have sent true shares to unmask it")
            await self.clock.wait(self.changed.next, 1)

    async def _within(self, seconds: float, condition: Callable[[], bool]) -> bool:
        """Time without the ledger does not end a wait: the others may have posted meanwhile."""
        while True:
            with suppress(TimeoutError):
                async with self.clock.timeout(seconds):
                    await self.changed.until(condition)
            if condition() or not self.ledger.trouble:
                return condition()

    async def _post(self, topic: int, body: bytes) -> None:
        async def attempt() -> None:
            if (self.keyring.name, topic) not in self.job_entry.posts:
                await self.clock.offload(self.store.flush)  # The key that it may be sealed with.
                await self.ledger.send(Post(self.job_entry.id, topic, body))

        await self.diagnostics.retry("post its part of a secure sum", attempt)

    def _associated_data(self, member: str, topic: int) -> AssociatedData:
        return AssociatedData(self.registry.domain, self.job_entry.id, topic, member, "post")
