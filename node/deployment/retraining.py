"""A job that carries on from a deployed model."""

import os
from typing import get_args

from msgspec.structs import replace

from fedjury.node.deployment.deployments import Deployments
from fedjury.node.executors.compute import Compute
from fedjury.node.store.database import Store
from fedjury.protocol.codec import encode
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job, Rules
from fedjury.protocol.judging.recruit import allow_for_withholding
from fedjury.protocol.panels import obstacle
from fedjury.protocol.privacy.secure_sum import cohort
from fedjury.protocol.registry import JobEntry, Registry
from fedjury.protocol.rules import Kind, newest
from fedjury.protocol.submission import mode_of
from fedjury.protocol.work import CheckData, Prepare, Prepared


async def retraining(
    parent: bytes, reason: str, registry: Registry, store: Store, compute: Compute
) -> Job:
    """The parent job again, from its model, among those of its sites that remain.

    Raises FedjuryError.
    """
    job, deployment = store.job(parent), Deployments(store).of(parent)
    if job is None or deployment is None:
        raise FedjuryError("that job has not finished at this site, so it has no model to retrain")
    if open_job := under_way(store, registry, job.name):
        raise FedjuryError(
            f"job {open_job.id.hex()[:12]} is already {open_job.state} for {job.name}; "
            "wait for it, or cancel it"
        )
    request = Prepare(job.workload, job.seed, start=deployment.model)
    prepared = await compute.ask(request, Prepared)
    again = replace(
        _renewed(job) if job.is_retired else job,
        nonce=os.urandom(32),
        roster=tuple(site for site in job.roster if registry.is_member(site.member)),
        model=prepared.model,
        model_bytes=prepared.model_bytes,
        parent=parent,
        reason=reason,
        settings_cost=0.0,
    )
    return replace(again, panels=again.panels and not obstacle(again))


def _renewed(job: Job) -> Job:
    """Under today's versions of its rules. Raises FedjuryError."""
    rules = {kind: getattr(job.rules, kind) for kind in get_args(Kind)}
    renewed = {kind: newest(kind, rule.name, rule.params) for kind, rule in rules.items()}
    return replace(job, format=2, rules=allow_for_withholding(Rules(**renewed), job.roster))


def carries_on(job: Job, parent: Job) -> bool:
    """Whether it names that parent and keeps its terms. No other gets the monitored patients."""
    return (job.parent, job.workload, mode_of(job)) == (parent.id, parent.workload, mode_of(parent))


def data_check(job: Job, store: Store, added: tuple[str, ...] = ()) -> CheckData:
    parent = store.job(job.parent) if job.parent else None
    source = job.parent if parent and carries_on(job, parent) else None
    return CheckData(job.id, job.workload, source, job.privacy == "private", added)


def under_way(store: Store, registry: Registry, name: str) -> JobEntry | None:
    """A job of that name that has not ended."""
    for job_entry in registry.jobs.values():
        job = not job_entry.has_ended and store.job(job_entry.id)
        if job and job.name == name:
            return job_entry
    return None


async def only_retrains(
    member: str, job_entry: JobEntry, job: Job, registry: Registry, store: Store, compute: Compute
) -> bool:
    """Whether a job merely carries on one that this site finished, from that job's own model.

    Once a retraining has been cancelled, the next of the same model is for the operator to approve.
    Raises FedjuryError.
    """
    parent = store.job(job.parent) if job.parent else None
    finished = Deployments(store).of(parent.id) if parent else None
    if not (parent and finished and job_entry.submitter in job_entry.roles):
        return False
    fresh = ("nonce", "model", "model_bytes", "parent", "reason", "settings_cost")
    if encode(replace(job, **{name: getattr(parent, name) for name in fresh})) != encode(parent):
        return False
    cancelled = (store.job(x.id) for x in registry.jobs.values() if x.state == "cancelled")
    if any(other and other.parent == job.parent for other in cancelled):
        return False
    if job.model == finished.model or member not in cohort(parent):
        return job.model == finished.model
    # With frozen tensors or an optimiser's state, the same weights make another file.
    request = Prepare(parent.workload, parent.seed, start=finished.model)
    return job.model == (await compute.ask(request, Prepared)).model
