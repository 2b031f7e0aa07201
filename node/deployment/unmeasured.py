"""What a job will not tell its sites about its model, and why."""

from collections.abc import Iterator

from fedjury.protocol.job import Job
from fedjury.protocol.privacy.secure_sum import MAX_VALUES, SMALLEST_COHORT


def why_not_pooled(job: Job) -> str:
    """Of its figures by class, or its concordance; empty if it sets out to pool them."""
    from fedjury.roles.workloads import final_counts  # It imports numpy, which is slow.

    spec = job.workload
    if not (spec.classes or spec.survival):
        return "its workload has no classes"
    if final_counts.length(job) > MAX_VALUES:
        return "it has too many classes"
    if len(job.members("tester")) < SMALLEST_COHORT or not job.testing:
        return f"that takes {SMALLEST_COHORT} sites that test"
    return "" if job.figures else "it does not set figures = true"


def unmeasured(job: Job) -> Iterator[str]:
    """Each is a clause."""
    spec = job.workload
    if spec.statistics:
        return
    if not (job.testing and job.members("tester")):
        yield "any pooled figure, since no site tests"
        return
    if not (spec.settings.get("test_fraction", 1) or spec.settings.get("test_all")):
        yield "any round's figure, unless sites have their own split, since test_fraction = 0"
    if spec.name == "multilabel":
        yield "each label's pooled sensitivity and specificity, since only one mean is pooled"
    elif (spec.classes or spec.survival) and (why := why_not_pooled(job)):
        what = "concordance" if spec.survival else "sensitivity, specificity and AUC"
        yield f"the pooled {what}, since {why}"
    elif spec.survival and job.privacy == "private":
        yield "the pooled concordance, unless the held-out patients have hundreds of events"
    if job.rounds and job.privacy != "open":
        yield f"each site's contribution, since the job is {job.privacy}"
    if job.privacy != "private":
        least = spec.settings.get("min_test_examples", 1)
        yield f"a site's figure, if it has under {least} test examples or too few for its policy"
