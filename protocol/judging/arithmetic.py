"""Statistics that give the same bits on every machine.

IEEE 754 fixes the result of + - * / and sqrt, but not of `log` or `exp`, and numpy does not fix
the order in which `sum` adds. So the rules take these from here.
"""

import hashlib
import math
from collections.abc import Iterator, Sequence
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
MAD_TO_SD = 1.4826


def total(values: Floats, axis: int = 0) -> Floats:
    """Sum strictly from first to last."""
    if values.shape[axis] == 0:
        return np.zeros(np.delete(values.shape, axis))
    return np.asarray(np.take(np.cumsum(values, axis=axis, dtype=np.float64), -1, axis=axis))


def mean(values: Floats, axis: int = 0) -> Floats:
    return total(values, axis) / max(values.shape[axis], 1)


def quantile(values: Floats, share: float, axis: int = 0) -> Floats:
    """Interpolate between order statistics. There must be at least one."""
    ordered = np.sort(values, axis=axis)
    place = share * (values.shape[axis] - 1)
    below = np.take(ordered, math.floor(place), axis=axis)
    above = np.take(ordered, math.ceil(place), axis=axis)
    # Adding zero turns -0.0, which sorts either side of 0.0, into 0.0.
    return np.asarray(below + (above - below) * (place - math.floor(place)) + 0.0)


def median(values: Floats, axis: int = 0) -> Floats:
    return quantile(values, 0.5, axis)


def typical(values: Floats) -> Floats:
    """A little above the median: a third who report zeros cannot pull it far below the rest's."""
    place = max(len(values) // 2, 3 * (len(values) - 1) // 5)
    return np.asarray(np.sort(values, axis=0)[place] + 0.0)


def unforged(values: Floats) -> Floats:
    """The largest value that less than a third of the testers cannot have made up."""
    return np.asarray(
        np.sort(values, axis=0)[max(len(values) - 1 - max(len(values) - 1, 3) // 3, 0)] + 0.0
    )


def magnitude(values: Floats, spared: float = 0.0) -> Floats:
    """Each row's root mean square, without the `spared` share of its largest entries."""
    kept = values.shape[1] - int(values.shape[1] * spared)
    return np.sqrt(mean(np.sort(values * values, axis=1)[:, :kept], axis=1))


def centred(values: Floats) -> Floats:
    """Each row less its median."""
    return values - median(values, axis=1)[:, None]


def log(values: Floats) -> Floats:
    """The natural logarithm of positive numbers, to about 1e-12."""
    fraction, exponent = np.frexp(values)
    ratio = (fraction - 1) / (fraction + 1)
    series = np.zeros_like(ratio)
    for odd in range(23, 0, -2):
        series = series * ratio * ratio + 1 / odd
    return np.asarray(2 * ratio * series + exponent * 0.6931471805599453)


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
