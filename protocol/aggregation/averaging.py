"""Checking updates and combining them, with the same bits on every machine.

Only elementwise IEEE operations are used (add, multiply, divide, square root), each in a call of
its own so that none is fused, and in an order that this file fixes. Results are models that are
computed as they are read, so memory depends neither on a model's size nor on how many there are.
"""

import itertools
import json
import math
from collections.abc import Sequence
from typing import Annotated, Protocol

import numpy as np
from msgspec import Meta

from fedjury.protocol import tensors
from fedjury.protocol.codec import Value
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.rules import register
from fedjury.protocol.tensors import Array, Computed, Layout, Model, Tensor

# Limits on how far a value moves, not on its size: were the size limited, one trainer could push
# a counter up to the limit and have every honest successor refused.
MAX_MOVE = {"parameter": 1e6, "buffer": 1e12}

Parts = Sequence[tuple[Model, int]]
"""Updates in member order, each with a positive weight. All have the same layout."""


class Averager(Protocol):
    def average(self, base: Model, parts: Parts) -> Model:
        """The next global model: the updates' layout, plus any tensors of the kind "state"."""


def _quoted(name: str) -> str:
    return json.dumps(name[:200])


def check_layout(expected: Layout, found: Layout) -> None:
    """Raises InvalidError, naming the first tensor that differs."""
    for tensor in expected:
        other = found.tensors.get(tensor.name)
        if other is None:
            raise InvalidError(f"tensor {_quoted(tensor.name)} is missing")
        for quality, due, given in (
            ("dtype", tensor.dtype, other.dtype),
            ("shape", list(tensor.shape), list(other.shape)),
            ("kind", tensor.kind, other.kind),
        ):
            if given != due:
                raise InvalidError(
                    f"tensor {_quoted(tensor.name)} has the {quality} {given} instead of {due}"
                )
    for tensor in found:
        if tensor.name not in expected.tensors:
            raise InvalidError(f"tensor {_quoted(tensor.name)} is not one of the shared tensors")
    if found.rest != expected.rest:
        raise InvalidError("it builds on another starting model")


def _values(model: Model, tensor: Tensor, start: int, stop: int) -> Array:
    return tensors.numbers(model.read(tensor, start, stop), tensor.dtype)


def _check_values(tensor: Tensor, old: Array, new: Array, squares: Array) -> None:
    limit = MAX_MOVE[tensor.kind]
    if tensor.dtype == "BOOL" and new.max() > 1:
        raise InvalidError(f"tensor {_quoted(tensor.name)} holds a value that is not 0 or 1")
    if squares.max() <= limit * limit:
        return
    # A buffer such as an attention mask may hold infinities, as long as they stay.
    moved = new != old
    if not np.isfinite(new[moved]).all():
        raise InvalidError(f"tensor {_quoted(tensor.name)} holds NaN or infinity")
    if (squares[moved] > limit * limit).any():
        raise InvalidError(f"tensor {_quoted(tensor.name)} moves by more than {limit:.0e}")


