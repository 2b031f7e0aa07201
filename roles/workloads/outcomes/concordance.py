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
_RISKS = np.sinh(np.linspace(-3, 3, SHAPE[2] - 1)) / 2


def count(risks: Array, times: Array, events: Array) -> Array:
    """Risks are log hazard ratios, and times are in horizons."""
    when = np.minimum(SHAPE[1] * times / (times + 0.5), SHAPE[1] - 1).astype(np.int64)
    cells = events.astype(np.int64), when, np.searchsorted(_RISKS, risks)
    return np.bincount(np.ravel_multi_index(cells, SHAPE), minlength=LENGTH)


def figures(pooled: Sequence[int]) -> Figures:
    """Sums cannot be checked, so any integers will do. The arithmetic is exact."""
    censored, struck = np.array([max(0, int(n)) for n in pooled], object).reshape(SHAPE)
    every = censored + struck
    later = every.sum(0) - every.cumsum(0)
    pairs = (struck.sum(1) * later.sum(1)).sum()
    halves = (struck * (2 * later.cumsum(1) - later)).sum()
    return Figures((), (), (), None, (), None, halves / (2 * pairs) if pairs else None)
