"""Drives one job, from its proposal to its last round."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from fedjury.node.config.settings import Consent
from fedjury.node.deployment.deploying import deploy
from fedjury.node.deployment.fruitless import check_learnable, is_fruitless
from fedjury.node.deployment.retraining import data_check, only_retrains
from fedjury.node.driver.fetcher import Fetcher
from fedjury.node.driver.keeper import Keeper
from fedjury.node.driver.provenance import ProvenanceLog
from fedjury.node.driver.round import RoundDriver
from fedjury.node.driver.secure_sums import SecureSums
from fedjury.node.executors.compute import Compute
from fedjury.node.runtime.clock import Clock, Notifier
from fedjury.node.runtime.diagnostics import Diagnostics, PeerError
from fedjury.node.runtime.tasks import task_group
from fedjury.node.store.account import Account, costs_nothing
from fedjury.node.store.database import Outcome, Store
from fedjury.node.store.history import notices
from fedjury.protocol.crypto.sealing import key_needed
from fedjury.protocol.errors import FedjuryError, InvalidError, PermanentError
from fedjury.protocol.evidence import Verdict
from fedjury.protocol.job import Job
from fedjury.protocol.ledger import Approve, Cancel, Ledger, Submit, Vote
from fedjury.protocol.messages import Message, SignedMessage
from fedjury.protocol.registry import JobEntry, Registry
from fedjury.protocol.round.context import RoundContext, RoundStart
from fedjury.protocol.round.state import Sender
from fedjury.protocol.submission import RETIRED, check_job, open_job
from fedjury.protocol.work import DataChecked

EARLY_SECONDS = 5.0
"""How long a message for a later round is held while this node catches up with the ledger."""


@dataclass(eq=False)
class JobDriver:
    name: str
    job_entry: JobEntry
    consent: Consent
    account: Account
    registry: Registry
    ledger: Ledger
    store: Store
    compute: Compute
    clock: Clock
    diagnostics: Diagnostics
    changed: Notifier
    fetcher: Fetcher
    provenance: ProvenanceLog
    secure_sums: SecureSums
    prune: Callable[[Outcome | None, bool], None]
    """As `Retention.prune`."""
    new_round: Callable[[RoundContext, Verdict | None], RoundDriver]
    """Takes the round's context and the last verdict."""

    def __post_init__(self) -> None:
        self.job = self.store.job(self.job_entry.id)
        self.last = self.store.last_outcome(self.job_entry.id)
        self.round: RoundDriver | None = None
        self.keeper = Keeper(self.fetcher)
        self.halted = ""
        """Why this node has stopped working on the job for good."""
        self.concluded = False
        """Whether the finished job's model is deployed or declined, and its figures are pooled."""
        self._ready = False
        self._reached: dict[str, int] = {}
        """As `Recovery` has it."""

    @property
    def rounds_done(self) -> int:
        return self.last.round if self.last else 0

    @property
    def is_over(self) -> bool:
        """Whether the job has ended and this node has all the rounds that it can get."""
        retired = self.job is not None and self.job.is_retired
        has_all = retired or self._has_every_round
        return self.keeper.purged or (self.job_entry.has_ended and has_all)

    @property
    def _has_every_round(self) -> bool:
        return self.rounds_done >= self.job_entry.committed_rounds

    @property
    def is_orphaned(self) -> bool:
        return self._awaits_approval and not self.registry.is_member(self.job_entry.submitter)

    @property
    def _awaits_approval(self) -> bool:
        return self.job_entry.state == "proposed" and self.name not in self.job_entry.approvals

    async def open(self) -> Job:
        """Read the job from the ledger. Raises FedjuryError."""
        if self.job is None:
            job_entry = self.job_entry
            await self.fetcher.own_key()
            if not job_entry.submit.sealed:  # A daemon leaves it on the disk.
                submit = self.ledger.entries(job_entry.submitted_at - 1, 0)[0].event
                assert isinstance(submit, Submit)
                job_entry = replace(job_entry, submit=submit)
            key = await self.fetcher.key(key_needed(job_entry.submit.sealed), job_entry.submitter)
            try:
                job = open_job(self.registry.domain, job_entry, key)
            except InvalidError as error:
                raise PermanentError(f"{error}; cancel the job") from None
            await self.clock.offload(self.store.save_job, job)
            self.job = job
            self.changed.notify()
        return self.job

    async def approve(self, beyond_policy: bool = False) -> None:
        """Consent to the job, if this site can do its part. Raises FedjuryError."""
        job, job_id = await self.open(), self.job_entry.id
        if job.is_retired:
            raise PermanentError(RETIRED)
        check_job(job)
        # A site that has lost its store consents to a job that has ended only to fetch it.
        checked = not (beyond_policy or self.job_entry.has_ended)
        if checked:
            self.account.check(job)  # Before any data is read.
        if {"trainer", "tester"} & set(self.job_entry.roles[self.name]):
            data = await self.compute.ask(data_check(job, self.store), DataChecked)
            if not self.job_entry.has_ended:
                check_learnable(job, self.name, data, self.account.policy.min_patients)
        async with self.account.reserving:
            if checked:
                self.account.check(job)
            await self.clock.offload(self.account.consent, job, beyond_policy)
        self.changed.notify()
        if self.name not in self.job_entry.approvals:
            await self.ledger.send(Approve(job_id))

    async def deliver(self, signed: SignedMessage[Message], caller: str) -> None:
        """Take a peer's message. Raises PeerError to have it sent again, or InvalidError."""
        round = signed.envelope.round
        try:
            async with self.clock.timeout(EARLY_SECONDS):
                await self.changed.until(
                    lambda: self.is_over or self.rounds_done >= round - (self.round is not None)
                )
        except TimeoutError:
            raise PeerError(f"it has not yet reached round {round}") from None
        if (driver := self.round) and self.rounds_done == round - 1:
            driver.receive(signed, Sender(caller))
            await driver.save()

    async def run(self) -> None:
        """Work on the job, then see to its late entries, for ever. Raises FedjuryError."""
        async with asyncio.TaskGroup() as owner:
            owner.create_task(self.provenance.collect_keys())
            owner.create_task(self.provenance.write_entries(self.rounds_done))
            owner.create_task(self.keeper.repair())
            owner.create_task(self._read_when_over())
            owner.create_task(self._pool_statistics())
            preparing = owner.create_task(self._prepare())
            await self.changed.until(lambda: self.is_over or self._ready or self.is_orphaned)
            preparing.cancel()
            if self.is_orphaned:
                raise FedjuryError("its submitter was removed before it started")
            # A download that a crash broke off is still wanted, unless the job is over.
            await self._prune(leftovers=self.is_over)
            while not self.is_over:
                await self._run_round()
            if self.keeper.purged:
                self.concluded = True
            elif self.job_entry.state == "finished" and self._has_every_round:
                owner.create_task(self._conclude())

    async def _conclude(self) -> None:
        await self.changed.until(lambda: self.job)
        job, last, log = self.job, self.last, self.diagnostics.log
        assert job and last

        async def pool() -> None:
            if not job.is_retired and self.account.terms(job).allowed:
                await self.secure_sums.pool_figures(job, last)

        async def attempt() -> None:
            for model in (job.model, last.record.model):
                await self.fetcher.is_sound(model)  # If it is not, the keeper replaces it.
            await deploy(self.name, job, last, self.store, self.compute, pooling, log)

        async with task_group() as owner:
            pooling = owner.create_task(pool())
            if job.rounds:
                await self.diagnostics.retry("deploy the final model", attempt)
            self.changed.notify()
        self.concluded = True
        self.changed.notify()

    async def _prune(self, leftovers: bool, outcome: Outcome | None = None) -> None:
        try:
            await self.clock.offload(self.prune, outcome or self.last, leftovers)
        except (FedjuryError, OSError) as error:
            self.diagnostics.log.warning("cannot remove the models that are done with: %s", error)

    async def _prepare(self) -> None:
        job_entry = self.job_entry
        retry, short = self.diagnostics.retry, job_entry.id.hex()[:12]
        job = await retry(f"read job {short}", self.open)
        if job.is_retired:
            await retry(f"end job {short}", self._vote_to_cancel)
            return
        if self._awaits_approval:
            standing = await retry(f"weigh job {short}", partial(self._has_standing_consent, job))
            if standing or self.store.has_consent(job_entry.id):
                await retry(f"approve job {short}", self.approve)
            else:
                hint = "%s proposes job %s (%s); see it with `fedjury approve`"
                self.diagnostics.log.info(hint, job_entry.submitter, short, job.name)
        if job.workload.statistics:
            return
        await self.changed.until(partial(self.store.has_consent, job_entry.id))
        await retry(f"run job {short}", partial(self._fetch_starting_model, job))
        await self.changed.until(lambda: job_entry.state != "proposed")
        if job_entry.state == "running":
            await retry(f"run job {short}", partial(self._check_policy, job))
            await self.secure_sums.pool_class_counts(job)
        self._ready = True
        self.changed.notify()

    async def _pool_statistics(self) -> None:
        """Such a job has no rounds, so its submitter ends it on the ledger by cancelling it."""
        job_entry, retry = self.job_entry, self.diagnostics.retry
        await self.changed.until(lambda: self.job)
        if (job := self.job) and job.workload.statistics:
            await self.changed.until(
                lambda: job_entry.started_at and self.store.has_consent(job_entry.id)
            )
            await retry(f"run job {job.name}", partial(self._check_policy, job))
            await self.secure_sums.pool_statistics(job)
            if job_entry.submitter == self.name:
                await retry(f"end job {job.name}", self._vote_to_cancel)

    async def _check_policy(self, job: Job) -> None:
        try:
            self.account.check(job)
        except FedjuryError as error:
            raise FedjuryError(
                f"{error}; or else withdraw from the job for good with `fedjury withdraw DIR "
                f"--job {job.id.hex()[:12]}`. Until then the others wait for this site"
            ) from None

    async def _vote_to_cancel(self) -> None:
        motion = Cancel(self.job_entry.id)
        if not (self.job_entry.has_ended or self.name in self.registry.motions.get(motion, ())):
            await self.ledger.send(Vote(motion))

    async def _read_when_over(self) -> None:
        await self.changed.until(lambda: self.is_over)
        await self.read_for_account()

    async def read_for_account(self) -> None:
        """A restored home needs even a job that is over here, to know what it has spent on it."""
        if not costs_nothing(self.job_entry, self.name):
            await self.diagnostics.retry(f"read job {self.job_entry.id.hex()[:12]}", self.open)

    async def _has_standing_consent(self, job: Job) -> bool:
        job_entry = self.job_entry
        return self.consent.covers(job_entry.id, job_entry.submitter) or (
            self.consent.retraining
            and await only_retrains(
                self.name, job_entry, job, self.registry, self.store, self.compute
            )
        )

    async def _fetch_starting_model(self, job: Job) -> None:
        check_job(job)
        await self.fetcher.model(job.model, job.model_bytes, "global", 0, self.job_entry.submitter)
        try:
            self.compute.models.open(job.model)
        except InvalidError as error:
            raise PermanentError(f"its starting model is malformed: {error}; cancel it") from None

    async def _run_round(self) -> None:
        job = self.job
        assert job
        if self.last and is_fruitless(self.store, job, self.last):
            await self.diagnostics.retry(f"give up job {job.name}", self._vote_to_cancel)
        start = self.last.next_start if self.last else RoundStart.first(job)
        # A ledger mirror that was lost, and is being fetched again, is behind the store.
        await self.changed.until(lambda: self.job_entry.committed_rounds >= start.round - 1)
        context = RoundContext(self.registry, self.job_entry, job, start)
        self.round = self.new_round(context, self.last.verdict if self.last else None)
        self.changed.notify()
        try:
            await self.round.recover(self._reached, self.changed)
            outcome = await self.round.run()
            await self._prune(leftovers=True, outcome=outcome)
        finally:
            self.round = None
        if outcome:
            self.last = outcome
            self._log(job, outcome)
        self.changed.notify()

    def _log(self, job: Job, outcome: Outcome) -> None:
        log, model = self.diagnostics.log, outcome.record.model.hex()[:12]
        log.info("job %s: round %d is committed, with model %s", job.name, outcome.round, model)
        for notice in notices(self.name, outcome.verdict):
            log.warning("%s", notice)
        if self.is_over:
            log.info("job %s is %s", job.name, self.job_entry.state)
