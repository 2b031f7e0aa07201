"""Submitting a job, consenting to one, and choosing one to cancel."""

import os

from msgspec.structs import replace

from fedjury.node.admin.commands import Review
from fedjury.node.admin.draft import Draft
from fedjury.node.admin.job_selection import jobs_of, matching, select_job, short
from fedjury.node.admin.ledger_calls import OUTAGE_SECONDS, LedgerCalls, fail_on_outage
from fedjury.node.admin.status import needs_consent, newcomers, why_stuck
from fedjury.node.deployment.fruitless import check_learnable
from fedjury.node.deployment.retraining import data_check, retraining
from fedjury.node.driver.departure import has_withdrawn
from fedjury.node.driver.job import JobDriver
from fedjury.node.driver.node import Node
from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.runtime.tasks import running
from fedjury.node.runtime.text import listed
from fedjury.protocol.codec import decode, encode
from fedjury.protocol.crypto.sealing import job_key
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job, Participant, WorkloadSpec
from fedjury.protocol.registry import JobEntry
from fedjury.protocol.submission import check_job, submission
from fedjury.protocol.work import DataChecked, Prepare, Prepared

TRAINING = (
    *("epochs", "batch_size", "optimizer", "learning_rate", "momentum", "weight_decay"),
    *("proximal", "frozen", "balance", "class_counts"),
    *("private_rate", "private_steps", "private_clip"),
    *("test_all", "min_test_examples", "max_test_examples"),
)
"""What a job may change of the one it starts from.

Another setting would shift what the model's inputs and outputs mean, or test it on examples that
it has trained on.
"""


