"""Updates in a secure sum: each value's move, times its trainer's weight, in fixed point."""

from collections.abc import Sequence

import numpy as np

from fedjury.protocol import tensors
from fedjury.protocol.aggregation.averaging import check_layout
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.privacy.secure_sum import Masks, masked
from fedjury.protocol.tensors import Array, Computed, Layout, Model, Tensor

SCALE = 2.0**20
LARGEST = 2.0**58
"""A group has under 32 members, so their sum fits 64 bits."""


def masked_layout(update: Layout) -> Layout:
    return Layout((Tensor(t.name, "I64", t.shape, t.kind) for t in update), update.rest)


def _parts(layout: Layout) -> dict[str, int]:
    """Added to a chunk's start, each gives a number that no other chunk has."""
    return {name: start for name, (start, _) in layout.spans.items()}


def mask_update(base: Model, update: Model, weight: int, masks: Masks) -> Model:
    """For an update that passed inspection. Reading raises InvalidError if it moves too far."""
    layout = masked_layout(update.layout)
    parts = _parts(layout)

    def read(wanted: Tensor, start: int, stop: int) -> Array:
        tensor = update.layout.tensors[wanted.name]
        old, new = (
            tensors.numbers(m.read(tensor, start, stop), tensor.dtype) for m in (base, update)
        )
        fixed, exact = np.empty(stop - start), np.float64 if tensor.floating else np.int64
        with np.errstate(invalid="ignore"):
            np.subtract(new, old, out=fixed, dtype=exact)
        if np.isnan(fixed).any():
            fixed[new == old] = 0  # Infinities may stay.
        np.rint(np.multiply(fixed, weight * SCALE, out=fixed), out=fixed)
        if not -LARGEST <= fixed.min(initial=0) <= fixed.max(initial=0) <= LARGEST:
            raise InvalidError(f"tensor {tensor.name} moves too far for a secure sum")
        return masked(fixed.astype("<i8"), masks, parts[tensor.name] + start)

    return Computed(layout, read)


def open_sum(
    base: Model, update: Layout, contributions: Sequence[Model], weight: int, masks: Masks
) -> Model:
    """The contributors' mean update, given their total weight. The same bits on every machine.

    Raises InvalidError if a contribution has another layout.
    """
    layout = masked_layout(update)
    parts = _parts(layout)
    for contribution in contributions:
        check_layout(layout, contribution.layout)

    def read(tensor: Tensor, start: int, stop: int) -> Array:
        total = np.zeros(stop - start, "<i8")
        for contribution in contributions:
            total += contribution.read(layout.tensors[tensor.name], start, stop)
        move = masked(total, masks, parts[tensor.name] + start) / (weight * SCALE)
        old = tensors.numbers(base.read(tensor, start, stop), tensor.dtype)
        if not tensor.floating:
            moved: Array = (old + np.rint(move).astype("<i8")).astype(old.dtype)
            return moved
        with np.errstate(over="ignore"):
            return tensors.rounded(old + move, tensor.dtype)

    return Computed(update, read)
