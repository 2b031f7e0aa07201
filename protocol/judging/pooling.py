"""Pooling the testers' results, so that no report can move a figure far."""

import math
from dataclasses import dataclass

import numpy as np

from fedjury.protocol.evidence import Estimate
from fedjury.protocol.judging.arithmetic import (
    MAD_TO_SD,
    Z_95,
    Floats,
    centred,
    magnitude,
    median,
    student_95,
    total,
    unforged,
)
from fedjury.protocol.judging.sheet import Sheet

FENCE = 3.0
"""In standard deviations of the testers' results."""
LEEWAY = 0.05
"""How far sites that are unusual throughout may, all together, move a figure from beyond it."""


@dataclass(frozen=True)
class Pool:
    """One metric, pooled."""

    values: Floats
    """By task."""
    shares: Floats
    """By tester and task."""
    counted: Floats
    """By tester and task: the result as it went in."""


def plain_pool(sheet: Sheet, metric: int, trust: Floats | None = None) -> Pool:
    """The mean, weighted by size and by each tester's `trust`."""
    weights = sheet.counted if trust is None else sheet.counted * trust[:, None]
    shares = weights / total(weights)
    values = sheet.values(metric)
    return Pool(np.minimum(total(shares * values), sheet.top(metric)), shares, values)


def fenced_pool(sheet: Sheet, metric: int, trust: Floats) -> Pool:
    """The same, but a result far from the median counts less far, and one very far not at all."""
    plain = plain_pool(sheet, metric, trust)
    if len(sheet.testers) < 3:
        return plain
    top, centre = sheet.top(metric), median(plain.counted)
    departures = plain.counted - centre
    sampling = (centre * (top - centre) + top * top / sheet.counted) / sheet.counted
    spread = MAD_TO_SD * median(np.abs(departures))
    # A site with unusual data departs from the others by a different amount on every task.
    # One that shifts its results, or lies about a few, does not.
    unusual = magnitude(centred(departures), 0.1)
    fence = FENCE * np.maximum(np.sqrt(sampling), np.maximum(spread, 0.7 * unforged(unusual)))
    wide_fence = np.maximum(fence, FENCE * unusual[:, None])
    counted = _fenced(departures, fence)
    excused = _fenced(departures, wide_fence) - counted
    leeway = LEEWAY * (1.0 if sheet.counts(metric) else centre)
    counted += excused * np.minimum(1, leeway / (np.abs(total(plain.shares * excused)) + 1e-300))
    values = np.clip(centre + total(plain.shares * counted), 0, top) + 0.0
    return Pool(values, plain.shares, centre + counted)


def _fenced(departures: Floats, fence: Floats) -> Floats:
    """Unchanged up to the fence, then falling to nothing at three times as far."""
    size = np.abs(departures)
    return np.asarray(np.sign(departures) * np.clip((3 * fence - size) / 2, 0, size))


def estimate(sheet: Sheet, metric: int, pool: Pool, column: int) -> Estimate:
    """A task's figure, with a 95% interval for its value on these testers' distribution.

    The interval is that of the mean by size alone, stretched to hold the pooled figure: a suspect,
    or a site beyond the fence, may be telling the truth.
    """
    top, shares = sheet.top(metric), sheet.counted[:, column] / total(sheet.counted[:, column])
    values, examples = sheet.values(metric)[:, column], sheet.claimed[:, column]
    plain = min(float(total(shares * values)), top)
    # Exact for a count; for another metric, the most that its bounds allow.
    within = np.maximum(values * (top - values), 0) / np.maximum(examples - 1, 1)
    variance = float(total(shares * shares * within))
    if sheet.counts(metric):
        # A share near 0 or 1 has a variance near 0, so take Wilson's interval at an equal size.
        equal = 1 / float(total(shares * shares / examples))
        if variance > 0:
            equal = max(plain * (1 - plain) / variance, 1)
        low, high = _wilson(plain, equal)
    else:
        half = Z_95 * math.sqrt(variance)
        if len(values) >= 3:
            half = min(half, float(half_widths(values[:, None], shares[:, None])[0]))
        low, high = plain - half, plain + half
    value = float(pool.values[column])
    return Estimate(value, min(max(0.0, low), value), max(min(top, high), value))


def _wilson(share: float, examples: float) -> tuple[float, float]:
    pull = Z_95 * Z_95 / examples
    half = math.sqrt(pull * (share * (1 - share) + pull / 4))
    return (share + pull / 2 - half) / (1 + pull), (share + pull / 2 + half) / (1 + pull)


def half_widths(values: Floats, shares: Floats) -> Floats:
    """By column: the 95% error of a weighted mean, from how much the testers differ."""
    errors = shares * (values - total(shares * values))
    variance = total(errors * errors / np.maximum(1 - shares, 1e-9))
    return np.asarray(student_95(len(values) - 1) * np.sqrt(variance))


def own_figures(sheet: Sheet, column: int) -> dict[str, dict[str, float]]:
    """What each site reported for one task."""
    values = [sheet.values(number)[:, column].tolist() for number in range(len(sheet.metrics))]
    return {
        tester: {metric.name: own[row] for metric, own in zip(sheet.metrics, values, strict=True)}
        for row, tester in enumerate(sheet.testers)
    }
