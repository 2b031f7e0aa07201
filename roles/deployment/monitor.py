"""Telling a real drop in a deployed model's quality from noise."""

import math

from fedjury.protocol.codec import Value
from fedjury.protocol.job import Metric
from fedjury.protocol.work import Measurement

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


def compare(
    metrics: tuple[Metric, ...], reference: Measurement, window: Measurement, threshold: float
) -> Comparison | None:
    """Degraded if the first metric's drop passes threshold and noise. None if examples are few."""
    if min(reference.examples, window.examples) < MIN_EXAMPLES:
        return None
    both, scale = (reference, window), metrics[0].scale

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
    noise = STANDARD_ERRORS * math.sqrt(max(separate, pooled))
    before, now = (sample.sums[0] / sample.examples / scale for sample in both)
    drop = before - now if metrics[0].higher_is_better else now - before
    return Comparison(before, now, drop, noise, drop > max(threshold, noise))
