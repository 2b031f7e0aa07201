"""Adds up what each site has released in a private job."""

import math
from collections.abc import Iterator

from fedjury.node.audit.rounds import Round
from fedjury.protocol.codec import Value
from fedjury.protocol.job import Job
from fedjury.protocol.messages import Commitment, Message, Report
from fedjury.protocol.privacy.accounting import epsilon_of
from fedjury.protocol.privacy.budget import Budget
from fedjury.protocol.privacy.pooled_counts import CLASS_COUNTS, FIGURES
from fedjury.protocol.registry import JobEntry


class Released(Value, frozen=True):
    """By one site, in the committed rounds."""

    updates: int
    reports: int
    cost: float
    epsilon: float


class Releases:
    """What the cut-off or the close let a site reveal counts, even if it came too late for use.

    The cost is the one that the site signed, or the job's if that is more.
    """

    def __init__(self) -> None:
        self._updates: dict[str, list[float]] = {}
        self._reports: dict[str, list[float]] = {}

    def add(self, round: Round) -> None:
        context = round.context
        if context.job.privacy != "private":
            return
        for trainer in context.cutoff.commitments if context.cutoff else ():
            signed = round.updates[trainer].cost if trainer in round.updates else 0.0
            self._updates.setdefault(trainer, []).append(max(context.update_cost, signed))
        for tester, signed in _reports(round):
            self._reports.setdefault(tester, []).append(max(context.report_cost, signed))

    def by_site(self, job: Job, job_entry: JobEntry) -> dict[str, Released]:
        """With what the job itself and the sums on the ledger have cost."""
        totals, budget, posts = {}, Budget.of(job), job_entry.posts
        for site in job_entry.roles if job.privacy == "private" else ():
            updates, reports = self._updates.get(site, []), self._reports.get(site, [])
            trained_on = math.fsum(updates) + budget.class_counts * (
                (site, CLASS_COUNTS.counts) in posts
            )
            held_out = budget.figures * ((site, FIGURES.counts) in posts)
            settings = job.settings_cost * (site == job_entry.submitter)
            cost = max(trained_on, held_out) + math.fsum(reports) + settings
            totals[site] = Released(len(updates), len(reports), cost, epsilon_of(cost))
        return totals


def _reports(round: Round) -> Iterator[tuple[str, float]]:
    revealed = round.record.reports if round.record else {}
    for tester, name in round.close.commitments.items() if round.close else ():
        commitment, report = round.messages.get(name), round.messages.get(revealed.get(tester, b""))
        if report and isinstance(report.message, Report):
            yield tester, report.message.cost
        elif not (commitment and _abstains(commitment.message)):
            yield tester, 0.0


def _abstains(message: Message) -> bool:
    return isinstance(message, Commitment) and message.report is None
