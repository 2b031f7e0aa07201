"""One scaling for all sites, taken from the submitter's data too coarsely to disclose any."""

import numpy as np

from fedjury.protocol.tensors import Array

LIMIT = 10.0
"""Scaled values are clipped to this many spreads from the center."""
GROSS = 20
"""An outlier lies this many times the usual range beyond it."""


def _without_outliers(values: Array) -> Array:
    """One 99999 that stands for "unknown" must not flatten its column at every site."""
    ranked, known = np.sort(values, axis=0), (~np.isnan(values)).sum(axis=0)
    tail, columns = np.where(known >= 10, 1 + known // 50, 0), np.arange(values.shape[1])
    low, high = ranked[tail, columns], ranked[known - 1 - tail, columns]
    # A sparse feature has nothing but its rare values.
    room = np.where(high > low, GROSS * (high - low), np.inf)
    gross = (values < low - room) | (values > high + room)
    return np.where(gross, np.clip(values, low, high), values)


class Moments:
    """Running statistics of each feature, or of all values together if `x` is not a vector."""

    def __init__(self) -> None:
        self._pending: list[Array] = []
        self._totals: Array | float = 0.0
        self._low: Array | float = np.inf
        self._high: Array | float = -np.inf

    def add(self, x: Array) -> None:
        self._pending.append(x[None] if x.ndim == 1 else x.reshape(-1, 1))
        if len(self._pending) * x.size > 1 << 18:
            self._fold()

    def _fold(self) -> None:
        values = np.concatenate(self._pending, dtype=np.float64)
        if len(self._pending[0]) == 1:
            values = _without_outliers(values)
        self._pending.clear()
        self._low = np.fmin(self._low, np.fmin.reduce(values))
        self._high = np.fmax(self._high, np.fmax.reduce(values))
        known = ~np.isnan(values)
        values[~known] = 0
        self._totals += np.stack([known.sum(0), values.sum(0), np.square(values).sum(0)])

    def scaling(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Centers and spreads. A spread is a power of two, and a center a multiple of half one."""
        if self._pending:
            self._fold()
        totals = np.asarray(self._totals)
        mean, square = totals[1:] / np.maximum(totals[0], 1)
        deviation = np.sqrt(np.maximum(square - mean**2, 0))
        # The rare values of a sparse feature should not be clipped.
        deviation = np.maximum(deviation, (self._high - self._low) / LIMIT)
        # A feature that is constant here may vary elsewhere, and its mean is an example's value.
        deviation = np.where(self._high > self._low, deviation, np.maximum(np.abs(mean), 1))
        spread = 2.0 ** np.ceil(np.log2(deviation))
        center = np.rint(2 * mean / spread) * spread / 2 + 0.0
        return tuple(center.tolist()), tuple(spread.tolist())
