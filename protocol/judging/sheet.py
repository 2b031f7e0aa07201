"""A round's reports as arrays: a row for each tester and a column for each task."""

import math
from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from fedjury.protocol.evidence import SCORE_SCALE, Evidence, ReportCosts, Tally, TaskKind
from fedjury.protocol.judging.arithmetic import Flags, Floats
from fedjury.protocol.judging.bound import tolerated

LARGEST_UNDRAWN = 20


@dataclass(frozen=True)
class Sheet:
    evidence: Evidence
    testers: tuple[str, ...]
    """Sorted, so that the order of arrival plays no part."""

    @classmethod
    def of(cls, evidence: Evidence) -> "Sheet":
        """The reports that tested every task on something. The committed model may be left out."""
        needed = [column for column, task in enumerate(evidence.tasks) if task.kind != "base"] or [
            0
        ]
        reports = sorted(evidence.reports.items())
        whole = (name for name, own in reports if own and all(own[c].examples for c in needed))
        return cls(evidence, tuple(whole) if evidence.metrics else ())

    def without(self, names: Container[str]) -> "Sheet":
        testers = tuple(name for name in self.testers if name not in names)
        return self if testers == self.testers else Sheet(self.evidence, testers)

    def held_out(self) -> "Sheet":
        """Without the sites that have too few test examples, and so tested on others."""
        reports = self.evidence.reports
        return self.without({t for t in self.testers if not all(x.examples for x in reports[t])})

    @property
    def dishonest(self) -> int:
        """How many of these testers may be."""
        members = sum("tester" in participant.roles for participant in self.evidence.roster)
        # Honest testers may be absent, so only in a drawn sample is it a share of those present.
        present = max(len(self.testers), min(members, LARGEST_UNDRAWN))
        return tolerated(self.evidence.roster, "tester", present)

    @cached_property
    def panels(self) -> int:
        """Each has an average of its own. Where every tester has every task, that is one."""
        return max(len(self.columns("global")), 1)

    @cached_property
    def panel_size(self) -> int:
        """Of the largest; 0 if there are none."""
        return max((len(task.testers) for task in self.evidence.tasks), default=0)

    @property
    def outvoted(self) -> int:
        """How many of one round's words on an update may be lies: in a panel, up to half.

        Of its members, not of those heard, since a liar always has a say.
        """
        return min(self.dishonest, self.panel_size // 2 or self.dishonest)

    @cached_property
    def tested(self) -> Flags:
        """By tester and task. The other tallies only fill the sheet."""
        rows = [[task.is_for(name) for task in self.evidence.tasks] for name in self.testers]
        return np.array(rows, bool).reshape(self.examples.shape)

    def tallies(self, column: int) -> list[Tally]:
        return [self.evidence.reports[name][column] for name in self.testers]

    @cached_property
    def examples(self) -> Floats:
        rows = [[tally.examples for tally in self.evidence.reports[name]] for name in self.testers]
        return np.array(rows, np.float64).reshape(len(self.testers), len(self.evidence.tasks))

    @cached_property
    def sums(self) -> Floats:
        """By metric, tester and task."""
        rows = [[tally.sums for tally in self.evidence.reports[name]] for name in self.testers]
        shape = (*self.examples.shape, len(self.evidence.metrics))
        return np.array(rows, np.float64).reshape(shape).transpose(2, 0, 1)

    def values(self, metric: int) -> Floats:
        """The reported means, in the metric's own unit."""
        scale = self.evidence.metrics[metric].scale
        return np.asarray(self.sums[metric] / np.maximum(self.examples, 1) / scale)

    def merits(self, metric: int) -> Floats:
        """The same with the sign that makes higher better."""
        values = self.values(metric)
        return values if self.evidence.metrics[metric].higher_is_better else 0.0 - values

    def top(self, metric: int) -> float:
        """The most that one example can add, in the metric's own unit."""
        return self.evidence.metrics[metric].ceiling / self.evidence.metrics[metric].scale

    def noise(self, part: Literal["harm", "lesson", "probe"]) -> float:
        """The deviation of the privacy noise in each of that part's sums."""
        cost: float = getattr(self.evidence.costs, part, 0.0)
        scale = ReportCosts.lesson_scale(len(self.columns("solo"))) if part == "lesson" else 1
        return scale / math.sqrt(cost) if cost else 0.0

    def columns(self, *kinds: TaskKind) -> list[int]:
        return [column for column, task in enumerate(self.evidence.tasks) if task.kind in kinds]

    def subjects(self, kind: TaskKind) -> dict[str, int]:
        return {self.evidence.tasks[column].subject: column for column in self.columns(kind)}

    def first(self, *kinds: TaskKind) -> int | None:
        """The column of the first of these kinds that the round has."""
        return next((column for kind in kinds for column in self.columns(kind)), None)

    def comparisons(self) -> dict[str, tuple[int, int]]:
        """By trainer: the column that adds its update to the average (1) or removes it (-1)."""
        if self.first("global") is None:
            return {}
        without = {name: (column, -1) for name, column in self.subjects("loo").items()}
        return without | {name: (column, 1) for name, column in self.subjects("with").items()}

    def scores(self, column: int) -> tuple[Floats, Floats]:
        """Each tester's `Tally.score`, and the patients that it stands for.

        A report from another system has none. Its loss's relative change then stands in.
        """
        tallies, solo = self.tallies(column), self.evidence.tasks[column].kind == "solo"
        pairs = zip(tallies, self.loss_gains(column) * (not solo), strict=True)
        scores = [
            own if t.details.score is None else t.details.score / SCORE_SCALE for t, own in pairs
        ]
        patients = [t.examples if t.details.score is None else t.details.patients for t in tallies]
        return np.array(scores, np.float64), np.array(patients, np.float64)

    def loss_gains(self, column: int) -> Floats:
        """How much better each tester's loss is than under the average, as a share of their sum."""
        loss = next((n for n, m in enumerate(self.evidence.metrics) if m.name == "loss"), 0)
        before, after = self._merits[loss][:, [self.first("global") or 0, column]].T
        return np.asarray((after - before) / np.maximum(np.abs(after) + np.abs(before), 1e-9))

    @cached_property
    def _merits(self) -> list[Floats]:
        return [self.merits(metric) for metric in range(len(self.evidence.metrics))]
