"""The one way in which anything computed from a site's patients enters a private job.

`Gate.noisy_sum` is the Gaussian mechanism: adding or removing a patient changes the sum by a vector
of length 1 at most. `protocol/privacy/accounting.py` says what that costs.
"""

import os
from collections.abc import Callable

import numpy as np
import torch

from fedjury.protocol.tensors import Array

CHUNK_VALUES = 1 << 22
MAX_CHUNK_EXAMPLES = 512

PerExample = Callable[[Array], torch.Tensor]
"""For the examples at these positions, a row each that depends on no other example."""


class Gate:
    def __init__(self, entropy: Callable[[int], bytes] = os.urandom) -> None:
        """Only tests and simulations give other entropy. No setting and no job can."""
        self._entropy = entropy

    def noisy_sum(
        self, per_example: PerExample, patients: Array, width: int, cost: float
    ) -> torch.Tensor:
        """Sum each patient's mean row, clipped to length 1, and add noise of variance 1 / cost.

        `patients` has a number for each example.
        """
        # Dropout by a seed that peers know would let one patient shift all the others' masks.
        torch.manual_seed(int.from_bytes(self._entropy(7)))
        total: torch.Tensor = self._normal(width) / cost**0.5
        order = np.argsort(patients, kind="stable")
        _, owners, sizes = np.unique(patients[order], return_inverse=True, return_counts=True)
        step = max(1, min(MAX_CHUNK_EXAMPLES, CHUNK_VALUES // width))
        unfinished: torch.Tensor | int = 0
        for start in range(0, len(order), step):
            rows, own = (
                _rows(per_example, order[start : start + step]),
                owners[start : start + step],
            )
            sums = rows.new_zeros(own[-1] - own[0] + 1, width)
            sums.index_add_(0, torch.from_numpy(own - own[0]).to(rows.device), rows)
            sums[0] += unfinished
            goes_on = start + step < len(order) and owners[start + step] == own[-1]
            unfinished = sums[-1] if goes_on else 0
            counts = rows.new_tensor(sizes[own[0] : own[-1] + 1 - goes_on])
            total += _clipped_sum(sums[: len(counts)] / counts[:, None])
        return total

    def _normal(self, count: int) -> torch.Tensor:
        bits = np.frombuffer(self._entropy(8 * count), np.uint64) >> np.uint64(12)
        noise: torch.Tensor = torch.special.ndtri(torch.from_numpy((bits + 0.5) / 2**52))
        return noise


def _rows(per_example: PerExample, positions: Array) -> torch.Tensor:
    rows = per_example(positions).float()
    if len(positions) > 1 and not rows.sum().isfinite():
        # A kernel may multiply a neighbour's infinity by zero, and so spoil a sound example.
        return torch.cat([per_example(position[None]).float() for position in positions])
    return rows


def _clipped_sum(rows: torch.Tensor) -> torch.Tensor:
    """A row that is not finite counts as zero: a crafted model must not signal through NaN."""
    lengths = rows.norm(dim=1)
    finite = lengths.isfinite()
    if not finite.all():
        rows, lengths = rows[finite], lengths[finite]
    return torch.matmul(lengths.clamp(min=1).reciprocal(), rows).cpu().double()
