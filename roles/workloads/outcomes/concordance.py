"""Harrell's concordance from a histogram that can be summed over sites.

So patients of different sites are compared too. Two in one bin of time are not compared, and two in
one bin of risk are a tie.
"""

from collections.abc import Sequence

import numpy as np

from fedjury.protocol.privacy.figures import Figures
from fedjury.protocol.tensors import Array

SHAPE = (2, 32, 64)
"""Censored or not, time, risk."""
LENGTH = int(np.prod(SHAPE))
PRIVATE_SHAPE = (2, 8, 8)
"""Each bin adds noise."""
PRIVATE_LENGTH = int(np.prod(PRIVATE_SHAPE))
LEAST_EVENTS = 80
"""In deviations of a count's noise. With fewer, it moves the figure by more than about 0.05."""
_RISKS = np.sinh(np.linspace(-3, 3, SHAPE[2] - 1)) / 2


def cells(risks: Array, times: Array, events: Array) -> Array:
    """Risks are log hazard ratios, and times are in horizons."""
    when = np.minimum(SHAPE[1] * times / (times + 0.5), SHAPE[1] - 1).astype(np.int64)
    places = events.astype(np.int64), when, np.searchsorted(_RISKS, risks)
    return np.asarray(np.ravel_multi_index(places, SHAPE))


def coarse(places: Array) -> Array:
    """The same places in a private job's histogram."""
    pairs = zip(np.unravel_index(places, SHAPE), SHAPE, PRIVATE_SHAPE, strict=True)
    merged = tuple(own * fewer // bins for own, bins, fewer in pairs)
    return np.asarray(np.ravel_multi_index(merged, PRIVATE_SHAPE))


def figures(pooled: Sequence[int], noise: float = 0.0) -> Figures:
    """Sums cannot be checked, so any integers will do. The arithmetic is exact.

    `noise` is the variance of each count. Negative ones stay, so that it cancels.
    """
    counts = np.array([int(n) for n in pooled], object)
    censored, struck = counts.reshape(PRIVATE_SHAPE if noise else SHAPE)
    every = censored + struck
    later = every.sum(0) - every.cumsum(0)
    pairs = (struck.sum(1) * later.sum(1)).sum()
    halves = (struck * (2 * later.cumsum(1) - later)).sum()
    known = pairs > 0 and max(0, struck.sum()) ** 2 >= LEAST_EVENTS**2 * noise
    found = min(max(0, halves), 2 * pairs) / (2 * pairs) if known else None
    events, others = (min(max(0, own.sum()), 2**62) for own in (struck, censored))
    return Figures((), (), (), None, (), None, found, (events, others))
