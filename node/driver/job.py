"""Drives one job, from its proposal to its last round."""

import asyncio
import itertools
from functools import partial

from fedjury.node.config.settings import Consent
from fedjury.node.deployment.deploying import deploy
from fedjury.node.deployment.retraining import only_retrains
from fedjury.node.driver.context import Context
from fedjury.node.driver.fetcher import Fetcher
from fedjury.node.driver.round import RoundDriver
from fedjury.node.driver.secure_sums import SecureSums
from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.store.database import Outcome
from fedjury.node.store.retention import Retention
from fedjury.protocol.crypto.sealing import AssociatedData, key_needed, seal
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.job import Job
from fedjury.protocol.ledger import Approve, Provenance
from fedjury.protocol.messages import EpochLog, Message, SignedMessage, Update, read
from fedjury.protocol.registry import JobEntry
from fedjury.protocol.round.context import RoundContext, RoundStart
from fedjury.protocol.round.state import Sender
from fedjury.protocol.submission import check_job, open_job
from fedjury.protocol.work import CheckData, DataChecked

EARLY_SECONDS = 5.0
"""How long a message for a later round is held while this node catches up with the ledger."""


class JobDriver:
    def __init__(self, context: Context, job_entry: JobEntry, consent: Consent) -> None:
        self.job_entry = job_entry
        self.fetcher = Fetcher(context, job_entry)
        self.job = context.store.job(job_entry.id)
        self.last = context.store.last_outcome(job_entry.id)
        self.round: RoundDriver | None = None
        self.halted = ""
        """Why this node has stopped working on the job for good."""
        self.concluded = False
        """Whether the finished job's model is deployed or declined, and its figures are pooled."""
        self._context = context
        self._consent = consent
        self._pooling = SecureSums(context, job_entry, self.fetcher)
        self._retention = Retention(context.store, context.compute.models, context.name, job_entry)
        self._ready = False
        self._unrecorded: dict[int, Update] = {}

    @property
    def rounds_done(self) -> int:
        return self.last.following.round - 1 if self.last else 0

    @property
    def is_over(self) -> bool:
        """Whether the job has ended and this node has all its rounds."""
        ended = self.job_entry.state in ("finished", "cancelled")
        return ended and self.rounds_done >= self.job_entry.committed_rounds

    @property
    def is_orphaned(self) -> bool:
        job_entry = self.job_entry
        unapproved = job_entry.state == "proposed" and self._context.name not in job_entry.approvals
        return unapproved and not self._context.registry.is_member(job_entry.submitter)

    async def open(self) -> Job:
        """Read the job from the ledger. Raises FedjuryError."""
        if self.job is None:
            sealed, submitter = self.job_entry.submit.sealed, self.job_entry.submitter
            self.fetcher.own_key()
            key = await self.fetcher.key(key_needed(sealed), submitter)
            job = open_job(self._context.registry.domain, self.job_entry, key)
            self._context.store.save_job(job)
            self.job = job
            self._context.changed.notify()
        return self.job

    async def approve(self) -> None:
        """Consent to the job, if this site can do its part. Raises FedjuryError."""
        context, job = self._context, await self.open()
        check_job(job)
        if {"trainer", "tester"} & set(self.job_entry.roles[context.name]):
            await context.compute.ask(
                CheckData(self.job_entry.id, job.workload, job.parent), DataChecked
            )
        context.store.consent(self.job_entry.id)
        await context.flush()
        context.changed.notify()
        if context.name not in self.job_entry.approvals:
            await context.ledger.send(Approve(self.job_entry.id))

    async def deliver(self, signed: SignedMessage[Message], caller: str) -> None:
        """Take a peer's message. Raises PeerError to have it sent again, or InvalidError."""
        context, round = self._context, signed.envelope.round
        try:
            async with context.clock.timeout(EARLY_SECONDS):
                await context.changed.until(
                    lambda: self.is_over or self.rounds_done >= round - (self.round is not None)
                )
        except TimeoutError:
            raise PeerError(f"it has not yet reached round {round}") from None
        if self.round and self.rounds_done == round - 1:
            self.round.receive(signed, Sender(caller))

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
            if self.job_entry.state == "finished":
                owner.create_task(self._conclude())

    async def _conclude(self) -> None:
        context = self._context
        await context.changed.until(lambda: self.job)
        assert self.job and self.last
        await context.diagnostics.retry(
            "deploy the final model", partial(deploy, context, self.job, self.last)
        )
        context.changed.notify()
        await self._pooling.pool_figures(self.job, self.last)
        self.concluded = True
        context.changed.notify()

    def _prune(self, leftovers: bool) -> None:
        context = self._context
        if context.compute.shares_models:
            return  # Simulated nodes have one copy of each file between them.
        try:
            self._retention.prune(self.last, context.spare_bytes)
            if leftovers:
                self._retention.drop_leftovers()
        except (FedjuryError, OSError) as error:
            context.diagnostics.log.warning(
                "cannot remove the models that are done with: %s", error
            )

    async def _prepare(self) -> None:
        context, job_entry = self._context, self.job_entry
        retry, short = context.diagnostics.retry, job_entry.id.hex()[:12]
        job = await retry(f"read job {short}", self.open)
        if job_entry.state == "proposed" and context.name not in job_entry.approvals:
            standing = await retry(f"weigh job {short}", partial(self._has_standing_consent, job))
            if standing or context.store.has_consent(job_entry.id):
                await retry(f"approve job {short}", self.approve)
            else:
                context.diagnostics.log.info(
                    "%s proposes job %s (%s); see it with `fedjury approve`",
                    job_entry.submitter,
                    short,
                    job.name,
                )
        await context.changed.until(partial(context.store.has_consent, job_entry.id))
        await retry(f"run job {short}", partial(self._fetch_start, job))
        await context.changed.until(lambda: job_entry.state != "proposed")
        await self._pooling.begin(job)
        self._ready = True
        context.changed.notify()

    async def _has_standing_consent(self, job: Job) -> bool:
        return self._consent.covers(self.job_entry.id, self.job_entry.submitter) or (
            self._consent.retraining and await only_retrains(self._context, self.job_entry, job)
        )

    async def _fetch_start(self, job: Job) -> None:
        check_job(job)
        await self.fetcher.model(job.model, job.model_bytes, "global", 0, self.job_entry.submitter)
        try:
            self._context.compute.models.open(job.model)
        except InvalidError as error:
            raise FedjuryError(f"its starting model is malformed: {error}; cancel it") from None

    async def _play_round(self) -> None:
        context, job = self._context, self.job
        assert job
        opening = self.last.following if self.last else RoundStart.first(job)
        # A ledger mirror that was lost, and is being fetched again, is behind the store.
        await context.changed.until(lambda: self.job_entry.committed_rounds >= opening.round - 1)
        terms = RoundContext(context.registry, self.job_entry, job, opening)

        async def begin() -> RoundDriver:
            verdict = self.last.verdict if self.last else None
            counts = context.store.item(self.job_entry.id, "class counts", tuple[int, ...]) or ()
            driver = context.round_driver or RoundDriver
            return driver(context, self.fetcher, terms, verdict, counts, self._announce)

        self.round = await context.diagnostics.retry(f"begin round {opening.round}", begin)
        context.changed.notify()
        try:
            outcome = await self.round.run()
        finally:
            self.round = None
        if outcome:
            self.last = outcome
            self._log(job, outcome)
        context.changed.notify()

    def _log(self, job: Job, outcome: Outcome) -> None:
        log, verdict, name = self._context.diagnostics.log, outcome.verdict, self._context.name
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
            log.info("job %s is %s", job.name, self.job_entry.state)

    def _announce(self, round: int, update: Update) -> None:
        self._unrecorded[round] = update
        self._context.changed.notify()

    async def _record_updates(self) -> None:
        """Write this site's provenance entries, off the round's path, and those a crash delayed."""
        context, job_entry = self._context, self.job_entry
        for round in range(1, self.rounds_done + 1):
            if (context.name, round) not in job_entry.provenance:
                for envelope in context.store.messages(job_entry.id, round):
                    message = read(context.registry.domain, envelope).message
                    if envelope.author == context.name and isinstance(message, Update):
                        self._unrecorded[round] = message
        while True:
            await context.changed.until(lambda: self._unrecorded)
            for round in list(self._unrecorded):
                doing = f"record the update of round {round} on the ledger"
                await context.diagnostics.retry(doing, partial(self._record, round))
                del self._unrecorded[round]

    async def _record(self, round: int) -> None:
        context, update = self._context, self._unrecorded[round]
        if (context.name, round) in self.job_entry.provenance:
            return
        await context.flush()
        place = partial(
            AssociatedData, context.registry.domain, self.job_entry.id, round, context.name
        )
        key = self.fetcher.own_key()
        data = seal(key, place("data"), update.data)
        epoch_log = seal(key, place("model"), EpochLog(update.model, update.epochs))
        await context.ledger.send(Provenance(self.job_entry.id, round, data, epoch_log))

    async def _collect_keys(self) -> None:
        """A witness holds each trainer's keys, so that its entries open without its help."""
        context, provenance = self._context, self.job_entry.provenance
        if context.name not in self.job_entry.witnesses:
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
                        fetch = partial(self.fetcher.key, wanted, entry.author)
                        search = context.diagnostics.retry(f"fetch {entry.author}'s key", fetch)
                        own[wanted] = owner.create_task(search)
                seen = len(provenance)
                await context.changed.next.wait()
