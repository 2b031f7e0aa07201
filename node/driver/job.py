"""Drives one job, from its proposal to its last round."""

import asyncio
import itertools
from functools import partial

from fedjury.node.config import Consent
from fedjury.node.deployment.deploying import deploy
from fedjury.node.deployment.retraining import only_retrains
from fedjury.node.driver.context import Context
from fedjury.node.driver.pooling import Pooling
from fedjury.node.driver.round import RoundDriver
from fedjury.node.driver.supplies import Supplies
from fedjury.node.journal import PeerError
from fedjury.node.retention import Retention
from fedjury.node.store import Outcome
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.job import Job
from fedjury.protocol.ledger import Approve, Provenance
from fedjury.protocol.messages import Letter, Message, Trail, Update, read
from fedjury.protocol.registry import Listing
from fedjury.protocol.round.board import Bearer
from fedjury.protocol.round.terms import Opening, Terms
from fedjury.protocol.sealing import Place, key_needed, seal
from fedjury.protocol.submission import check_job, open_job
from fedjury.protocol.work import Survey, Surveyed

EARLY_SECONDS = 5.0
"""How long a letter for a later round is held while this node catches up with the ledger."""


class JobDriver:
    def __init__(self, context: Context, listing: Listing, consent: Consent) -> None:
        self.listing = listing
        self.supplies = Supplies(context, listing)
        self.job = context.store.job(listing.id)
        self.last = context.store.last_outcome(listing.id)
        self.round: RoundDriver | None = None
        self.halted = ""
        """Why this node has stopped working on the job for good."""
        self.concluded = False
        """Whether the finished job's model is deployed or declined, and its figures are pooled."""
        self._context = context
        self._consent = consent
        self._pooling = Pooling(context, listing, self.supplies)
        self._retention = Retention(context.store, context.workshop.models, context.name, listing)
        self._ready = False
        self._unrecorded: dict[int, Update] = {}

    @property
    def rounds_done(self) -> int:
        return self.last.following.round - 1 if self.last else 0

    @property
    def is_over(self) -> bool:
        """Whether the job has ended and this node has all its rounds."""
        ended = self.listing.state in ("finished", "cancelled")
        return ended and self.rounds_done >= self.listing.committed_rounds

    @property
    def is_orphaned(self) -> bool:
        listing = self.listing
        unapproved = listing.state == "proposed" and self._context.name not in listing.approvals
        return unapproved and not self._context.registry.is_member(listing.submitter)

    async def open(self) -> Job:
        """Read the job from the ledger. Raises FedjuryError."""
        if self.job is None:
            sealed, submitter = self.listing.submit.sealed, self.listing.submitter
            self.supplies.own_key()
            key = await self.supplies.key(key_needed(sealed), submitter)
            job = open_job(self._context.registry.domain, self.listing, key)
            self._context.store.save_job(job)
            self.job = job
            self._context.changed.beat()
        return self.job

    async def approve(self) -> None:
        """Consent to the job, if this site can do its part. Raises FedjuryError."""
        context, job = self._context, await self.open()
        check_job(job)
        if {"trainer", "tester"} & set(self.listing.roles[context.name]):
            await context.workshop.ask(Survey(self.listing.id, job.workload, job.parent), Surveyed)
        context.store.consent(self.listing.id)
        await context.flush()
        context.changed.beat()
        if context.name not in self.listing.approvals:
            await context.ledger.send(Approve(self.listing.id))

    async def deliver(self, letter: Letter[Message], caller: str) -> None:
        """Take a peer's letter. Raises PeerError to have it sent again, or InvalidError."""
        context, round = self._context, letter.envelope.round
        try:
            async with context.clock.timeout(EARLY_SECONDS):
                await context.changed.until(
                    lambda: self.is_over or self.rounds_done >= round - (self.round is not None)
                )
        except TimeoutError:
            raise PeerError(f"it has not yet reached round {round}") from None
        if self.round and self.rounds_done == round - 1:
            self.round.receive(letter, Bearer(caller))

    async def run(self) -> None:
        """Work on the job, then see to its late entries, for ever. Raises HistoryError."""
        context = self._context
        async with asyncio.TaskGroup() as owner:
            owner.create_task(self._collect_keys())
            owner.create_task(self._record_updates())
            preparing = owner.create_task(self._prepare())
            await context.changed.until(lambda: self.is_over or self._ready or self.is_orphaned)
            preparing.cancel()
            if self.is_orphaned:
                raise FedjuryError("its submitter was removed before it started")
            # A download that a crash broke off is still wanted, unless the job is over.
            self._prune(leftovers=self.is_over)
            while not self.is_over:
                await self._play_round()
                self._prune(leftovers=True)
            if self.listing.state == "finished":
                owner.create_task(self._conclude())

    async def _conclude(self) -> None:
        context = self._context
        await context.changed.until(lambda: self.job)
        assert self.job and self.last
        await context.journal.persist(
            "deploy the final model", partial(deploy, context, self.job, self.last)
        )
        context.changed.beat()
        await self._pooling.pool_figures(self.job, self.last)
        self.concluded = True
        context.changed.beat()

    def _prune(self, leftovers: bool) -> None:
        context = self._context
        if context.workshop.shares_models:
            return  # Simulated nodes have one copy of each file between them.
        try:
            self._retention.prune(self.last, context.spare_bytes)
            if leftovers:
                self._retention.drop_leftovers()
        except (FedjuryError, OSError) as error:
            context.journal.log.warning("cannot remove the models that are done with: %s", error)

    async def _prepare(self) -> None:
        context, listing = self._context, self.listing
        persist, short = context.journal.persist, listing.id.hex()[:12]
        job = await persist(f"read job {short}", self.open)
        if listing.state == "proposed" and context.name not in listing.approvals:
            standing = await persist(f"weigh job {short}", partial(self._has_standing_consent, job))
            if standing or context.store.has_consent(listing.id):
                await persist(f"approve job {short}", self.approve)
            else:
                context.journal.log.info(
                    "%s proposes job %s (%s); see it with `fedjury approve`",
                    listing.submitter,
                    short,
                    job.name,
                )
        await context.changed.until(partial(context.store.has_consent, listing.id))
        await persist(f"run job {short}", partial(self._fetch_start, job))
        await context.changed.until(lambda: listing.state != "proposed")
        await self._pooling.begin(job)
        self._ready = True
        context.changed.beat()

    async def _has_standing_consent(self, job: Job) -> bool:
        return self._consent.covers(self.listing.id, self.listing.submitter) or (
            self._consent.retraining and await only_retrains(self._context, self.listing, job)
        )

    async def _fetch_start(self, job: Job) -> None:
        check_job(job)
        await self.supplies.model(job.model, job.model_bytes, "global", 0, self.listing.submitter)
        try:
            self._context.workshop.models.open(job.model)
        except InvalidError as error:
            raise FedjuryError(f"its starting model is malformed: {error}; cancel it") from None

    async def _play_round(self) -> None:
        context, job = self._context, self.job
        assert job
        opening = self.last.following if self.last else Opening.first(job)
        # A ledger mirror that was lost, and is being fetched again, is behind the store.
        await context.changed.until(lambda: self.listing.committed_rounds >= opening.round - 1)
        terms = Terms(context.registry, self.listing, job, opening)

        async def begin() -> RoundDriver:
            verdict = self.last.verdict if self.last else None
            counts = context.store.item(self.listing.id, "class counts", tuple[int, ...]) or ()
            driver = context.round_driver or RoundDriver
            return driver(context, self.supplies, terms, verdict, counts, self._announce)

        self.round = await context.journal.persist(f"begin round {opening.round}", begin)
        context.changed.beat()
        try:
            outcome = await self.round.run()
        finally:
            self.round = None
        if outcome:
            self.last = outcome
            self._log(job, outcome)
        context.changed.beat()

    def _log(self, job: Job, outcome: Outcome) -> None:
        log, verdict, name = self._context.journal.log, outcome.verdict, self._context.name
        model = outcome.record.model.hex()[:12]
        log.info("job %s: round %d is committed, with model %s", job.name, verdict.round, model)
        for what, reasons in (
            ("this site's report is excluded", verdict.excluded_testers),
            ("this site's update is held out", verdict.held_out_trainers),
            ("this site's report is capped", verdict.capped_testers),
            ("this site's update is capped", verdict.capped_trainers),
        ):
            if name in reasons:
                log.warning("round %d: %s: %s", verdict.round, what, reasons[name])
        if self.is_over:
            log.info("job %s is %s", job.name, self.listing.state)

    def _announce(self, round: int, update: Update) -> None:
        self._unrecorded[round] = update
        self._context.changed.beat()

    async def _record_updates(self) -> None:
        """Write this site's provenance entries, off the round's path, and those a crash delayed."""
        context, listing = self._context, self.listing
        for round in range(1, self.rounds_done + 1):
            if (context.name, round) not in listing.provenance:
                for envelope in context.store.letters(listing.id, round):
                    message = read(context.registry.domain, envelope).message
                    if envelope.author == context.name and isinstance(message, Update):
                        self._unrecorded[round] = message
        while True:
            await context.changed.until(lambda: self._unrecorded)
            for round in list(self._unrecorded):
                doing = f"record the update of round {round} on the ledger"
                await context.journal.persist(doing, partial(self._record, round))
                del self._unrecorded[round]

    async def _record(self, round: int) -> None:
        context, update = self._context, self._unrecorded[round]
        if (context.name, round) in self.listing.provenance:
            return
        await context.flush()
        place = partial(Place, context.registry.domain, self.listing.id, round, context.name)
        key = self.supplies.own_key()
        data = seal(key, place("data"), update.data)
        trail = seal(key, place("model"), Trail(update.model, update.epochs))
        await context.ledger.send(Provenance(self.listing.id, round, data, trail))

    async def _collect_keys(self) -> None:
        """A witness holds each trainer's keys, so that its entries open without its help."""
        context, provenance = self._context, self.listing.provenance
        if context.name not in self.listing.witnesses:
            return
        seen = 0
        searches: dict[str, dict[bytes, asyncio.Task[bytes]]] = {}
        async with asyncio.TaskGroup() as owner:
            while True:
                for entry in itertools.islice(provenance.values(), seen, None):
                    assert isinstance(entry.event, Provenance)
                    wanted, own = (
                        key_needed(entry.event.data),
                        searches.setdefault(entry.author, {}),
                    )
                    # An honest trainer has one key, and one more for each removal or key change.
                    changes = len(context.registry.members[entry.author].retired)
                    if wanted not in own and len(own) <= context.registry.removals + changes:
                        fetch = partial(self.supplies.key, wanted, entry.author)
                        search = context.journal.persist(f"fetch {entry.author}'s key", fetch)
                        own[wanted] = owner.create_task(search)
                seen = len(provenance)
                await context.changed.next.wait()
