"""A model's results on each example, and the tallies that they add up to."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedjury.protocol.evidence import Tally
from fedjury.protocol.job import Metric
from fedjury.protocol.tensors import Array


@dataclass(frozen=True)
class Results:
    """One model's, on some examples. They must not leave the site."""

    values: Array
    """Integers within the metrics' bounds: a row for each metric, a column for each example."""
    logits: Array | None = None
    """A classifier's, with a row for each of the first examples."""


def bounded(measured: Array, metrics: Sequence[Metric]) -> Array:
    """What a workload has measured, as `Results.values`. What is not finite counts as the worst."""
    values = measured.astype(np.float64)
    for row, metric in zip(values, metrics, strict=True):
        worst = 0 if metric.higher_is_better else metric.ceiling
        fixed = np.clip(np.rint(row * metric.scale), 0, metric.ceiling)
        row[:] = np.where(np.isfinite(row), fixed, worst)
    return values.astype(np.int64)


def tally(values: Array) -> Tally:
    return Tally(values.shape[1], tuple(values.sum(axis=1).tolist()))


def spreads(values: Array, patients: Array) -> tuple[float, ...]:
    """The variance of each row's sum, over draws of patients with all their examples."""
    _, owners, sizes = np.unique(patients, return_inverse=True, return_counts=True)
    squares = (np.square(np.bincount(owners, row) - sizes * row.mean()).sum() for row in values)
    return tuple(float(own) * len(sizes) / max(len(sizes) - 1, 1) for own in squares)
