"""A job's rounds, summarised as they arrive, so that no page has to read them all again."""

from dataclasses import dataclass, field
from typing import Literal

from fedjury.node.store.database import Outcome, Store
from fedjury.protocol.evidence import Estimate, Standing, Verdict
from fedjury.protocol.job import Job
from fedjury.protocol.judging.memory import recall
from fedjury.protocol.privacy.budget import Budget
from fedjury.protocol.registry import JobEntry, QuorumCertificate
from fedjury.roles.deployment.rates import Figure, proportion

Status = Literal["counted", "out", "unused", "idle"]


@dataclass
class RoundSpan:
    """Rounds in a row in which a site's work had the same status."""

    status: Status
    first: int
    last: int
    reason: str
    """Why the span began."""


@dataclass
class SiteActivity:
    """One site's work in one role."""

    site: str
    spans: list[RoundSpan] = field(default_factory=list)
    reason: str = ""
    """Why it was left out of the latest round, or counted there for less than it claimed."""
    latest: Estimate | None = None
    _scores: int = 0
    _sums: tuple[float, float, float] = (0, 0, 0)

    def note(self, round: int, status: Status, reason: str, score: Estimate | None) -> None:
        self.reason, self.latest = reason, score
        if self.spans and self.spans[-1].status == status:
            self.spans[-1].last = round
        else:
            self.spans.append(RoundSpan(status, round, round, reason))
        if score:
            value, low, high = self._sums
            self._sums = (value + score.value, low + score.low, high + score.high)
            self._scores += 1

    @property
    def mean(self) -> Estimate | None:
        """Every round tests on the same examples, so more rounds do not narrow the interval."""
        return Estimate(*(total / self._scores for total in self._sums)) if self._scores else None

    @property
    def status(self) -> Status | None:
        return self.spans[-1].status if self.spans else None

    @property
    def is_out(self) -> bool:
        return self.status == "out"

    @property
    def unused(self) -> int:
        return self.rounds("unused")

    def rounds(self, status: Status) -> int:
        return sum(s.last - s.first + 1 for s in self.spans if s.status == status)


@dataclass(frozen=True)
class Round:
    number: int
    model: bytes
    commit: QuorumCertificate
    updates_used: int
    updates: int
    reports_used: int
    reports: int
    base_quality: dict[str, Estimate]
    """Of the model that the round started from."""
    base_range: dict[str, tuple[float, float]]
    measured_by: tuple[str, ...]
    """The testers behind those figures."""

    @property
    def only_tests(self) -> bool:
        return self.commit.settle.last


