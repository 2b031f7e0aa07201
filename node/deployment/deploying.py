"""Putting a finished job's model to use, unless it retrains a better one."""

import logging

from fedjury.node.deployment.deployments import Deployment, Deployments
from fedjury.node.executors.compute import Compute
from fedjury.node.store.database import Outcome, Store
from fedjury.protocol.codec import encode
from fedjury.protocol.job import Job
from fedjury.protocol.privacy.secure_sum import cohort
from fedjury.protocol.work import Assess, Assessed, Measurement
from fedjury.roles.deployment.monitor import MIN_EXAMPLES


async def deploy(
    member: str,
    job: Job,
    last: Outcome,
    store: Store,
    compute: Compute,
    log: logging.LoggerAdapter[logging.Logger],
) -> None:
    """Raises FedjuryError."""
    deployments, model = Deployments(store), last.record.model
    if deployments.of(job.id):
        return
    baseline = _baseline(store, job, deployments.current(job.name))
    own = None
    if member in cohort(job) and job.workload.metrics:
        jobs, models = zip((job.id, model), *filter(None, [baseline]), strict=True)
        own = await compute.ask(Assess(job.id, job.workload, models, jobs=jobs), Assessed)
    reason = _why_declined(store, job, last, own.measurements if own else ()) if baseline else ""
    await compute.clock.offload(
        deployments.save,
        Deployment(
            job.id,
            job.name,
            model,
            "declined" if reason else "deployed",
            reason or "its job finished",
            own.measurements[0] if own else None,
            (own.version,) if own else (),
        ),
    )
    if reason:
        log.warning("the new model of %s is not deployed: %s", job.name, reason)
    else:
        log.info("model %s of %s is deployed", model.hex()[:12], job.name)


def _baseline(store: Store, job: Job, current: Deployment | None) -> tuple[bytes, bytes] | None:
    """The job and model that a retrained one must match: those in use here, if they are alike."""
    if not (job.parent and current):
        return None
    earlier = store.job(current.job)
    if earlier and encode(earlier.workload) == encode(job.workload):
        return current.job, current.model
    return job.id, job.model


def _why_declined(store: Store, job: Job, last: Outcome, own: tuple[Measurement, ...]) -> str:
    """By this site's own examples, or, if it has too few, by the testers' pooled figures."""
    names = [metric.name for metric in job.workload.metrics]
    if not names:
        return ""
    # A model that is fair to rare classes gives up plain accuracy; its loss is weighted by class.
    index = names.index("loss") if job.workload.settings.get("balance") and "loss" in names else 0
    metric, first = job.workload.metrics[index], store.outcome(job.id, 1)
    if own and own[0].examples >= MIN_EXAMPLES:
        new, old = (m.sums[index] / m.examples / metric.scale for m in own)
        where = "on this site's examples"
    elif first and metric.name in first.verdict.quality.keys() & last.verdict.quality.keys():
        new, old = (outcome.verdict.quality[metric.name].value for outcome in (last, first))
        where = "at the job's testers"
    else:
        return "nobody could test it against the deployed model"
    if new < old if metric.higher_is_better else new > old:
        return f"{where} its {metric.name} is {new:.4g}, against the earlier model's {old:.4g}"
    return ""
