"""Building the models that a round's tasks name: weighted means of updates, perhaps with noise.

These models are only tested, never committed, so they may differ from the exact mean by float32
rounding. That buys speed: most tasks are one step away from the round's global mean.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from blake3 import blake3

from fedjury.protocol import tensors
from fedjury.protocol.aggregation.averaging import combined
from fedjury.protocol.codec import digest
from fedjury.protocol.evidence import Task
from fedjury.protocol.tensors import Array, Computed, Layout, Model, Tensor

SMALL = 16 << 20
"""If a round's updates together are no larger, each is read from disk just once."""
CANCELLATION = 32
"""How many times larger than the result a term may be and still be subtracted from a sum."""
_BYTE_DEVIATION = math.sqrt((256**2 - 1) / 12)


def noise(key: bytes, tensor: str, start: int, stop: int, deviation: float = 1.0) -> Array:
    """Uniform, with mean 0, from a stream that no library's version changes."""
    stream = blake3(digest("probe", key, tensor, start)).digest(stop - start)
    values = np.frombuffer(stream, np.uint8).astype(np.float32)
    values -= 127.5
    values *= deviation / _BYTE_DEVIATION
    return values


def read_whole(model: Model, layout: Layout) -> Model:
    arrays = {tensor.name: tensors.whole(model, tensor) for tensor in layout}
    return tensors.in_memory(layout, arrays)


class TaskModels:
    def __init__(
        self,
        layout: Layout,
        base: Model,
        updates: Mapping[str, bytes],
        open_model: Callable[[bytes], Model],
        tasks: Sequence[Task],
    ) -> None:
        self._layout, self._base = layout, base
        self._digests, self._open = updates, open_model
        self._updates: dict[str, Model] = {}
        self._anchor = next((task.weights for task in tasks if task.kind == "global"), {})
        self._anchor_means: dict[tuple[str, int], Array] = {}
        self._sizes: dict[tuple[str, tuple[tuple[str, int], ...]], float] = {}

    def model(self, task: Task) -> Model:
        weights = {trainer: weight for trainer, weight in task.weights.items() if weight > 0}

        def read(tensor: Tensor, start: int, stop: int) -> Array:
            noisy = task.noise != 0 and tensor.kind != "buffer"
            if len(weights) < 2 and not noisy:
                return self._single(weights).read(tensor, start, stop)
            if tensor.kind == "buffer":
                parts = [(self._update(trainer), weight) for trainer, weight in weights.items()]
                return combined(parts, tensor, start, stop)
            with np.errstate(all="ignore"):
                values = self._mean(weights, tensor, start, stop)
                if noisy:
                    strength = task.noise * self._root_mean_square(weights, tensor)
                    values = values + noise(task.noise_key, tensor.name, start, stop, strength)
                return tensors.rounded(values, tensor.dtype)

        return Computed(self._layout, read)

    def _update(self, trainer: str) -> Model:
        if trainer not in self._updates:
            model = self._open(self._digests[trainer])
            small = len(self._digests) * self._layout.data_bytes <= SMALL
            self._updates[trainer] = read_whole(model, self._layout) if small else model
        return self._updates[trainer]

    def _single(self, weights: Mapping[str, int]) -> Model:
        return self._update(next(iter(weights))) if weights else self._base

    @staticmethod
    def _values(model: Model, tensor: Tensor, start: int, stop: int) -> Array:
        values = tensors.numbers(model.read(tensor, start, stop), tensor.dtype)
        return values.astype(np.float32) if tensor.dtype == "F16" else values

    def _direct_mean(
        self, weights: Mapping[str, int], tensor: Tensor, start: int, stop: int
    ) -> Array:
        total = sum(weights.values())
        terms = (
            self._values(self._update(trainer), tensor, start, stop) * (weight / total)
            for trainer, weight in weights.items()
        )
        mean = next(terms)
        for term in terms:
            mean += term
        return mean

    def _mean(self, weights: Mapping[str, int], tensor: Tensor, start: int, stop: int) -> Array:
        if len(weights) < 2:
            return self._values(self._single(weights), tensor, start, stop)
        changes = {
            trainer: change
            for trainer in {**self._anchor, **weights}
            if (change := weights.get(trainer, 0) - self._anchor.get(trainer, 0))
        }
        if changes and len(changes) + 1 >= len(weights):
            return self._direct_mean(weights, tensor, start, stop)
        if (tensor.name, start) not in self._anchor_means:
            self._anchor_means[tensor.name, start] = self._direct_mean(
                self._anchor, tensor, start, stop
            )
        anchor = self._anchor_means[tensor.name, start]
        if not changes:
            return anchor
        total = sum(weights.values())
        mean, removed = anchor * (sum(self._anchor.values()) / total), 0.0
        for trainer, change in changes.items():
            term = self._values(self._update(trainer), tensor, start, stop) * (change / total)
            mean += term
            removed = max(removed, np.abs(term).max() if change < 0 else 0.0)
        # A huge update has rounded the others out of the anchor; subtracting cannot restore them.
        if removed > CANCELLATION * np.abs(mean).max():
            return self._direct_mean(weights, tensor, start, stop)
        return mean

    def _root_mean_square(self, weights: Mapping[str, int], tensor: Tensor) -> float:
        key = (tensor.name, tuple(weights.items()))
        if key not in self._sizes:
            squares = sum(
                np.square(self._mean(weights, tensor, *chunk), dtype=np.float64).sum()
                for chunk in tensor.chunks()
            )
            self._sizes[key] = math.sqrt(squares / tensor.size)
        return self._sizes[key]