class Timeline:
    def __init__(self, job: Job, job_entry: JobEntry) -> None:
        self.job = job
        self.job_entry = job_entry
        self.rounds: list[Round] = []
        self.trainers = {name: SiteActivity(name) for name in job.members("trainer")}
        self.testers = {name: SiteActivity(name) for name in job.members("tester") if job.testing}
        self.credits = dict.fromkeys(job_entry.roles, 0)
        self.own_figures: dict[str, dict[str, float]] = {}
        """By tester and metric: what each last reported of the shared model."""
        self._standing = Standing()
        """After the latest round that measured a model."""
        self.reputation: dict[str, float] = {}
        self.examples = 0
        """Behind the updates of the latest round that used any."""
        self.verdict = Verdict(round=0, weights={})
        """The latest."""

    def catch_up(self, store: Store, rounds: int) -> None:
        for number in range(len(self.rounds) + 1, rounds + 1):
            outcome = store.outcome(self.job_entry.id, number)
            if outcome is None:
                return
            self._add(number, outcome)

    @property
    def trained(self) -> list[Round]:
        return [round for round in self.rounds if not round.only_tests]

    @property
    def contributors(self) -> list[str]:
        return [name for name, activity in self.trainers.items() if activity.rounds("counted")]

    @property
    def measured(self) -> Round | None:
        """The latest round that put a figure on a model."""
        return next((round for round in reversed(self.rounds) if round.base_quality), None)

    def own_shares(self) -> dict[str, Figure | None]:
        """Each measuring site's first metric with its size and interval, if that counts answers."""
        metrics, measured = self.job.workload.metrics, self.measured
        if not measured or metrics[0].ceiling > 1:
            return {}
        # A private report's count and sums are one release, on a scale of -1 to 1.
        costs = Budget.of(self.job).report(measured.number, measured.only_tests)
        noise = (1 + len(metrics)) / costs.figure / 2 if costs else 0
        sizes, shares = self.own_sizes(), {}
        for name in sizes.keys() & self.own_figures.keys():
            hits = round(self.own_figures[name][metrics[0].name] * sizes[name])
            shares[name] = proportion(hits, sizes[name] - hits, noise=(noise, noise))
        return shares

    def own_sizes(self) -> dict[str, int]:
        """The examples behind each tester's figures, if the judge keeps them."""
        return recall(self._standing).sizes

    def quality(self, round: int) -> dict[str, Estimate]:
        """Of the model that a round made, once the next has tested it. Round 0 is the start."""
        return self.rounds[round].base_quality if round < len(self.rounds) else {}

    def series(self, metric: str) -> dict[int, Estimate]:
        """By the round that made the model."""
        measured = (round for round in self.rounds if metric in round.base_quality)
        return {round.number - 1: round.base_quality[metric] for round in measured}

    def _add(self, number: int, outcome: Outcome) -> None:
        record, verdict = outcome.record, outcome.verdict
        round = Round(
            number,
            record.model,
            self.job_entry.quorum_certificates[number, "record"],
            updates_used=sum(map(bool, verdict.weights.values())),
            updates=len(record.candidates),
            reports_used=len(record.reports.keys() - verdict.excluded_testers.keys()),
            reports=len(record.reports),
            base_quality=verdict.quality,
            base_range=verdict.quality_range,
            measured_by=tuple(
                name
                for name in verdict.site_quality or record.reports
                if verdict.quality and name not in verdict.excluded_testers
            ),
        )
        self.rounds.append(round)
        if not round.only_tests:
            self._note_trainers(number, outcome)
        self._note_testers(number, outcome)
        for name, credit in verdict.credits.items():
            self.credits[name] = self.credits.get(name, 0) + credit
        self.own_figures |= verdict.site_quality
        self.reputation |= verdict.reputation
        self.verdict = verdict
        if verdict.quality:
            self._standing = outcome.next_start.standing

    def _note_trainers(self, number: int, outcome: Outcome) -> None:
        verdict, sources = outcome.verdict, outcome.record.sources
        self.examples = sum(s.data.examples for s in sources.values() if s.weight) or self.examples
        for name, activity in self.trainers.items():
            score = verdict.contributions.get(name)
            if name in verdict.held_out_trainers:
                activity.note(number, "out", verdict.held_out_trainers[name], score)
            elif name in sources and sources[name].weight:
                activity.note(number, "counted", verdict.capped_trainers.get(name, ""), score)
            elif unused := name in sources and verdict.unused_updates.get(
                sources[name].group or name
            ):
                activity.note(number, "unused", unused, score)
            else:
                activity.note(number, "idle", "", score)

    def _note_testers(self, number: int, outcome: Outcome) -> None:
        verdict, reports = outcome.verdict, outcome.record.reports
        # An excluded tester stays so through the rounds in which it does not report.
        carried = outcome.next_start.standing.excluded_testers
        excluded = {n: why for n, why in carried.items() if n not in reports}
        excluded |= verdict.excluded_testers
        for name, activity in self.testers.items():
            agreement = verdict.agreement.get(name)
            score = None if agreement is None else Estimate(agreement, agreement, agreement)
            if name in excluded:
                activity.note(number, "out", excluded[name], score)
            elif name in reports:
                activity.note(number, "counted", verdict.capped_testers.get(name, ""), score)
            else:
                activity.note(number, "idle", "", score)
