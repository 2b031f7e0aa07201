"""A round's reports as arrays: a row for each tester and a column for each task."""

from collections.abc import Container
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedjury.protocol.evidence import LEVELLED, Evidence, Task, TaskKind
from fedjury.protocol.job import Metric
from fedjury.protocol.judging.arithmetic import Flags, Floats
from fedjury.protocol.judging.caps import tester_sizes


@dataclass(frozen=True)
class Sheet:
    testers: tuple[str, ...]
    """Sorted, so that the order of arrival plays no part."""
    tasks: tuple[Task, ...]
    metrics: tuple[Metric, ...]
    claimed: Floats
    """Examples by tester and task; at least 1."""
    counted: Floats
    """The same after caps."""
    sums: Floats
    """By metric, tester and task."""
    levelled: Floats
    """The levelled loss, by tester and task."""

    def values(self, metric: int) -> Floats:
        """The reported means, in the metric's own unit."""
        return np.asarray(self.sums[metric] / self.claimed / self.metrics[metric].scale)

    def merits(self, metric: int) -> Floats:
        """The same with the sign that makes higher better."""
        values = self.values(metric)
        return values if self.metrics[metric].higher_is_better else 0.0 - values

    def counts(self, metric: int) -> bool:
        """Whether each example adds just 0 or 1, as for accuracy."""
        return self.metrics[metric].ceiling == self.metrics[metric].scale == 1

    def top(self, metric: int) -> float:
        """The most that one example can add, in the metric's own unit."""
        return self.metrics[metric].ceiling / self.metrics[metric].scale

    def named(self, name: str) -> int | None:
        return next((n for n, metric in enumerate(self.metrics) if metric.name == name), None)

    @property
    def finest(self) -> int:
        """The metric that best shows small differences: the loss, if there is one."""
        return self.named("loss") or 0

    @cached_property
    def sizes(self) -> Floats:
        """Each tester's examples, after caps."""
        return np.asarray(self.counted.max(axis=1, initial=0))

    def sizes_by_name(self) -> dict[str, int]:
        return dict(zip(self.testers, map(int, self.sizes), strict=True))

    def columns(self, *kinds: TaskKind) -> list[int]:
        return [column for column, task in enumerate(self.tasks) if task.kind in kinds]

    def subjects(self, kind: TaskKind) -> dict[str, int]:
        return {self.tasks[column].subject: column for column in self.columns(kind)}

    def first(self, *kinds: TaskKind) -> int | None:
        """The column of the first of these kinds that the round has."""
        return next((column for kind in kinds for column in self.columns(kind)), None)

    def only(self, keep: Flags) -> "Sheet":
        return replace(
            self,
            testers=tuple(name for name, kept in zip(self.testers, keep, strict=True) if kept),
            claimed=self.claimed[keep],
            counted=self.counted[keep],
            sums=self.sums[:, keep],
            levelled=self.levelled[keep],
        )

    def without(self, names: Container[str]) -> "Sheet":
        return self.only(np.array([name not in names for name in self.testers], dtype=bool))


def tabulate(evidence: Evidence, cap: int | None) -> Sheet:
    """Lay out the reports, but for those that tested some task on nothing."""
    reports = {
        name: report
        for name, report in sorted(evidence.reports.items())
        if report and all(tally.examples for tally in report)
    }
    shape = (len(reports), len(evidence.tasks))
    tallies = [tally for report in reports.values() for tally in report]
    claimed = np.array([tally.examples for tally in tallies], dtype=np.float64).reshape(shape)
    sums = np.array([tally.sums for tally in tallies], dtype=np.float64)
    sums = sums.reshape((*shape, len(evidence.metrics))).transpose(2, 0, 1)
    levelled = np.array([tally.levelled for tally in tallies]).reshape(shape) / LEVELLED.scale
    counted = claimed
    if cap is not None and reports:
        claims = {name: int(row.max()) for name, row in zip(reports, claimed, strict=True)}
        sizes = tester_sizes(claims, evidence.roster, cap)
        counted = np.minimum(claimed, np.array(list(sizes.values()), dtype=np.float64)[:, None])
    return Sheet(tuple(reports), evidence.tasks, evidence.metrics, claimed, counted, sums, levelled)


@dataclass(frozen=True)
class Comparison:
    """The columns of the average with and without each trainer's update, and its share there."""

    trainers: tuple[str, ...]
    including: list[int]
    excluding: list[int]
    shares: Floats

    def gains(self, merits: Floats) -> Floats:
        """By tester and trainer."""
        return merits[:, self.including] - merits[:, self.excluding]

    def slopes(self, merits: Floats, alone: list[int]) -> Floats:
        """The gain from the first small step towards each update, per unit of its weight.

        Going too far is not going the wrong way. So a parabola is fitted through the average
        without the update, with it, and the update `alone`, where those columns are given.
        """
        slopes = self.gains(merits) / self.shares
        if not alone:
            return slopes
        shares = np.minimum(self.shares, 0.5)
        fall = merits[:, self.excluding] - merits[:, alone]
        return np.asarray((slopes + shares * fall) / (1 - shares))


def compare(sheet: Sheet, but: Container[str] = ()) -> Comparison:
    pairs = {}
    if (average := sheet.first("global")) is not None:
        pairs = {name: (average, column) for name, column in sheet.subjects("loo").items()}
        pairs |= {name: (column, average) for name, column in sheet.subjects("with").items()}
    trainers = tuple(sorted(name for name in pairs if name not in but))
    including, excluding = ([pairs[name][side] for name in trainers] for side in (0, 1))
    shares = []
    for name, column in zip(trainers, including, strict=True):
        weights = sheet.tasks[column].weights
        # Reports from another system come without weights.
        shares.append(weights[name] / sum(weights.values()) if name in weights else 1 / len(pairs))
    return Comparison(trainers, including, excluding, np.array(shares))
