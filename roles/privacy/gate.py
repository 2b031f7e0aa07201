"""The one way in which anything computed from a site's patients enters a private job.

`Gate.noisy_sum` is the Gaussian mechanism: adding or removing a patient changes the sum by a vector
of length 1 at most. `protocol/privacy/accounting.py` says what that costs.
"""

import logging
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import torch

from fedjury.protocol.tensors import Array

CHUNK_VALUES = 1 << 22
NOISE_CHUNK_VALUES = 1 << 16
MAX_CHUNK_EXAMPLES = 512
FACTORED_CHUNK_EXAMPLES = 2048

_log = logging.getLogger(__name__)

PerExample = Callable[[Array], torch.Tensor]
"""For the examples at these positions, a row each that depends on no other example."""


@dataclass(frozen=True)
class Factored:
    """Rows that are outer products laid end to end, as a linear layer's gradients are.

    Their lengths and their sum need no row to be written out (Goodfellow, "Efficient Per-Example
    Gradient Computations", 2015).
    """

    pairs: list[tuple[torch.Tensor, torch.Tensor]]
    """Each tensor has a row for each example."""

    def lengths(self) -> torch.Tensor:
        each = [left.norm(dim=1) * right.norm(dim=1) for left, right in self.pairs]
        lengths: torch.Tensor = torch.stack(each).norm(dim=0)
        return lengths

    def scaled(self, factors: torch.Tensor) -> "Factored":
        return Factored([(left * factors[:, None], right) for left, right in self.pairs])

    def clipped_sum(self) -> torch.Tensor:
        lengths = self.lengths()
        if not (finite := lengths.isfinite()).all():
            return Factored([(a[finite], b[finite]) for a, b in self.pairs]).clipped_sum()
        clipped = self.scaled(lengths.clamp(min=1).reciprocal())
        return torch.cat([(left.T @ right).flatten() for left, right in clipped.pairs])


class Gate:
    def __init__(self, entropy: Callable[[int], bytes] = os.urandom) -> None:
        """Only tests and simulations give other entropy. No setting and no job can."""
        self._entropy = entropy

    def noisy_sum(
        self,
        per_example: PerExample,
        patients: Array,
        width: int,
        cost: float,
        factored: Callable[[Array], Factored] | None = None,
        at_once: int = FACTORED_CHUNK_EXAMPLES,
    ) -> torch.Tensor:
        """Sum each patient's mean row, clipped to length 1, and add noise of variance 1 / cost.

        `patients` has a number for each example. `factored` may give the same rows more cheaply,
        for `at_once` examples at a time. A patient whose row fails or is not finite counts as zero,
        so that a crafted model cannot signal through an error or a NaN.
        """
        # Dropout by a seed that peers know would let one patient shift all the others' masks.
        torch.manual_seed(int.from_bytes(self._entropy(7)))
        total: torch.Tensor = self._normal(width).div_(cost**0.5)
        _, owners, sizes = np.unique(patients, return_inverse=True, return_counts=True)
        left = np.ones(len(owners), bool)
        if factored:
            alone = np.flatnonzero(sizes[owners] == 1)
            for start in range(0, len(alone), at_once):
                chunk = alone[start : start + at_once]
                try:
                    total += factored(chunk).clipped_sum().cpu()
                except (RuntimeError, IndexError):
                    continue  # Left to `per_example`, which finds the example at fault.
                left[chunk] = False
        positions = np.flatnonzero(left)
        for means in _means(per_example, positions, owners[positions], width):
            lengths = means.norm(dim=1)
            if not (finite := lengths.isfinite()).all():
                means, lengths = means[finite], lengths[finite]
            total += torch.matmul(lengths.clamp(min=1).reciprocal(), means).cpu()
        return total

    def noisy_counts(self, cells: Array, width: int, cost: float) -> Array:
        """How often each of `width` cells is named. A patient's row names different cells."""
        noise = self._normal(width).numpy() * (cells.shape[1] / cost) ** 0.5
        return np.asarray(np.bincount(cells.ravel(), minlength=width) + noise)

    def noisy_rows(self, rows: Array, cost: float) -> Array:
        """`noisy_sum`, with one row for each patient."""
        each, width = np.arange(len(rows)), rows.shape[1]
        return self.noisy_sum(lambda at: torch.from_numpy(rows[at]), each, width, cost).numpy()

    def random(self) -> np.random.Generator:
        """For draws that no peer may foresee."""
        return np.random.default_rng(int.from_bytes(self._entropy(16)))

    def _normal(self, count: int) -> torch.Tensor:
        noise = torch.empty(count, dtype=torch.float64)
        for part in torch.split(noise, NOISE_CHUNK_VALUES):
            bits = np.frombuffer(self._entropy(8 * len(part)), np.uint64) >> np.uint64(12)
            torch.special.ndtri(torch.from_numpy((bits + 0.5) / 2**52), out=part)
        return noise


def _means(
    per_example: PerExample, positions: Array, patients: Array, width: int
) -> Iterator[torch.Tensor]:
    """Each patient's mean row, some patients at a time. One may have more rows than fit at once."""
    order = np.argsort(patients, kind="stable")
    _, owners, sizes = np.unique(patients[order], return_inverse=True, return_counts=True)
    step = max(1, min(MAX_CHUNK_EXAMPLES, CHUNK_VALUES // width))
    unfinished: torch.Tensor | None = None
    for start in range(0, len(order), step):
        own = owners[start : start + step]
        rows = safe_rows(per_example, positions[order[start : start + step]], width)
        counts = sizes[own[0] : own[-1] + 1]
        if counts.max() == 1:
            yield rows
            continue
        sums = rows.new_zeros(len(counts), width)
        sums.index_add_(0, torch.from_numpy(own - own[0]).to(rows.device), rows)
        if unfinished is not None:
            sums[0] += unfinished.to(sums)
        goes_on = bool(start + step < len(order) and owners[start + step] == own[-1])
        unfinished = sums[-1] if goes_on else None
        yield (sums / rows.new_tensor(counts)[:, None])[: len(counts) - goes_on]


def safe_rows(per_example: PerExample, positions: Array, width: int) -> torch.Tensor:
    """An example that fails ends up alone: a kernel may spread its NaN to its neighbours.

    It is found by halving. Running each alone would let a crafted model signal by the time taken.
    """
    try:
        rows = per_example(positions).float()
        if len(positions) == 1 or rows.sum().isfinite():
            return rows
    except (RuntimeError, IndexError) as error:
        if len(positions) == 1:
            _log.warning("a patient is left out of a private release: %s", error)
            return torch.full((1, width), torch.nan)
    halves = np.array_split(positions, 2)
    return torch.cat([safe_rows(per_example, half, width).cpu() for half in halves])
