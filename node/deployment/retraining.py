"""A job that carries on from a deployed model."""

import os

from msgspec.structs import replace

from fedjury.node.deployment.deployments import Deployments
from fedjury.node.driver.context import Context
from fedjury.node.store import Store
from fedjury.protocol.codec import encode
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.protocol.registry import Listing, Registry
from fedjury.protocol.work import Prepare, Prepared


async def retraining(context: Context, parent: bytes, reason: str) -> Job:
    """The parent job again, from its model, among those of its sites that remain.

    Raises FedjuryError.
    """
    job, deployment = context.store.job(parent), Deployments(context.store).of(parent)
    if job is None or deployment is None:
        raise FedjuryError("that job has not finished at this site, so it has no model to retrain")
    if open_job := under_way(context.store, context.registry, job.name):
        raise FedjuryError(
            f"job {open_job.id.hex()[:12]} is already {open_job.state} for {job.name}; "
            "wait for it, or cancel it"
        )
    request = Prepare(job.workload, job.seed, start=deployment.model)
    prepared = await context.workshop.ask(request, Prepared)
    return replace(
        job,
        nonce=os.urandom(32),
        roster=tuple(seat for seat in job.roster if context.registry.is_member(seat.member)),
        model=prepared.model,
        model_bytes=prepared.model_bytes,
        parent=parent,
        reason=reason,
    )


def under_way(store: Store, registry: Registry, name: str) -> Listing | None:
    """A job of that name that has not ended."""
    for listing in registry.jobs.values():
        job = listing.state in ("proposed", "running") and store.job(listing.id)
        if job and job.name == name:
            return listing
    return None


def only_retrains(store: Store, job: Job) -> bool:
    """Whether the job is one that this site has consented to, but for its starting model."""
    parent = job.parent and store.has_consent(job.parent) and store.job(job.parent)
    if not parent:
        return False
    fresh = ("nonce", "model", "model_bytes", "parent", "reason")
    return encode(replace(job, **{name: getattr(parent, name) for name in fresh})) == encode(parent)
