"""Statistics that give the same bits on every machine.

IEEE 754 fixes the result of + - * / and sqrt, but not of `log` or `exp`, and numpy does not fix
the order in which `sum` adds. So the rules take these from here.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import count
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from fedjury.protocol.codec import encode

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Indices = NDArray[np.intp]
T = TypeVar("T")

Z_95 = 1.959963984540054


def total(values: Floats, axis: int = 0) -> Floats:
    """Sum strictly from first to last."""
    if values.shape[axis] == 0:
        return np.zeros(np.delete(values.shape, axis))
    return np.asarray(np.take(np.cumsum(values, axis=axis, dtype=np.float64), -1, axis=axis))


def mean(values: Floats, axis: int = 0) -> Floats:
    return total(values, axis) / max(values.shape[axis], 1)


def median(values: Floats) -> Floats:
    """Of each column. There must be at least one row."""
    ordered = np.sort(values, axis=0)
    # Adding zero turns -0.0, which sorts either side of 0.0, into 0.0.
    return np.asarray((ordered[(len(values) - 1) // 2] + ordered[len(values) // 2]) / 2 + 0.0)


def normal_below(z: float) -> float:
    """P(Z < z) for a standard normal Z, to about 1e-15."""
    if abs(z) > 8:
        return float(z > 0)
    # Both series have only positive terms: the integral's, and that of exp(z² / 2).
    term, integral, power, growth = z, 0.0, 1.0, 0.0
    for k in range(1, 200):
        integral += term
        growth += power
        term *= z * z / (2 * k + 1)
        power *= z * z / (2 * k)
    return 0.5 + integral / growth / math.sqrt(2 * math.pi)


@lru_cache
def normal_quantile(chance: float) -> float:
    """The z at which `normal_below` reaches a chance of a half or more."""
    low, high = 0.0, 8.0
    for _ in range(30):
        middle = (low + high) / 2
        low, high = (middle, high) if normal_below(middle) < chance else (low, middle)
    return high


def student_95(freedom: float) -> float:
    """The multiple of a standard error that gives a 95% interval, by Cornish-Fisher expansion."""
    if freedom < 3:
        return 12.706 if freedom < 2 else 4.303
    return Z_95 + (2.37227 + (2.8225 + (2.55585 + 1.58953 / freedom) / freedom) / freedom) / freedom


def uniforms(*key: object) -> Iterator[float]:
    """An endless keyed stream of numbers in [0, 1)."""
    prefix = encode(("fedjury uniforms", *key))
    for block in count():
        bits = hashlib.sha256(prefix + block.to_bytes(8)).digest()
        yield (int.from_bytes(bits[:8]) >> 11) / 2**53


def shuffled(items: Sequence[T], stream: Iterator[float]) -> list[T]:
    keys = [next(stream) for _ in items]
    return [items[place] for place in sorted(range(len(items)), key=keys.__getitem__)]
