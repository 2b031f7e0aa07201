"""Telling a real drop in a deployed model's quality from noise."""

import math

from fedjury.protocol.codec import Value
from fedjury.protocol.job import Metric
from fedjury.protocol.work import Measurement
from fedjury.roles.deployment.headline import balanced_classes

STANDARD_ERRORS = 3.5
"""Chance passes this once in 4,000 windows, so twice in a hundred is rare even when the
reference, which all windows share, happens to be flattering."""
MIN_EXAMPLES = 10


class Comparison(Value, frozen=True):
    before: float
    now: float
    drop: float
    """Positive if `now` is worse."""
    noise: float
    """The largest drop that chance explains."""
    degraded: bool
    is_balanced: bool = False
    """Whether the figure is balanced accuracy, in place of the first metric."""


def compare(
    metrics: tuple[Metric, ...], reference: Measurement, window: Measurement, threshold: float
) -> Comparison | None:
    """Degraded if the headline's drop passes threshold and noise. None if examples are few.

    A model that misses a rare class keeps its accuracy, so there each class's recall counts alike.
    """
    if min(reference.examples, window.examples) < MIN_EXAMPLES:
        return None
    both = reference, window
    counts = [a + b for a, b in zip(reference.classes, window.classes, strict=False)]
    classes = [k for k in balanced_classes(counts) if min(own.classes[k] for own in both) > 1]
    strata = [tuple(_of_class(own, k) for own in both) for k in classes]
    parts = [_change(metrics[0].scale, *pair) for pair in (strata if len(strata) > 1 else [both])]
    before, now, spread = (sum(each) / len(parts) for each in zip(*parts, strict=True))
    noise = STANDARD_ERRORS * math.sqrt(spread / len(parts))
    drop = before - now if metrics[0].higher_is_better else now - before
    return Comparison(before, now, drop, noise, drop > max(threshold, noise), len(parts) > 1)


def _of_class(whole: Measurement, k: int) -> Measurement:
    examples, right = whole.classes[k], (whole.right[k],)
    return Measurement(examples, right, right, whole.independent * examples / whole.examples)


def _change(scale: int, *both: Measurement) -> tuple[float, float, float]:
    """The mean before and now, and the variance of their difference."""

    # A worker sends only sums, whose variance is exact in integers. scipy.stats has nothing for
    # them, and importing it would cost the daemon a second of CPU and 70 MiB.
    def variance(*samples: Measurement) -> float:
        count = sum(sample.examples for sample in samples)
        total = sum(sample.sums[0] for sample in samples)
        squares = sum(sample.squares[0] for sample in samples)
        return (count * squares - total * total) / (count * (count - 1)) / scale**2

    # Each estimate fails somewhere: the separate one when a sample has no errors, the pooled one
    # when a small window holds an outlier.
    separate = sum(variance(sample) / sample.independent for sample in both)
    pooled = sum(variance(*both) / sample.independent for sample in both)
    before, now = (sample.sums[0] / sample.examples / scale for sample in both)
    return before, now, max(separate, pooled)
