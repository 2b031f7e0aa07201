"""A job's two masked sums: class counts before its first round, and figures after its last."""

import os
from functools import partial

import msgspec

from fedjury.node.driver.context import Context
from fedjury.node.driver.supplies import Supplies
from fedjury.node.history import final_figures
from fedjury.node.journal import QUIET_SECONDS, PeerError
from fedjury.node.store import Item, Outcome
from fedjury.node.text import listed
from fedjury.protocol import masking
from fedjury.protocol.codec import digest
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.job import Job
from fedjury.protocol.ledger import Post
from fedjury.protocol.masking import Figures, Topic
from fedjury.protocol.registry import Listing
from fedjury.protocol.sealing import Place, exchange_key, key_needed, seal, unseal
from fedjury.protocol.work import CountClasses, Counted, Summarise
from fedjury.roles.classifier import summary

_SHARES: dict[Topic, Item] = {Topic.CLASS_COUNTS: "counts share", Topic.FIGURES: "figures share"}


class Pooling:
    def __init__(self, context: Context, listing: Listing, supplies: Supplies) -> None:
        self._context = context
        self._listing = listing
        self._supplies = supplies

    async def begin(self, job: Job) -> None:
        """Return when the first round can start."""
        context, name = self._context, self._listing.id
        if not masking.needs_class_counts(job):
            return
        if context.store.item(name, "class counts", tuple[int, ...]) is None:
            length = len(masking.class_names(job))
            request = CountClasses(name, job.workload)
            counts = await self._pool(job, Topic.CLASS_COUNTS, request, length) or (1,) * length
            await self._save("class counts", counts)

    async def pool_figures(self, job: Job, last: Outcome) -> None:
        context, name, classes = self._context, self._listing.id, masking.class_names(job)
        length = summary.length(len(classes))
        # Sites with too few examples add zeros, which would leave the others exposed.
        enough = len(last.record.reports) >= masking.SMALLEST_COHORT
        possible = job.figures and classes and enough and length <= masking.MAX_VALUES
        if not possible or final_figures(context.store, name):
            return
        request = Summarise(name, job.workload, last.record.model)
        if pooled := await self._pool(job, Topic.FIGURES, request, length):
            found = summary.summarise(pooled, len(classes))
            await self._save("figures", Figures(classes, *msgspec.structs.astuple(found)))

    async def _save(self, item: Item, value: object) -> None:
        async def attempt() -> None:
            self._context.store.save_item(self._listing.id, item, value)
            await self._context.flush()

        await self._context.journal.persist(f"save the job's {item}", attempt)
        self._context.changed.beat()

    async def _pool(
        self, job: Job, topic: Topic, request: CountClasses | Summarise, length: int
    ) -> tuple[int, ...] | None:
        """None if a member has spoilt the sum, in which case no site waits for it."""
        context, cohort = self._context, masking.cohort(job)
        what = topic.name.lower().replace("_", " ")
        try:
            secret = await self._mask_secret() if context.name in cohort else None
            keys = await self._gather(cohort, Topic.MASK_KEY)
            masking.check_keys(keys)
            if secret and (context.name, topic) not in self._listing.posts:
                await self._share(secret, keys, topic, request)
            return masking.total(await self._gather(cohort, topic), length)
        except InvalidError as error:
            context.journal.log.warning("job %s goes without pooled %s: %s", job.name, what, error)
            return None

    async def _mask_secret(self) -> bytes:
        """This site's own, once its public half is on the ledger."""
        context, name = self._context, self._listing.id
        if context.store.item(name, "mask secret", bytes) is None:
            await self._save("mask secret", os.urandom(32))
        secret = context.store.item(name, "mask secret", bytes)
        assert secret
        await self._post(Topic.MASK_KEY, exchange_key(secret))
        return secret

    async def _share(
        self, secret: bytes, keys: dict[str, bytes], topic: Topic, request: CountClasses | Summarise
    ) -> None:
        context, name = self._context, self._listing.id
        # Kept until the ledger has it: two shares under one mask would give away their difference.
        share = context.store.item(name, _SHARES[topic], bytes)
        if share is None:
            count = partial(context.workshop.ask, request, Counted)
            values = (await context.journal.persist("count for a masked sum", count)).values
            sum_id = digest("sum", name, int(topic))
            share = await context.clock.offload(
                partial(masking.mask, values, context.name, secret, keys, sum_id)
            )
            await self._save(_SHARES[topic], share)
        await self._post(topic, share)

    async def _post(self, topic: Topic, value: bytes) -> None:
        context = self._context

        async def attempt() -> None:
            if (context.name, topic) not in self._listing.posts:
                sealed = seal(self._supplies.own_key(), self._place(context.name, topic), value)
                await context.ledger.send(Post(self._listing.id, int(topic), sealed))

        await context.journal.persist("post a share of a masked sum", attempt)

    async def _gather(self, cohort: tuple[str, ...], topic: Topic) -> dict[str, bytes]:
        """Every post of the cohort on a topic. Raises InvalidError."""
        context, posts = self._context, self._listing.posts

        def missing() -> list[str]:
            return [member for member in cohort if (member, topic) not in posts]

        def removed() -> list[str]:
            return [member for member in missing() if not context.registry.is_member(member)]

        async def wait() -> None:
            try:
                async with context.clock.timeout(QUIET_SECONDS):
                    await context.changed.until(lambda: not missing() or removed())
            except TimeoutError:
                raise PeerError(f"it needs every site, and lacks {listed(missing())}") from None

        await context.journal.persist("finish a masked sum", wait)
        if gone := removed():
            raise InvalidError(f"{listed(gone)} was removed before it posted its share")
        opened = {}
        for member in cohort:
            sealed = posts[member, topic]
            fetch = partial(self._key, member, sealed)
            key = await context.journal.persist(f"fetch {member}'s key", fetch)
            if key is None:
                raise InvalidError(f"{member} was removed before it handed over its key")
            opened[member] = unseal(key, self._place(member, topic), bytes, sealed)
        return opened

    async def _key(self, member: str, sealed: bytes) -> bytes | None:
        try:
            return await self._supplies.key(key_needed(sealed), member)
        except PeerError:
            if self._context.registry.is_member(member):
                raise
            return None

    def _place(self, member: str, topic: Topic) -> Place:
        return Place(self._context.registry.domain, self._listing.id, int(topic), member, "post")
