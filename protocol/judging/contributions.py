"""What each update adds to the model."""

import math
from collections.abc import Sequence

import numpy as np

from fedjury.protocol.evidence import Estimate
from fedjury.protocol.judging.arithmetic import Z_95, Floats, mean, student_95, total
from fedjury.protocol.judging.sheet import Sheet


def _pooled(sheet: Sheet, metric: int, shares: Floats, gains: Floats) -> tuple[Floats, Floats]:
    """Pool gains by tester and trainer, with 95% errors from how the testers differ."""
    weights = shares[:, None]
    values = total(weights * gains) + 0.0
    if len(gains) < 2:
        return values, np.full(len(values), 2 * sheet.top(metric) / math.sqrt(sheet.examples[0, 0]))
    departures = weights * (gains - values)
    variance = total(departures * departures / np.maximum(1 - weights, 1e-9))
    return values, np.maximum(student_95(len(gains) - 1) * np.sqrt(variance), _least(sheet, metric))


def _least(sheet: Sheet, metric: int) -> float:
    """Patients who all saw no difference have not shown that there is none: the rule of three."""
    return 3 / sheet.evidence.metrics[metric].scale / float(total(sheet.examples[:, 0]))


def _estimates(trainers: Sequence[str], values: Floats, errors: Floats) -> dict[str, Estimate]:
    return {
        name: Estimate(value, value - error, value + error)
        for name, value, error in zip(trainers, values.tolist(), errors.tolist(), strict=True)
    }


def leave_one_out(sheet: Sheet, metric: int, shares: Floats) -> dict[str, Estimate]:
    """How much better the average is with each update than without. `shares` are the testers'."""
    comparisons, merits = sheet.comparisons(), sheet.merits(metric)
    if not comparisons:
        return {}
    columns, signs = (list(side) for side in zip(*comparisons.values(), strict=True))
    gains = (merits[:, columns] - merits[:, [sheet.first("global") or 0]]) * signs
    values, errors = _pooled(sheet, metric, shares, gains)
    tallies = [sheet.tallies(column) for column in columns]
    if all(tally.details.spreads for column in tallies for tally in column):
        spreads = np.array(
            [[t.details.spreads[metric] for t in column] for column in tallies], np.float64
        )
        each = shares[:, None] / sheet.examples[:, columns] / sheet.evidence.metrics[metric].scale
        errors = np.maximum(Z_95 * np.sqrt(total(each * each * spreads.T)), _least(sheet, metric))
    return _estimates(list(comparisons), values, errors)


def shapley(sheet: Sheet, metric: int, shares: Floats) -> dict[str, Estimate]:
    """Each trainer's mean gain over all sizes of coalition, from the coalitions that were tested.

    Every pair of tested coalitions that differ in one trainer is used, not only neighbours in one
    sampled order. By symmetry that is unbiased, and it is exact once all have been tested.
    """
    columns = {
        frozenset(sheet.evidence.tasks[column].weights): column
        for column in sheet.columns("base", "global", "loo", "solo", "subset")
    }
    average = sheet.first("global") if sheet.panels == 1 else None
    trainers = sorted(sheet.evidence.tasks[average].weights) if average is not None else []
    merits = sheet.merits(metric)
    consensus = total(merits * shares[:, None])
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
    values, errors = _pooled(sheet, metric, shares, np.array(gains).T)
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
