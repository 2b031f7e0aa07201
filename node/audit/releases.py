"""Adds up what each site has released in a private job."""

import math

from fedjury.node.audit.rounds import Round
from fedjury.protocol.codec import Value
from fedjury.protocol.evidence import ReportCosts
from fedjury.protocol.job import Job
from fedjury.protocol.messages import Commitment, Message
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

    Witnesses take no message that misstates its cost, so that is the round's.
    """

    def __init__(self) -> None:
        self._updates: dict[str, list[float]] = {}
        self._reports: dict[str, list[ReportCosts]] = {}

    def add(self, round: Round) -> None:
        context = round.context
        if context.job.privacy != "private":
            return
        for trainer in context.cutoff.commitments if context.cutoff else ():
            self._updates.setdefault(trainer, []).append(context.update_cost)
        for tester, name in round.close.commitments.items() if round.close else ():
            commitment = round.messages.get(name)
            if context.report_costs and not (commitment and _abstains(commitment.message)):
                self._reports.setdefault(tester, []).append(context.report_costs)

    def by_site(self, job: Job, job_entry: JobEntry) -> dict[str, Released]:
        """With what the job itself and the sums on the ledger have cost."""
        totals, budget, posts = {}, Budget.of(job), job_entry.posts
        for site in job_entry.roles if job.privacy == "private" else ():
            updates, reports = self._updates.get(site, []), self._reports.get(site, [])
            trained_on = math.fsum(updates) + budget.class_counts * (
                (site, CLASS_COUNTS.counts) in posts
            )
            held_out = budget.figures * ((site, FIGURES.counts) in posts)
            held_out += math.fsum(report.figure for report in reports)
            everyone = math.fsum(report.of_all_patients for report in reports)
            settings = job.settings_cost * (site == job_entry.submitter)
            cost = max(trained_on, held_out) + everyone + settings
            totals[site] = Released(len(updates), len(reports), cost, epsilon_of(cost))
        return totals


def _abstains(message: Message) -> bool:
    return isinstance(message, Commitment) and message.report is None
