"""The scores by which the jury judges updates: what each example says of each task's model.

A tester can only say how well a model tells its own classes apart. So classes that it lacks play no
part, and a rare one counts for more. No example's row depends on another example.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax, softmax

from fedjury.protocol.evidence import BASE_WEIGHT, LARGE_GAIN, Task
from fedjury.protocol.job import Metric
from fedjury.protocol.tensors import Array
from fedjury.roles.metrics import Results

LARGE_CHANGE = 0.2
"""`LARGE_GAIN` for a workload without classes, as a share of the two losses' sum."""
RARE_WEIGHT = 3
"""The most that a class counts for, against the commonest. More would favour calling all ill."""
FEW = 5
"""A class of so many patients is half absent."""


def is_scored(task: Task) -> bool:
    return task.kind in ("base", "global", "loo", "with", "solo")


class Scores:
    """Takes each scored task's results, the committed model's first."""

    def __init__(
        self,
        tasks: Sequence[Task],
        metrics: Sequence[Metric],
        labels: Array,
        counts: Array,
        noise: float = 0.0,
    ) -> None:
        """`counts` has the site's patients in each class, or nothing if there are no classes.

        `noise` is the deviation of the privacy noise in each.
        """
        self._tasks, self._metrics, self._labels = tasks, metrics, labels
        self._losses: dict[int, Array] = {}
        self._lessons: dict[int, Array] = {}
        self._base: Array | None = None
        self._relative = False
        self.weights, self.patients = np.ones(len(labels)), float(len(labels))
        """For each example; and the number of patients that they make."""
        self.has_classes = len(counts) > 1
        if self.has_classes:
            counts = np.maximum(counts, 1e-3)
            self._absence = np.log(counts / (counts + FEW))
            self._held = np.minimum(counts / FEW, 1)
            rare = counts.max() / RARE_WEIGHT
            by_class = max(rare, counts.min()) / np.maximum(counts, rare)
            self.weights, self.patients = by_class[labels], float(by_class @ counts)
            self._mix = by_class * counts / self.patients
            self.patients *= np.sort(counts)[-2] >= FEW / 2 + 1.5 * noise

    def add(self, column: int, results: Results) -> None:
        kind, count = self._tasks[column].kind, len(self._labels)
        if results.logits is None or not self.has_classes:
            self._relative = True
            names = [metric.name for metric in self._metrics]
            place = names.index("loss") if "loss" in names else 0
            metric, values = self._metrics[place], results.values[place, :count]
            if kind != "solo":
                self._losses[column] = (
                    metric.ceiling - values if metric.higher_is_better else values
                )
            return
        logits, own = results.logits[:count], (np.arange(count), self._labels)
        sound = np.asarray(np.isfinite(logits).all(axis=1))
        logits = np.where(sound[:, None], logits, 0).astype(np.float64)
        if kind == "base":
            self._base = log_softmax(logits, axis=1)
        if kind == "global" and self._base is not None:
            # Where all training makes the model less sure of itself, that is no site's lesson.
            shrink = logits.std(axis=1) / (self._base.std(axis=1) + 1e-9)
            self._base = log_softmax(self._base * np.minimum(shrink, 1)[:, None], axis=1)
        if kind != "solo":
            errors = softmax(logits + self._absence, axis=1)
            errors[own] -= 1
            self._losses[column] = np.where(sound, np.square(errors).sum(axis=1) / 2, 1)
        elif self._base is not None:
            # Correlated Agreement again: with the example's own class, less with another patient's.
            # So favouring some classes nearly cancels out.
            change = np.tanh(log_softmax(logits, axis=1) - self._base)
            # Where it answers with a class that this site lacks, the site cannot judge.
            known = softmax(logits, axis=1) @ self._held
            self._lessons[column] = (change[own] - change @ self._mix) * known * sound

    def gains(self) -> tuple[list[int], Array]:
        """Some columns, and for each example how much better it does there than under the average.

        A row is no longer than 1. The committed model's column is scaled by `BASE_WEIGHT`.
        """
        average = next(c for c in self._losses if self._tasks[c].kind == "global")
        columns = [column for column in self._losses if column != average]
        before = self._losses[average][:, None]
        after = np.array([self._losses[c] for c in columns]).reshape(len(columns), len(before)).T
        large = LARGE_CHANGE * (before + after + 1) if self._relative else LARGE_GAIN
        gains = (before - after) / large
        is_base = np.array([self._tasks[column].kind == "base" for column in columns], bool)
        lengths = np.linalg.norm(gains[:, ~is_base], axis=1, keepdims=True)
        rest = gains / np.maximum(lengths, 1) * (1 - BASE_WEIGHT**2) ** 0.5
        rows = np.where(is_base, BASE_WEIGHT * gains.clip(-1, 1), rest)
        return columns, rows * self.weights[:, None]

    def lessons(self) -> tuple[list[int], Array]:
        """Likewise: how far each update alone moves it towards its true class."""
        shape = (len(self._lessons), len(self._labels))
        rows = np.array(list(self._lessons.values())).reshape(shape).T
        return list(self._lessons), rows * self.weights[:, None]
