"""A private job's counts by class. With their noise, some may be negative."""

import numpy as np
import torch

from fedjury.protocol.privacy.figures import PRIVATE_BINS
from fedjury.protocol.tensors import Array
from fedjury.roles.data.examples import Dataset
from fedjury.roles.privacy.gate import Gate
from fedjury.roles.privacy.per_example import measurements
from fedjury.roles.pytorch.network import Network
from fedjury.roles.workload import Workload
from fedjury.roles.workloads.classifier import summary
from fedjury.roles.workloads.outcomes import concordance
from fedjury.roles.workloads.outcomes.survival import Survival

BINS, MERGED = PRIVATE_BINS, 2
"""They are the summary's middle ones, so many to a bin."""


def held_out(data: Dataset) -> Array:
    """The examples of patients who pay nothing for updates, since none of theirs is trained on."""
    return np.flatnonzero(~np.isin(data.patients, data.patients[data.train]))


def class_counts(gate: Gate, cost: float, classes: int, data: Dataset) -> tuple[int, ...]:
    """Of the patients who are trained on. One with several classes counts in part for each."""
    y, rows = torch.from_numpy(data.y[data.train]).long(), torch.eye(classes)
    sums = gate.noisy_sum(lambda at: rows[y[at]], data.patients[data.train], classes, cost)
    return tuple(sums.round().long().tolist())


def _by_time_and_risk(
    gate: Gate, cost: float, workload: Survival, network: Network, data: Dataset
) -> tuple[int, ...]:
    examples, rows = held_out(data), torch.eye(concordance.PRIVATE_LENGTH)

    def per_example(positions: Array) -> torch.Tensor:
        x, y = data.x[examples[positions]], data.y[examples[positions]]
        risks = measurements(workload, network, lambda z, _: workload.risk(z)[0], x, y)
        return rows[concordance.coarse(workload.cells(risks, y))]

    sums = gate.noisy_sum(per_example, data.patients[examples], len(rows), cost)
    return tuple(sums.round().long().tolist())


def figures(
    gate: Gate, cost: float, workload: Workload, network: Network, data: Dataset
) -> tuple[int, ...]:
    """The held-out patients, counted as `summary` lays out. The confusion gets half the cost."""
    if isinstance(workload, Survival):
        return _by_time_and_risk(gate, cost, workload, network, data)
    examples, classes = held_out(data), len(workload.classes)
    first = (summary.BINS - BINS * MERGED) // 2
    starts = classes**2 + summary.BINS * np.arange(2 * classes)
    kept = np.append(np.arange(classes**2), starts[:, None] + first + MERGED * np.arange(BINS))
    merged = (np.arange(summary.BINS) - first).clip(0, BINS * MERGED - 1) // MERGED
    into = classes**2 + BINS * np.arange(2 * classes)[:, None] + merged
    places = np.append(np.arange(classes**2), into)
    scales = torch.where(torch.arange(len(kept)) < classes**2, 1 / 2, 1 / (2 * classes)).sqrt()

    def per_example(positions: Array) -> torch.Tensor:
        x, y = data.x[examples[positions]], data.y[examples[positions]]
        chances = measurements(workload, network, lambda z, _: z[0].float().softmax(0), x, y)
        cells = torch.from_numpy(places[summary.cells(chances.cpu().numpy(), y)])
        return torch.zeros(len(y), len(kept)).scatter_(1, cells, 1) * scales

    sums = gate.noisy_sum(per_example, data.patients[examples], len(kept), cost) / scales
    counts = np.zeros(summary.length(classes), np.int64)
    counts[kept] = sums.round().numpy()
    return tuple(counts.tolist())
