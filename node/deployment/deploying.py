"""Putting a finished job's model to use, unless it retrains a better one."""

from fedjury.node.deployment.deployments import Deployment, Deployments
from fedjury.node.driver.context import Context
from fedjury.node.store import Outcome
from fedjury.protocol.codec import encode
from fedjury.protocol.job import Job
from fedjury.protocol.masking import cohort
from fedjury.protocol.work import Assess, Assessed
from fedjury.roles.monitor import MIN_EXAMPLES


async def deploy(context: Context, job: Job, last: Outcome) -> None:
    """Raises FedjuryError."""
    deployments, model = Deployments(context.store), last.record.model
    if deployments.of(job.id):
        return
    rival = _rival(context, job, deployments.current(job.name))
    assessed = None
    if context.name in cohort(job) and job.workload.metrics:
        request = Assess(job.id, job.workload, (model, rival) if rival else (model,))
        assessed = await context.workshop.ask(request, Assessed)
    reason = _shortfall(context, job, last, assessed) if rival else ""
    deployments.save(
        Deployment(
            job.id,
            job.name,
            model,
            "declined" if reason else "deployed",
            reason or "its job finished",
            assessed.measurements[0] if assessed else None,
            (assessed.version,) if assessed else (),
        )
    )
    if reason:
        context.journal.log.warning("the new model of %s is not deployed: %s", job.name, reason)
    else:
        context.journal.log.info("model %s of %s is deployed", model.hex()[:12], job.name)


def _rival(context: Context, job: Job, current: Deployment | None) -> bytes | None:
    """The model that a retrained one must match: the one in use here, whatever it started from."""
    earlier = current and context.store.job(current.job)
    if job.parent and current and earlier and encode(earlier.workload) == encode(job.workload):
        return current.model
    return job.model if job.parent and current else None


def _shortfall(context: Context, job: Job, last: Outcome, assessed: Assessed | None) -> str:
    """By this site's own examples, or, if it has too few, by the testers' pooled figures."""
    if not job.workload.metrics:
        return ""
    metric, first = job.workload.metrics[0], context.store.outcome(job.id, 1)
    if assessed and assessed.measurements[0].examples >= MIN_EXAMPLES:
        new, old = (m.sums[0] / m.examples / metric.scale for m in assessed.measurements)
        where = "on this site's examples"
    elif first and metric.name in first.verdict.quality.keys() & last.verdict.quality.keys():
        new, old = (outcome.verdict.quality[metric.name].value for outcome in (last, first))
        where = "at the job's testers"
    else:
        return "nobody could test it against the deployed model"
    if new < old if metric.higher_is_better else new > old:
        return f"{where} its {metric.name} is {new:.4g}, against the deployed model's {old:.4g}"
    return ""
