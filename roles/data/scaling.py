"""One scaling for all sites, taken from the submitter's data too coarsely to disclose any."""

import numpy as np

from fedjury.protocol.tensors import Array

LIMIT = 10.0
"""Scaled values are clipped to this many spreads from the center."""


class Moments:
    """Running statistics of each feature, or of all values together if `x` is not a vector."""

    def __init__(self) -> None:
        self._pending: list[Array] = []
        self._totals: Array | None = None

    def add(self, x: Array) -> None:
        self._pending.append(x[None] if x.ndim == 1 else x.reshape(-1, 1))
        if len(self._pending) * x.size > 1 << 18:
            self._fold()

    def _fold(self) -> None:
        values = np.concatenate(self._pending, dtype=np.float64)
        self._pending.clear()
        known = ~np.isnan(values)
        values[~known] = 0
        totals = np.stack([known.sum(0), values.sum(0), np.square(values).sum(0)])
        self._totals = totals if self._totals is None else self._totals + totals

    def scaling(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """Centers and spreads. A spread is a power of two, and a center a multiple of half one."""
        if self._pending:
            self._fold()
        assert self._totals is not None
        mean, square = self._totals[1:] / np.maximum(self._totals[0], 1)
        deviation = np.sqrt(np.maximum(square - mean**2, 0))
        # A feature that hardly varies here may vary elsewhere, and its mean would be a real value.
        constant = deviation <= 1e-6 * np.abs(mean)
        deviation = np.where(constant, np.where(mean == 0, 1, np.abs(mean)), deviation)
        spread = 2.0 ** np.ceil(np.log2(deviation))
        center = np.rint(2 * mean / spread) * spread / 2 + 0.0
        return tuple(center.tolist()), tuple(spread.tolist())