class Jobs:
    """Every method raises FedjuryError."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._ledger = LedgerCalls(node)

    async def submit(self, draft: Draft, nonce: bytes, beyond_policy: bool = False) -> Job:
        node = self._node
        await self._ledger.catch_up()
        roster = draft.roster(node.registry.profiles())
        if all(participant.member != node.name for participant in roster):
            raise FedjuryError(f"a job's submitter must take part; add {node.name} to its sites")
        prepared = await node.compute.ask(self._preparation(draft, roster), Prepared)
        return await self._propose(
            draft.job(roster, prepared, nonce or os.urandom(32)), beyond_policy
        )

    async def retrain(self, job: bytes, reason: str, added: tuple[str, ...] = ()) -> Job:
        node = self._node
        await self._ledger.catch_up()
        return await self._propose(
            await retraining(job, reason, node.registry, node.store, node.compute), added=added
        )

    async def _propose(
        self, job: Job, beyond_policy: bool = False, added: tuple[str, ...] = ()
    ) -> Job:
        node, registry = self._node, self._node.registry
        job = decode(Job, encode(job))  # As the other sites will read it.
        check_job(job)
        if node.name in (*job.members("trainer"), *job.members("tester")):
            data = await node.compute.ask(data_check(job, node.store, added), DataChecked)
            check_learnable(job, node.name, data, node.account.policy.min_patients)
        key = job_key(node.keyring.identity.sealing, registry.domain, job.id, registry.removals)

        def save() -> None:
            node.store.save_key(job.id, key)
            if not job.workload.statistics:
                node.store.hold(job.id, job.model, "global", 0)
            node.store.save_job(job)
            node.account.consent(job, beyond_policy)

        async with node.account.reserving:
            if not beyond_policy:
                node.account.check(job)
            await node.clock.offload(save)
            await self._ledger.send(submission(registry.domain, job, node.name, key))
            await self._ledger.until(lambda: job.id in self._node.jobs)
        return job

    def _preparation(self, draft: Draft, roster: tuple[Participant, ...]) -> Prepare:
        if draft.validates and not (draft.weights or draft.start):
            raise FedjuryError("a job with rounds = 0 validates a model; give `weights` or `start`")
        if not draft.start:
            cost = draft.privacy_cost
            return Prepare(draft.spec, draft.seed, draft.weights, None, cost, draft.validates)
        node = self._node
        earlier = select_job(node.registry, node.store, node.name, draft.start)
        job, last = node.store.job(earlier.id), node.store.last_outcome(earlier.id)
        if job is None or last is None:
            raise FedjuryError(f"job {draft.start} has no model here yet; let it finish a round")
        if job.workload.name != draft.workload:
            raise FedjuryError(f"job {draft.start} ran the workload {job.workload.name}; name that")
        for name, value in draft.settings.items():
            if name not in TRAINING and encode(value) != encode(job.workload.settings.get(name)):
                raise FedjuryError(
                    f"`{name}` belongs to the model of job {draft.start}; leave it out"
                )
        settings = {k: v for k, v in job.workload.settings.items() if k != "test_all"}
        if draft.validates:
            if settings.get("local"):
                raise FedjuryError(
                    f"job {draft.start} has `local` tensors, so each site has another model; "
                    "export one, and validate that as `weights`"
                )
            # Patients whom the model was trained on would flatter it.
            testers = {site.member for site in roster if "tester" in site.roles}
            seen = draft.data == job.workload.data and testers & {*job.members("trainer")}
            settings["test_all"] = not seen
        spec = WorkloadSpec(draft.workload, draft.data, settings | draft.settings)
        return Prepare(spec, draft.seed, start=last.record.model, privacy_cost=draft.privacy_cost)

    async def review(self, selector: str, only_show: bool = False) -> Review:
        node = self._node
        try:
            await self._ledger.catch_up()
        except FedjuryError:
            # A job that has ended can be shown while the ledger is out of reach.
            known = matching(self._own_jobs(), node.store.job, selector)[-1:]
            if not (only_show and known and known[0].has_ended):
                raise
            return await self._review(self._driver(known[0].id))
        waiting = [x for x in self._own_jobs() if needs_consent(node.name, node.store, x)]
        if not matching(waiting, node.store.job, selector):
            for job_entry in waiting:  # A job's name is sealed, like the rest of it.
                await self._open(self._driver(job_entry.id))
        chosen = matching(waiting, node.store.job, selector)
        if len(chosen) > 1:
            raise FedjuryError(
                f"{self._named(chosen)} await this site's consent; choose one with --job ID"
            )
        if not chosen:
            chosen = [select_job(node.registry, node.store, node.name, selector)]
        if not only_show:
            self._check_open(chosen[0])
        review = await self._review(self._driver(chosen[0].id))
        job = review.job
        if review.consented or not (job.privacy == "private" and review.terms.uses_data):
            return review
        try:
            request = data_check(job, node.store)
            return replace(review, size=await node.compute.ask(request, DataChecked))
        except FedjuryError as error:
            return replace(review, problem=str(error))

    async def approve(self, job: bytes, beyond_policy: bool = False) -> Review:
        await self._ledger.catch_up()
        driver = self._driver(job)
        self._check_open(driver.job_entry)
        await self._open(driver)
        async with running(self._watch_approval(job)):
            await driver.approve(beyond_policy)
        await self._ledger.until(lambda: self._node.name in driver.job_entry.approvals)
        return await self._review(driver)

    async def _watch_approval(self, job: bytes) -> None:
        """Reading the data, which comes before consent, may take as long as it needs."""
        node = self._node
        await node.changed.until(lambda: node.store.has_consent(job))
        remedy = "this site's consent is saved, and its daemon will send it"
        await fail_on_outage(node.ledger, node.clock, remedy)

    async def unfinished(self, selector: str) -> bytes:
        """The one job that is meant. Cancelling cannot be undone, so the latest is not guessed."""
        node = self._node
        await self._ledger.catch_up()
        latest = select_job(node.registry, node.store, node.name, selector)
        fitting = matching(self._own_jobs(), node.store.job, selector)
        chosen = [x for x in fitting if not x.has_ended]
        if len(chosen) > 1:
            raise FedjuryError(f"{self._named(chosen)} are unfinished; choose one with --job ID")
        if not chosen:
            raise FedjuryError(f"job {short(latest.id)} is {latest.state} already")
        return chosen[0].id

    def _check_open(self, job_entry: JobEntry) -> None:
        node = self._node
        if has_withdrawn(node.name, node.registry, node.store, job_entry):
            raise FedjuryError(f"this site has withdrawn from job {short(job_entry.id)} for good")
        if job_entry.has_ended and not needs_consent(node.name, node.store, job_entry):
            raise FedjuryError(
                f"there is nothing to approve: job {short(job_entry.id)} is {job_entry.state}"
            )
        if job_entry.state == "proposed" and (stuck := why_stuck(node.registry, job_entry)):
            raise FedjuryError(f"job {short(job_entry.id)} is stuck: {stuck}")

    def _own_jobs(self) -> list[JobEntry]:
        return jobs_of(self._node.registry, self._node.name)

    def _named(self, job_entries: list[JobEntry]) -> str:
        return "the jobs " + listed(f"{short(x.id)} (from {x.submitter})" for x in job_entries)

    def _driver(self, job: bytes) -> JobDriver:
        if job not in self._node.jobs:
            raise FedjuryError(f"this site takes no part in job {short(job)}; see `fedjury status`")
        return self._node.jobs[job]

    async def _open(self, driver: JobDriver) -> Job:
        clock = self._node.clock
        deadline = clock.now() + OUTAGE_SECONDS
        while True:
            try:
                return await driver.open()
            except PeerError as error:
                if clock.now() > deadline:
                    raise FedjuryError(
                        f"job {short(driver.job_entry.id)} is sealed and its key cannot be fetched "
                        f"({error}); try again when {driver.job_entry.submitter}'s daemon runs"
                    ) from None
            await clock.wait(self._node.peers.changed.next, 0.5)

    async def _review(self, driver: JobDriver) -> Review:
        node, job_entry = self._node, driver.job_entry
        job = await self._open(driver)
        return Review(
            id=job_entry.id,
            job=job,
            submitter=job_entry.submitter,
            consented=not needs_consent(node.name, node.store, job_entry),
            waiting_for=tuple(site for site in job_entry.roles if site not in job_entry.approvals),
            state=job_entry.state,
            terms=node.account.terms(job),
            newcomers={
                name: fingerprint
                for name, fingerprint in newcomers(node.name, node.registry).items()
                if name in job_entry.roles or name == job_entry.submitter
            },
        )
