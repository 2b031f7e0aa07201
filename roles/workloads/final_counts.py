"""The counts that a job's sites pool about its last model, and the figures that they give."""

from collections.abc import Sequence

from fedjury.protocol.job import Job
from fedjury.protocol.privacy.budget import Budget
from fedjury.protocol.privacy.figures import Figures
from fedjury.roles.workloads.classifier import summary
from fedjury.roles.workloads.outcomes import concordance


def length(job: Job) -> int:
    """0 if there are none."""
    if job.workload.survival:
        return concordance.PRIVATE_LENGTH if job.privacy_cost else concordance.LENGTH
    return summary.length(len(job.workload.classes))


def figures(job: Job, pooled: Sequence[int]) -> Figures:
    """Raises InvalidError."""
    if job.workload.survival:
        cost = Budget.of(job).figures
        return concordance.figures(pooled, len(job.members("tester")) / cost if cost else 0.0)
    return summary.figures(pooled, job.workload.classes)
