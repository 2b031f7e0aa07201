"""Adds up what each site has released in a private job."""

import math
from collections.abc import Iterator

from fedjury.node.audit.rounds import Round
from fedjury.protocol.codec import Value
from fedjury.protocol.messages import Commitment, Message, Report
from fedjury.protocol.privacy.accounting import epsilon_of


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

    def by_site(self) -> dict[str, Released]:
        totals = {}
        for site in sorted({*self._updates, *self._reports}):
            updates, reports = self._updates.get(site, []), self._reports.get(site, [])
            cost = math.fsum(updates + reports)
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