def distance(base: Model, update: Model, check: bool = False) -> float:
    """Euclidean, over parameters. With `check`, raises InvalidError for unacceptable values."""
    lanes, scratch = np.zeros(tensors.CHUNK), np.empty(tensors.CHUNK)
    with np.errstate(all="ignore"):
        for tensor in update.layout:
            for start, stop in tensor.chunks():
                old, new = (_values(model, tensor, start, stop) for model in (base, update))
                squares = scratch[: stop - start]
                np.subtract(new, old, out=squares, dtype=np.float64)
                np.multiply(squares, squares, out=squares)
                if check:
                    _check_values(tensor, old, new, squares)
                if tensor.kind == "parameter":
                    lanes[: stop - start] += squares
    # numpy does not promise the order in which its own sum adds.
    while len(lanes) > 1:
        lanes = lanes[: len(lanes) // 2] + lanes[len(lanes) // 2 :]
    return math.sqrt(lanes[0])


def _float_mean(parts: Parts, tensor: Tensor, start: int, stop: int) -> Array:
    # One block for both: two would be handed back to the system, and faulted in, for each chunk.
    total, later = np.empty((2, stop - start))
    with np.errstate(over="ignore"):
        for index, (model, weight) in enumerate(parts):
            term = later if index else total
            term[:] = values = _values(model, tensor, start, stop)
            term *= float(weight)
            if index:
                total += term
    total /= float(sum(weight for _, weight in parts))
    # Only a constant can be so large that the sum overflows, since moves are limited.
    return np.where(np.isfinite(total), total, values) if tensor.kind == "buffer" else total


def _integer_mean(parts: Parts, tensor: Tensor, start: int, stop: int) -> Array:
    first = parts[0][0].read(tensor, start, stop)
    if all(np.array_equal(first, model.read(tensor, start, stop)) for model, _ in parts[1:]):
        return first
    # Python's integers, because float64 cannot hold every int64.
    total = np.zeros(stop - start, object)
    for model, weight in parts:
        total += model.read(tensor, start, stop).astype(object) * weight
    weights = sum(weight for _, weight in parts)
    floor, twice_rest = total // weights, total % weights * 2
    up = (twice_rest > weights) | ((twice_rest == weights) & (floor % 2 == 1))
    mean: Array = (floor + up).astype(tensors.STORAGE[tensor.dtype])
    return mean


def weighted_mean(parts: Parts, tensor: Tensor, start: int, stop: int) -> Array:
    """One chunk, rounded once to the nearest value of its dtype, ties to even."""
    if tensor.floating:
        return tensors.rounded(_float_mean(parts, tensor, start, stop), tensor.dtype)
    return _integer_mean(parts, tensor, start, stop)


def _median(parts: Parts, tensor: Tensor, start: int, stop: int) -> Array:
    ranked = np.stack([_values(model, tensor, start, stop) for model, _ in parts])
    ranked.sort(axis=0)
    low, high = ranked[(len(parts) - 1) // 2], ranked[len(parts) // 2]
    if not tensor.floating:
        return np.asarray(low)
    # Adding zero turns -0.0, which sorts anywhere among the zeros, into 0.0.
    middle = low.astype(np.float64) / 2 + high.astype(np.float64) / 2 + 0.0
    return tensors.rounded(middle, tensor.dtype)


def combined(parts: Parts, tensor: Tensor, start: int, stop: int) -> Array:
    """The weighted mean; but of three or more buffers the median, since no bound covers those."""
    robust = tensor.kind == "buffer" and len(parts) >= 3
    return (_median if robust else weighted_mean)(parts, tensor, start, stop)


@register("average", "mean", 2)
class Mean(Value, frozen=True):
    """Federated averaging (McMahan et al., 2017)."""

    combine = staticmethod(combined)

    def average(self, base: Model, parts: Parts) -> Model:
        return Computed(parts[0][0].layout, lambda *chunk: self.combine(parts, *chunk))


@register("average", "adam", 2)
class Adam(Value, frozen=True):
    """FedAdam (Reddi et al., 2021) with bias correction. Buffers are as in the mean.

    Testers judge plain means, so the defaults keep the committed model near one: a parameter
    moves at most learning_rate / epsilon times as far as its recent mean moves.
    """

    learning_rate: Annotated[float, Meta(gt=0, le=100)] = 0.2
    beta1: Annotated[float, Meta(ge=0, lt=1)] = 0.5
    beta2: Annotated[float, Meta(ge=0, lt=1)] = 0.99
    epsilon: Annotated[float, Meta(ge=1e-12, le=100)] = 0.1

    combine = staticmethod(combined)

    def average(self, base: Model, parts: Parts) -> Model:
        shared = parts[0][0].layout
        powers = Tensor("adam:powers", "F64", (2,), "state")
        moments = [
            Tensor(f"adam:{moment}:{tensor.name}", "F32", tensor.shape, "state")
            for tensor in shared
            if tensor.kind == "parameter"
            for moment in "mv"
        ]
        begun = powers.name in base.layout.tensors
        # The betas' powers are carried along, since pow() is not the same everywhere.
        decay = np.array([self.beta1, self.beta2]) * (base.read(powers, 0, 2) if begun else 1.0)
        constants = tensors.in_memory(Layout([powers]), {powers.name: decay})

        def moment(which: str, tensor: Tensor, start: int, move: Array) -> Array:
            beta, sample = (self.beta1, move) if which == "m" else (self.beta2, move * move)
            if not begun:
                return sample * (1 - beta)
            stored = base.layout.tensors[f"adam:{which}:{tensor.name}"]
            old = base.read(stored, start, start + len(move)).astype(np.float64)
            return old * beta + sample * (1 - beta)

        def read(wanted: Tensor, start: int, stop: int) -> Array:
            if wanted == powers:
                return constants.read(powers, start, stop)
            if wanted.kind == "buffer":
                return self.combine(parts, wanted, start, stop)
            which, name = wanted.name.split(":", 2)[1:] if wanted.kind == "state" else ("", "")
            tensor = shared.tensors[name] if which else wanted
            old = _values(base, tensor, start, stop).astype(np.float64)
            move = _float_mean(parts, tensor, start, stop) - old
            if which:
                return tensors.rounded(moment(which, tensor, start, move), wanted.dtype)
            first = moment("m", tensor, start, move) / (1 - decay[0])
            second = moment("v", tensor, start, move) / (1 - decay[1])
            new = old + first * self.learning_rate / (np.sqrt(second) + self.epsilon)
            largest = tensors.LARGEST[tensor.dtype]
            return tensors.rounded(np.clip(new, -largest, largest), tensor.dtype)

        return Computed(Layout([*shared, *moments, powers], shared.rest), read)


@register("average", "mean", 1)
class FirstMean(Mean, frozen=True):
    """Version 1 of this and the next took the mean of buffers. The audit rebuilds their models."""

    combine = staticmethod(weighted_mean)


@register("average", "adam", 1)
class FirstAdam(Adam, frozen=True):
    combine = staticmethod(weighted_mean)


@register("average", "median")
class Median(Value, frozen=True):
    """The coordinate-wise median, which ignores weights (Yin et al., 2018). A baseline."""

    def average(self, base: Model, parts: Parts) -> Model:
        return Computed(parts[0][0].layout, lambda *chunk: _median(parts, *chunk))


@register("average", "krum")
class Krum(Value, frozen=True):
    """The mean of the `keep` updates nearest their neighbours (Blanchard et al., 2017). A baseline.

    It allows for `faulty` bad updates; by default, for fewer than a third.
    """

    faulty: Annotated[int, Meta(ge=0)] | None = None
    keep: Annotated[int, Meta(ge=1)] = 1

    def average(self, base: Model, parts: Parts) -> Model:
        faulty = (len(parts) - 1) // 3 if self.faulty is None else self.faulty
        neighbours = max(1, len(parts) - faulty - 2)
        squares: list[list[float]] = [[] for _ in parts]
        for one, other in itertools.combinations(range(len(parts)), 2):
            apart = distance(parts[one][0], parts[other][0])
            squares[one].append(apart * apart)
            squares[other].append(apart * apart)
        scores = [math.fsum(sorted(row)[:neighbours]) for row in squares]
        best = sorted(range(len(parts)), key=scores.__getitem__)[: self.keep]
        return FirstMean().average(base, [parts[index] for index in sorted(best)])
