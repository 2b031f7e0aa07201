"""What each update adds to the model, and the credit that sites earn."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from fedjury.protocol.evidence import Estimate
from fedjury.protocol.judging.arithmetic import (
    MAD_TO_SD,
    Floats,
    magnitude,
    mean,
    median,
    student_95,
    total,
    typical,
)
from fedjury.protocol.judging.pooling import half_widths
from fedjury.protocol.judging.sheet import Sheet, compare

FENCE = 4.0
"""A tester's word on one trainer counts up to this many usual effects from the median."""
WAGE = 100
"""What a tester, and a trainer on average, earns in a round."""


def _pooled(
    sheet: Sheet, metric: int, trust: Floats, gains: Floats, fenced: bool
) -> tuple[Floats, Floats]:
    """Pool gains, which are by tester and trainer. Returns the values and their 95% errors."""
    weights = sheet.sizes * trust
    shares = (weights / total(weights))[:, None]
    one_example = sheet.top(metric) / sheet.sizes
    if fenced and len(gains) >= 3:
        centre = median(gains)
        usual = np.maximum(MAD_TO_SD * median(np.abs(gains - centre)), typical(magnitude(gains)))
        fence = FENCE * np.maximum(usual, one_example[:, None])
        gains = np.clip(gains, centre - fence, centre + fence)
    values = total(shares * gains) + 0.0
    if len(gains) < 2:
        return values, np.full(len(values), 2 * sheet.top(metric) / math.sqrt(sheet.sizes[0]))
    # Testers that all saw no difference have not shown that there is none.
    least = 1 / sheet.metrics[metric].scale / float(total(sheet.sizes))
    return values, np.maximum(half_widths(gains, shares), least)


def _estimates(trainers: Sequence[str], values: Floats, errors: Floats) -> dict[str, Estimate]:
    return {
        name: Estimate(value, value - error, value + error)
        for name, value, error in zip(trainers, values.tolist(), errors.tolist(), strict=True)
    }


def leave_one_out(
    sheet: Sheet, metric: int, trust: Floats, fenced: bool = True
) -> dict[str, Estimate]:
    """How much better the average is with each update than without."""
    comparison = compare(sheet)
    if not comparison.trainers:
        return {}
    gains = comparison.gains(sheet.merits(metric))
    return _estimates(comparison.trainers, *_pooled(sheet, metric, trust, gains, fenced))


def shapley(sheet: Sheet, metric: int, trust: Floats) -> dict[str, Estimate]:
    """Each trainer's mean gain over all sizes of coalition, from the coalitions that were tested.

    Every pair of tested coalitions that differ in one trainer is used, not only neighbours in one
    sampled order. By symmetry that is unbiased, and it is exact once all have been tested.
    """
    columns = {
        frozenset(sheet.tasks[column].weights): column
        for column in sheet.columns("base", "global", "loo", "solo", "subset")
    }
    average = sheet.first("global")
    trainers = sorted(sheet.tasks[average].weights) if average is not None else []
    merits = sheet.merits(metric)
    weights = sheet.sizes * trust
    consensus = total(merits * (weights / total(weights))[:, None])
    gains, sampling = [], []
    for trainer in trainers:
        strata: list[list[tuple[int, int]]] = [[] for _ in trainers]
        for members, column in columns.items():
            joined = columns.get(members | {trainer})
            if trainer not in members and joined is not None and members <= set(trainers):
                strata[len(members)].append((joined, column))
        if not all(strata):
            return {}
        sides = [np.array(stratum).T for stratum in strata]
        gains.append(mean(np.array([mean(merits[:, a] - merits[:, b], 1) for a, b in sides])))
        sampling.append(_sampling_error([consensus[a] - consensus[b] for a, b in sides]))
    if not trainers:
        return {}
    values, errors = _pooled(sheet, metric, trust, np.array(gains).T, fenced=True)
    return _estimates(trainers, values, np.sqrt(errors * errors + np.square(sampling)))


def _sampling_error(strata: Sequence[Floats]) -> float:
    """The 95% error that comes of testing only some coalitions of each size."""
    every = np.concatenate(strata)
    freedom = len(every) - len(strata)
    error = 0.0
    for size, gains in enumerate(strata):
        # A size that was sampled only once borrows the spread of all sizes together.
        sample = gains if len(gains) > 1 else every
        spread = float(total(np.square(sample - mean(sample)))) / max(len(sample) - 1, 1)
        untested = 1 - len(gains) / math.comb(len(strata) - 1, size)
        # The sizes come from the same orders, so their errors are added as if they never cancel.
        error += math.sqrt(spread / len(gains) * untested)
    return student_95(max(freedom, len(strata) - 1)) * error / len(strata)


def training_credits(weights: Mapping[str, int], gains: Mapping[str, Estimate]) -> dict[str, int]:
    """Half by examples and half by measured gain, which alone is too noisy to be fair."""
    useful = {name: max(gains[name].value, 0.0) if name in gains else 0.0 for name in weights}
    examples, gain = sum(weights.values()), math.fsum(useful.values())
    credits = {}
    for name, weight in weights.items():
        by_gain = useful[name] / gain if gain else weight / examples
        credits[name] = round(WAGE * len(weights) * (weight / examples + by_gain) / 2)
    return credits


def testing_credits(
    reputations: Mapping[str, float], agreement: Mapping[str, float]
) -> dict[str, int]:
    """Half for reporting and half for agreement, which unusual data lowers; times reputation."""
    usual = float(median(np.array([0.0] if not agreement else list(agreement.values()))))
    credits = {}
    for name, reputation in reputations.items():
        agreed = min(max(agreement[name] / usual, 0.0), 1.0) if usual > 0 else 1.0
        credits[name] = round(WAGE * reputation * (1 + agreed) / 2)
    return credits
