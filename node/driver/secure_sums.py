"""A job's two secure sums: class counts before its first round, and figures after its last."""

import os
from dataclasses import dataclass
from functools import partial

from fedjury.node.driver.fetcher import Fetcher
from fedjury.node.executors.compute import Compute
from fedjury.node.runtime.clock import Clock, Notifier
from fedjury.node.runtime.diagnostics import QUIET_SECONDS, Diagnostics, PeerError
from fedjury.node.runtime.text import listed
from fedjury.node.store.database import Item, Outcome, Store
from fedjury.node.store.history import final_figures
from fedjury.protocol.codec import digest
from fedjury.protocol.crypto.sealing import AssociatedData, exchange_key, key_needed, seal, unseal
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.job import Job
from fedjury.protocol.ledger import Ledger, Post
from fedjury.protocol.privacy import secure_sum
from fedjury.protocol.privacy.budget import Budget
from fedjury.protocol.privacy.secure_sum import Topic
from fedjury.protocol.registry import JobEntry, Registry
from fedjury.protocol.work import CountClasses, Counted, Summarise
from fedjury.roles.workloads.classifier import summary

_SHARES: dict[Topic, Item] = {Topic.CLASS_COUNTS: "counts share", Topic.FIGURES: "figures share"}


@dataclass(eq=False)
class SecureSums:
    name: str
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
        job_id = self.job_entry.id
        if not job.workload.wants_class_counts:
            return
        if self.store.item(job_id, "class counts", tuple[int, ...]) is None:
            length = len(job.workload.classes)
            request = CountClasses(job_id, job.workload, Budget.of(job).class_counts)
            counts = await self._pool(job, Topic.CLASS_COUNTS, request, length) or (1,) * length
            await self._save("class counts", tuple(max(0, count) for count in counts))

    async def pool_figures(self, job: Job, last: Outcome) -> None:
        job_id, classes = self.job_entry.id, job.workload.classes
        length = summary.length(len(classes))
        # Sites with too few examples add zeros, which would leave the others exposed.
        enough = len(last.record.reports) >= secure_sum.SMALLEST_COHORT
        possible = job.figures and classes and enough and length <= secure_sum.MAX_VALUES
        if not possible or final_figures(self.store, job_id):
            return
        request = Summarise(job_id, job.workload, last.record.model, Budget.of(job).figures)
        if pooled := await self._pool(job, Topic.FIGURES, request, length):
            await self._save("figures", summary.figures(pooled, classes))

    async def _save(self, item: Item, value: object) -> None:
        async def attempt() -> None:
            await self.clock.offload(self.store.save_item, self.job_entry.id, item, value)
            await self.clock.offload(self.store.flush)

        await self.diagnostics.retry(f"save the job's {item}", attempt)
        self.changed.notify()

    async def _pool(
        self, job: Job, topic: Topic, request: CountClasses | Summarise, length: int
    ) -> tuple[int, ...] | None:
        """None if a member has spoilt the sum, in which case no site waits for it."""
        cohort = secure_sum.cohort(job)
        what = topic.name.lower().replace("_", " ")
        try:
            secret = await self._mask_secret() if self.name in cohort else None
            keys = await self._gather(cohort, Topic.MASK_KEY)
            secure_sum.check_keys(keys)
            if secret and (self.name, topic) not in self.job_entry.posts:
                await self._share(secret, keys, topic, request)
            return secure_sum.total(
                await self._gather(cohort, topic), length, job.privacy == "private"
            )
        except InvalidError as error:
            self.diagnostics.log.warning("job %s goes without pooled %s: %s", job.name, what, error)
            return None

    async def _mask_secret(self) -> bytes:
        """This site's own, once its public half is on the ledger."""
        job_id = self.job_entry.id
        if self.store.item(job_id, "mask secret", bytes) is None:
            await self._save("mask secret", os.urandom(32))
        secret = self.store.item(job_id, "mask secret", bytes)
        assert secret
        await self._post(Topic.MASK_KEY, exchange_key(secret))
        return secret

    async def _share(
        self, secret: bytes, keys: dict[str, bytes], topic: Topic, request: CountClasses | Summarise
    ) -> None:
        job_id = self.job_entry.id
        # Kept until the ledger has it: two shares under one mask would give away their difference.
        share = self.store.item(job_id, _SHARES[topic], bytes)
        if share is None:
            count = partial(self.compute.ask, request, Counted)
            values = (await self.diagnostics.retry("count for a secure sum", count)).values
            sum_id = digest("sum", job_id, int(topic))
            share = await self.clock.offload(
                secure_sum.mask, values, self.name, secret, keys, sum_id
            )
            await self._save(_SHARES[topic], share)
        await self._post(topic, share)

    async def _post(self, topic: Topic, value: bytes) -> None:
        async def attempt() -> None:
            if (self.name, topic) not in self.job_entry.posts:
                sealed = seal(
                    await self.fetcher.own_key(), self._associated_data(self.name, topic), value
                )
                await self.ledger.send(Post(self.job_entry.id, int(topic), sealed))

        await self.diagnostics.retry("post a share of a secure sum", attempt)

    async def _gather(self, cohort: tuple[str, ...], topic: Topic) -> dict[str, bytes]:
        """Every post of the cohort on a topic. Raises InvalidError."""
        posts = self.job_entry.posts

        def missing() -> list[str]:
            return [member for member in cohort if (member, topic) not in posts]

        def removed() -> list[str]:
            return [member for member in missing() if not self.registry.is_member(member)]

        async def wait() -> None:
            try:
                async with self.clock.timeout(QUIET_SECONDS):
                    await self.changed.until(lambda: not missing() or removed())
            except TimeoutError:
                raise PeerError(f"it needs every site, and lacks {listed(missing())}") from None

        await self.diagnostics.retry("finish a secure sum", wait)
        if gone := removed():
            raise InvalidError(f"{listed(gone)} was removed before it posted its share")
        opened = {}
        for member in cohort:
            sealed = posts[member, topic]
            fetch = partial(self._key, member, sealed)
            key = await self.diagnostics.retry(f"fetch {member}'s key", fetch)
            if key is None:
                raise InvalidError(f"{member} was removed before it handed over its key")
            opened[member] = unseal(key, self._associated_data(member, topic), bytes, sealed)
        return opened

    async def _key(self, member: str, sealed: bytes) -> bytes | None:
        try:
            return await self.fetcher.key(key_needed(sealed), member)
        except PeerError:
            if self.registry.is_member(member):
                raise
            return None

    def _associated_data(self, member: str, topic: Topic) -> AssociatedData:
        return AssociatedData(self.registry.domain, self.job_entry.id, int(topic), member, "post")
