"""How a private job divides its cost among a site's releases, and what the ledger shows spent."""

import math
from dataclasses import dataclass

from fedjury.protocol.job import Job
from fedjury.protocol.registry import JobEntry

REPORTS_SHARE = 0.2
FINAL_SHARE = 0.1
"""The updates get the rest."""
COUNTS_SHARE = 0.05
"""Of the updates' share, if training needs class counts."""
NOISE_TO_SIGNAL = 0.25
"""Of a site's summed updates: above this, noise outweighs what most models have left to learn."""


@dataclass(frozen=True)
class Budget:
    """The cost of each release. All are 0 in an open job, which adds no noise."""

    update: float
    report: float
    final_report: float
    class_counts: float
    figures: float
    """Paid by the held-out patients alone, who pay for neither updates nor class counts."""

    @classmethod
    def of(cls, job: Job) -> "Budget":
        reports, final = (REPORTS_SHARE, FINAL_SHARE) if job.testing else (0, 0)
        cost = job.privacy_cost - job.settings_cost
        each_round = cost / job.rounds
        training = (1 - reports - final) * cost
        counts = COUNTS_SHARE * training * job.workload.wants_class_counts
        update, figures = (training - counts) / job.rounds, training * job.figures
        return cls(update, reports * each_round, final * cost, counts, figures)


def site_cost(job: Job, member: str, rounds: int | None = None) -> float:
    """The most that a site's releases cost in the job's first rounds; by default, in all."""
    budget, rounds = Budget.of(job), job.rounds + 1 if rounds is None else rounds
    training = min(rounds, job.rounds)
    updates = training * budget.update
    reports = training * budget.report + (rounds > job.rounds) * budget.final_report
    trains, tests = (member in job.members(role) for role in ("trainer", "tester"))
    trained_on = budget.class_counts * (rounds > 0) + updates * trains
    held_out = budget.figures * (rounds > job.rounds)
    return max(trained_on, held_out) * (trains or tests) + reports * tests


def charged(job: Job, job_entry: JobEntry, member: str) -> float:
    """A job holds its whole cost. Cancelling it frees the rounds that never opened."""
    if job_entry.state != "cancelled":
        return site_cost(job, member)
    return site_cost(job, member, job_entry.committed_rounds + 1 if job_entry.started_at else 0)


def patients_needed(job_cost: float, parameters: int) -> int:
    """For a site's updates to hold more signal than noise. Smaller sites are just as private."""
    updates_cost = (1 - REPORTS_SHARE - FINAL_SHARE) * job_cost
    return math.ceil(math.sqrt(parameters / updates_cost) / NOISE_TO_SIGNAL)
