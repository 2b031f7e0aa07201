"""How a private job divides its cost among a site's releases, and what the ledger shows spent."""

import math
from dataclasses import dataclass

from fedjury.protocol.evidence import ReportCosts
from fedjury.protocol.job import Job
from fedjury.protocol.registry import JobEntry

HARM, LESSON, PROBE, CLASSES = 0.09, 0.09, 0.04, 0.03
"""The shares of the jury's reports, which every patient pays."""
REST = 1 - HARM - LESSON - PROBE - CLASSES
"""Patients who are trained on pay this for updates, and held-out patients for figures."""
COUNTS_SHARE = 0.05
"""Of the updates' share, if training needs class counts."""
PROGRESS_SHARE, BY_CLASS_SHARE = 0.25, 0.3
"""Of the figures' share: for all the rounds that train, and the final figures by class."""
VALIDATION_SHARE = 0.7
"""Of a job that trains nothing, for the figures by class, which are many more numbers."""
NOISE_TO_SIGNAL = 0.25
"""Of a site's summed updates: above this, noise outweighs what most models have left to learn."""


@dataclass(frozen=True)
class Budget:
    """The cost of each release. All are 0 in a job that adds no noise."""

    job: Job
    update: float
    class_counts: float
    figures: float
    """The final ones by class."""

    @classmethod
    def of(cls, job: Job) -> "Budget":
        if job.workload.statistics:
            return cls(job, update=0, class_counts=job.privacy_cost, figures=0)
        if not job.rounds:
            cost = job.privacy_cost - job.settings_cost
            return cls(job, 0, 0, VALIDATION_SHARE * cost * job.figures)
        rest = (job.privacy_cost - job.settings_cost) * (REST if job.testing else 1)
        counts = COUNTS_SHARE * rest * job.workload.wants_class_counts
        return cls(job, (rest - counts) / job.rounds, counts, BY_CLASS_SHARE * rest * job.figures)

    def report(self, round: int, last: bool) -> ReportCosts | None:
        cost, rounds = self.job.privacy_cost - self.job.settings_cost, self.job.rounds
        if not (cost and self.job.testing) or self.job.workload.statistics:
            return None
        if not rounds:
            return ReportCosts(cost - self.figures)
        if last:
            return ReportCosts((1 - PROGRESS_SHARE) * REST * cost - self.figures)
        # The class counts are needed from the start. These shares sum to 1 over the rounds.
        early = (rounds + 1) / (rounds * round * (round + 1))
        each = cost / rounds
        figure = PROGRESS_SHARE * REST * each
        return ReportCosts(figure, HARM * each, LESSON * each, PROBE * each, CLASSES * cost * early)


def site_cost(job: Job, member: str, rounds: int | None = None) -> float:
    """The most that one patient pays in the job's first rounds; by default, in all."""
    budget, rounds = Budget.of(job), job.rounds + 1 if rounds is None else rounds
    trains, tests = (member in job.members(role) for role in ("trainer", "tester"))
    training, ended = min(rounds, job.rounds), rounds > job.rounds
    trained_on = budget.class_counts * (rounds > 0) + training * budget.update * trains
    held_out, everyone = budget.figures * ended, 0.0
    if tests and (first := budget.report(1, False)) and (final := budget.report(rounds, True)):
        # With `patience`, any round may be the last.
        held_out += training * first.figure + final.figure * (
            ended or bool(job.patience and rounds)
        )
        everyone = training * (first.of_all_patients - first.classes)
        everyone += first.classes * 2 * training / (training + 1)
    return (max(trained_on, held_out) + everyone) * (trains or tests)


def charged(job: Job, job_entry: JobEntry, member: str) -> float:
    """A job holds its whole cost. Cancelling it frees the rounds that never opened."""
    if job_entry.state != "cancelled":
        return site_cost(job, member)
    return site_cost(job, member, job_entry.committed_rounds + 1 if job_entry.started_at else 0)


def patients_needed(job_cost: float, parameters: int) -> int:
    """For a site's updates to hold more signal than noise. Smaller sites are just as private."""
    updates_cost = REST * job_cost
    return math.ceil(math.sqrt(parameters / updates_cost) / NOISE_TO_SIGNAL)
