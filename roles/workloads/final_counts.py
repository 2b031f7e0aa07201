"""The counts that a job's sites pool about its last model, and the figures that they give."""

from collections.abc import Sequence

from fedjury.protocol.job import Job
from fedjury.protocol.privacy.figures import Figures
from fedjury.roles.workloads.classifier import summary
from fedjury.roles.workloads.outcomes import concordance


def length(job: Job) -> int:
    """0 if there are none. Noise would drown the concordance's histogram."""
    if job.workload.survival:
        return concordance.LENGTH * (job.privacy != "private")
    return summary.length(len(job.workload.classes))


def figures(job: Job, pooled: Sequence[int]) -> Figures:
    """Raises InvalidError."""
    if job.workload.survival:
        return concordance.figures(pooled)
    return summary.figures(pooled, job.workload.classes)
