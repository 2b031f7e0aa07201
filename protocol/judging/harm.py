"""Signs that an update is harmful.

Under label skew an honest update makes the average worse for most testers: all those who lack its
classes. So harm alone is no sign. An update must also stand out from the other trainers', and be
worse than no update at all. A strength of 1 is about the most that honest trainers show.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from fedjury.protocol.judging.arithmetic import Floats, centred, log, mean, median, total
from fedjury.protocol.judging.plan import OUTSIZE
from fedjury.protocol.judging.sheet import Comparison, Sheet

# What honest trainers rarely exceed, in each statistic's own unit; measured with the rig.
SHORTFALL = 0.27
SHORTFALL_PER_SKEW = 2.5
BACKWARDS = 0.6


def by_others(sheet: Sheet, trainers: Sequence[str], values: Floats, grain: float = 0.0) -> Floats:
    """For each trainer's column, the mean of the other sites' results.

    A third of them may collude, so the third at either end is pulled in to the rest: to within
    `grain` examples, since small sites' counts would otherwise be pulled in to nothing.
    """
    figures = []
    for column, trainer in enumerate(trainers):
        others = np.array([name != trainer for name in sheet.testers])
        results, slack = values[others, column], grain / sheet.sizes[others]
        ordered, third = np.sort(results), len(results) // 3
        figures.append(mean(np.clip(results, ordered[third] - slack, ordered[-third - 1] + slack)))
    return np.array(figures) + 0.0


def harm_signs(
    sheet: Sheet, comparison: Comparison, strides: Mapping[str, float]
) -> Iterator[tuple[str, Floats]]:
    """Yield each sign's wording and its strength for each of the comparison's trainers.

    Each of them must have been tested by some other site. `strides` are relative step lengths.
    """
    trainers = comparison.trainers
    merits = sheet.merits(sheet.finest)
    gains = comparison.gains(merits) / comparison.shares
    cost = _standing_out(sheet, trainers, gains, gains)
    stride = np.array([max(strides.get(name, 1.0), 1.0) for name in trainers])
    # Labels at odds with everyone else's are never learnt, so their updates stay long.
    strain = log(stride)

    def strained(sign: Floats) -> Floats:
        sign = np.maximum(sign, 0)
        return np.asarray(sign + 2 * np.minimum(sign, strain))

    slopes, worse_alone, skew = gains, np.zeros(len(trainers)), 1.0
    solos = sheet.subjects("solo")
    if all(name in solos for name in trainers):
        alone = [solos[name] for name in trainers]
        shortfall, skew = _shortfall(sheet, trainers, alone, 0)
        # Accuracy is too coarse to show a small cost, so without a loss it must only show no gain.
        costly = np.clip(2 * cost + (1.0 if sheet.counts(sheet.finest) else 0.5), 0, 1)
        yield (
            "alone, its update does far worse at the other sites than the other updates do",
            costly * strained(shortfall) / (SHORTFALL + SHORTFALL_PER_SKEW * skew),
        )
        worse_alone = _shortfall(sheet, trainers, alone, sheet.finest)[0]
        # Going too far is not going the wrong way: fit a parabola through the average without the
        # update, with it, and the update alone, and take its slope at the start.
        shares = np.minimum(comparison.shares, 0.5)
        fall = merits[:, comparison.excluding] - merits[:, alone]
        slopes = (gains + shares * fall) / (1 - shares)

    if not sheet.counts(sheet.finest):
        backwards = _standing_out(sheet, trainers, slopes + _progress(sheet, merits), slopes)
        yield (
            "its update takes the model backwards at most other sites",
            strained(backwards - max(float(median(backwards)), 0)) / (BACKWARDS + skew) / _doubt(sheet),
        )
    yield (
        "its update is many times as long as the others', and does worse",
        stride / OUTSIZE * np.clip(np.maximum(worse_alone / 0.3, cost / 2), 0, 1),
    )


def _standing_out(sheet: Sheet, trainers: Sequence[str], gains: Floats, unit: Floats) -> Floats:
    """What each trainer costs the other sites, in units of a usual effect of one on another."""
    return np.asarray(-by_others(sheet, trainers, gains) / (median(np.abs(unit).ravel()) + 1e-9))


def _progress(sheet: Sheet, merits: Floats) -> Floats:
    """What the round gains. An update that merely learns less dilutes the rest by up to this."""
    average, base = sheet.first("global"), sheet.first("base")
    if average is None or base is None:
        return np.zeros((len(merits), 1))
    return np.maximum(merits[:, [average]] - merits[:, [base]], 0)


def _doubt(sheet: Sheet) -> float:
    """Without the committed model's results, slow learning cannot be told from going backwards."""
    return 1.0 if sheet.columns("base") else 2.0


def _shortfall(
    sheet: Sheet, trainers: Sequence[str], alone: list[int], metric: int
) -> tuple[Floats, float]:
    """How far each update alone falls short, and how far label skew would excuse: as log ratios.

    It must fall short of both the median update and the committed model.
    """
    values = sheet.values(metric)
    better = 1 if sheet.metrics[metric].higher_is_better else -1
    grain = 1 / sheet.metrics[metric].scale
    results = by_others(sheet, trainers, values[:, alone], grain)
    slack = 0.1 * float(median(results)) + 3 * grain / float(total(sheet.sizes))
    levels = better * log(results + slack)
    bar = np.full(len(levels), median(levels))
    if (base := sheet.first("base")) is not None:
        before = by_others(sheet, trainers, values[:, [base] * len(alone)], grain)
        bar = np.minimum(bar, better * log(before + slack))
    # How differently one tester finds the updates. The second term is the error of few testers.
    logs = log(values[:, alone] + slack + grain / sheet.sizes[:, None])
    spread = float(median(np.abs(centred(logs)).ravel()))
    return bar - levels, spread * (spread + 0.5 / math.sqrt(len(sheet.testers)))
