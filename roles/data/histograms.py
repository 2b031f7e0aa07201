"""Histograms of a table's columns that sites can add up, and what can be read off their sum.

The bins follow from the job alone. A column's are: missing; numbers, evenly around the center if
the dictionary has one and else by their logarithm; and words, by their hash.
"""

import zlib
from typing import NamedTuple

import numpy as np
import polars as pl

from fedjury.protocol.tensors import Array
from fedjury.roles.data.dictionary import Entry
from fedjury.roles.data.features import look_up, places
from fedjury.roles.data.labels import is_unstated, label_key

OCTAVES = -12, 24
BLOCKS = " ▁▂▃▄▅▆▇█"


class Bins:
    def __init__(self, entry: Entry, detail: int) -> None:
        """`detail` is the number of bins to an octave."""
        sizes = 2 ** np.arange(*OCTAVES, 1 / detail)
        self.points = np.concatenate([-sizes[::-1], [0], sizes])
        self.first_word = 1 + len(self.points)
        self.width = self.first_word + 16 * detail
        if entry.scaling:
            center, spread = entry.scaling
            # Half a spread apart near the center, and ever wider beyond.
            self.points = center + spread * 4 * np.sinh(np.arange(-24, 25) / 8)
        self._entry = entry

    def of(self, cells: pl.Series, numbers: Array) -> Array:
        words = self.width - self.first_word
        numbers = np.where(cells.str.contains(r"^0\d").to_numpy(), np.nan, numbers)  # A code.
        found = {
            cell: (self.first_word + zlib.crc32(label_key(cell).encode()) % words)
            * (not is_unstated(cell))
            for cell in cells.filter(np.isnan(numbers)).unique()
        }
        bins = 1 + np.searchsorted((self.points[1:] + self.points[:-1]) / 2, numbers)
        others = cells.replace_strict(found, default=0, return_dtype=pl.Int64).to_numpy()
        bins = np.where(np.isnan(numbers), others, bins)
        listed = look_up(cells, places(self._entry.values[: len(self.points)]))
        return np.where(listed >= 0, 1 + listed, bins) if self._entry.values else bins


def denoised(counts: Array, noise: float) -> Array:
    """Of neighbouring bins: only the runs that noise cannot explain."""
    kept, left = np.zeros(len(counts)), counts - noise
    while noise:
        sums = np.concatenate([[0], np.cumsum(left)])
        end = int((sums - np.minimum.accumulate(sums)).argmax())
        start = int(sums[: end + 1].argmin())
        if sums[end] - sums[start] <= 4.5 * noise:
            return kept
        kept[start:end], left[start:end] = np.maximum(counts[start:end], 0), -1e12
    return np.maximum(counts, 0)


class Shape(NamedTuple):
    mean: float
    deviation: float
    quantiles: tuple[float, ...]
    """At 10%, 50% and 90%."""


def shape(points: Array, counts: Array) -> Shape | None:
    """Without values that lie many times the usual range beyond it, such as codes."""
    if counts.sum() <= 0:
        return None
    low, middle, high = points[np.searchsorted(np.cumsum(counts) / counts.sum(), (0.1, 0.5, 0.9))]
    room = 10 * (high - low) or np.inf
    weights = counts * (points >= low - room) * (points <= high + room)
    mean = float(np.average(points, weights=weights))
    deviation = float(np.average(np.square(points - mean), weights=weights)) ** 0.5
    return Shape(mean, deviation, (float(low), float(middle), float(high)))


def sparks(own: Array, pool: Array, width: int = 12) -> tuple[str, str]:
    """Both as a line of blocks, over the same bins."""
    held = np.flatnonzero((own > own.sum() / 100) | (pool > pool.sum() / 100))
    parts = np.array_split(held, max(1, min(width, len(held))))
    lines = (np.array([counts[part].sum() for part in parts]) for counts in (own, pool))
    first, second = (
        "".join(BLOCKS[level] for level in np.ceil(8 * line / max(1, line.max())).astype(int))
        for line in lines
    )
    return first, second
