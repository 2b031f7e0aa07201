"""Clinical rates from a confusion matrix, with 95% intervals. It needs no numpy."""

import math
from collections.abc import Sequence

from fedjury.protocol.codec import Value

Z_95 = 1.959963984540054


class Figure(Value, frozen=True):
    value: float
    low: float
    high: float
    examples: int
    """How many it is over."""


class Rates(Value, frozen=True, omit_defaults=False):
    """For one class against the others. A rate is None if it would be over no examples."""

    sensitivity: Figure | None
    specificity: Figure | None
    ppv: Figure | None
    npv: Figure | None


def proportion(
    hits: int, misses: int, worth: float = 1, noise: tuple[float, float] = (0, 0)
) -> Figure | None:
    """Wilson's interval, widened as in Fieller's by the variance of the noise in each count.

    An example is `worth` so many unrelated ones.
    """
    if not hits + misses:
        return None
    z2, size, found = Z_95**2, (hits + misses) * worth, hits * worth
    # The shares p at which (found - size * p)² is within z² times its variance.
    a = size * size + z2 * (size - sum(noise))
    b = found * size + z2 * (size / 2 - noise[0])
    root = math.sqrt(max(0, b * b - a * (found * found - z2 * noise[0])))
    low, high = ((b - root) / a, (b + root) / a) if a > 0 else (0.0, 1.0)
    return Figure(found / size, max(low, 0.0), min(high, 1.0), hits + misses)


def rates(
    confusion: Sequence[Sequence[int]], positive: int, worth: float = 1, noise: float = 0
) -> Rates:
    """The matrix has a row for each true class, and noise of this variance in each cell."""
    found, others = confusion[positive][positive], len(confusion) - 1
    missed = sum(confusion[positive]) - found
    alarms = sum(row[positive] for row in confusion) - found
    cleared = sum(map(sum, confusion)) - found - missed - alarms
    positives, negatives = (noise, noise * others), (noise * others**2, noise * others)
    return Rates(
        proportion(found, missed, worth, positives),
        proportion(cleared, alarms, worth, negatives),
        proportion(found, alarms, worth, positives),
        proportion(cleared, missed, worth, negatives),
    )


def auc_figure(
    auc: float, positives: int, negatives: int, worth: float = 1, noise: float = 0
) -> Figure:
    """Newcombe's score interval (2006, method 5), which stays wide for a perfect few.

    `noise` is the variance that each of the two histograms of scores has in all.
    """
    m, n = max(positives * worth, 1), max(negatives * worth, 1)

    def is_within(t: float) -> bool:
        shared = ((m + n) / 2 - 1) * ((1 - t) / (2 - t) + t / (1 + t))
        # A stray count moves the area by t or by 1 - t, as it lies below the others or above.
        stray = noise * (t * t + (1 - t) ** 2) / 2 * (m**-2 + n**-2)
        return (auc - t) ** 2 <= Z_95**2 * (t * (1 - t) * (1 + shared) / (m * n) + stray)

    within = [auc, *filter(is_within, (step / 1000 for step in range(1001)))]
    return Figure(auc, min(within), max(within), positives + negatives)
