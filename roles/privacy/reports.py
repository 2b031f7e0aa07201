"""A private job's reports. `protocol/judging/private.py` reads them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from fedjury.protocol.evidence import NoisyReport
from fedjury.protocol.tensors import Array
from fedjury.roles.data.examples import Dataset
from fedjury.roles.privacy.gate import Gate
from fedjury.roles.privacy.per_example import measurements
from fedjury.roles.pytorch.network import Network
from fedjury.roles.workload import Workload

LARGE_GAIN = 0.1
"""A patient who gains this much, in the Brier score or a workload's loss, counts in full."""


def losses(workload: Workload, network: Network, data: Dataset) -> torch.Tensor:
    """Each example's loss under the network as it stands. It must not leave the site."""
    names = [metric.name for metric in workload.metrics]
    place = names.index("loss") if "loss" in names else 0

    def loss(outputs: Any, y: torch.Tensor) -> torch.Tensor:
        if not workload.classes:
            sign = -1 if workload.metrics[place].higher_is_better else 1
            return sign * workload.measure(outputs, y)[place][0].float()
        # The Brier score: unlike the cross-entropy, a few confident mistakes cannot swamp it.
        truth = torch.arange(len(workload.classes), device=y.device) == y
        return torch.square(outputs[0].float().softmax(0) - truth.float()).sum() / 2

    everyone = np.arange(len(data.y))
    batches = np.array_split(everyone, -(-len(everyone) // 256))
    return torch.cat(
        [measurements(workload, network, {}, loss, data.x[b], data.y[b]).cpu() for b in batches]
    )


def gains_report(
    gate: Gate, cost: float, data: Dataset, by_task: Sequence[torch.Tensor]
) -> NoisyReport:
    """For each task, how much better all the site's patients do than under the first task."""
    gains = (by_task[0][:, None] - torch.stack([*by_task], 1)) / LARGE_GAIN
    sums = gate.noisy_sum(lambda positions: gains[positions], data.patients, len(by_task), cost)
    return NoisyReport.of(sums.tolist())


def final_report(
    gate: Gate, cost: float, workload: Workload, network: Network, data: Dataset
) -> NoisyReport:
    """The number of held-out patients, then the sum of each metric on a scale from -1 to 1."""
    # Not `data.test`, from which one patient's duplicate rows can remove another's.
    held_out = np.setdiff1d(np.arange(len(data.y)), data.train)
    width = 1 + len(workload.metrics)

    def scaled(outputs: Any, y: torch.Tensor) -> torch.Tensor:
        row = [torch.ones(1, device=y.device)]
        for metric, value in zip(workload.metrics, workload.measure(outputs, y), strict=True):
            share = value.float() * (metric.scale / metric.ceiling)
            worst = float(not metric.higher_is_better)
            row.append(2 * share.nan_to_num(worst, worst, worst).clamp(0, 1) - 1)
        return torch.cat(row)

    def per_example(positions: Array) -> torch.Tensor:
        x, y = data.x[held_out[positions]], data.y[held_out[positions]]
        row: torch.Tensor = measurements(workload, network, {}, scaled, x, y) / width**0.5
        return row

    sums = gate.noisy_sum(per_example, data.patients[held_out], width, cost) * width**0.5
    return NoisyReport.of(sums.tolist())
