"""Testing models on a site's examples."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Tally
from fedjury.protocol.tensors import Array
from fedjury.roles.data.examples import Dataset
from fedjury.roles.workload import Workload

KEEP = 256 << 20
"""Bytes of ready batches that are shared between the models under test."""
BATCH_ELEMENTS = 1 << 18
"""Inputs of this size keep a small network's activations in the processor's cache."""

Batch = tuple[torch.Tensor, torch.Tensor]


def make_batch(workload: Workload, x: Array, y: Array, device: torch.device) -> Batch:
    return workload.inputs(torch.from_numpy(x).to(device)), torch.from_numpy(y).to(device)


class Bench:
    """Some examples, prepared once, on which one model after another is tested."""

    def __init__(
        self, workload: Workload, data: Dataset, indexes: Array, device: torch.device
    ) -> None:
        self._workload, self._data, self._indexes, self._device = workload, data, indexes, device
        elements = BATCH_ELEMENTS if device.type == "cpu" else 16 * BATCH_ELEMENTS
        fitting = elements // max(1, math.prod(data.x.shape[1:]))
        # Testing keeps no activations, so it can afford larger batches than training, but only
        # so much larger: a small input, such as a row of tokens, may be costly.
        trained = workload.settings.batch_size
        self._size = max(trained, min(fitting, 32 * trained))
        self._kept: dict[int, Batch] = {}
        self._kept_bytes = 0

    def __len__(self) -> int:
        return len(self._indexes)

    def _batch(self, start: int) -> Batch:
        if start in self._kept:
            return self._kept[start]
        rows = self._indexes[start : start + self._size]
        batch = make_batch(self._workload, self._data.x[rows], self._data.y[rows], self._device)
        if self._kept_bytes < KEEP:
            self._kept[start] = batch
            self._kept_bytes += batch[0].nbytes + batch[1].nbytes
        return batch

    def outputs(self, module: torch.nn.Module) -> Iterator[tuple[Any, torch.Tensor]]:
        """The module's outputs and the labels, batch by batch."""
        module.eval()
        for start in range(0, len(self), self._size):
            inputs, y = self._batch(start)
            # A module may write to its input, which the next model is to see too.
            with torch.no_grad():
                outputs = module(inputs.clone())
            yield outputs, y

    def scores(self, module: torch.nn.Module) -> Array:
        """Integers within the metrics' bounds: a row for each metric, a column for each example."""
        metrics = self._workload.metrics
        batches = [np.zeros((len(metrics), 0))]
        for outputs, y in self.outputs(module):
            measured = self._workload.measure(outputs, y)
            if [values.shape for values in measured] != [(len(y),)] * len(metrics):
                raise FedjuryError(
                    "the workload's measure() must return, for each of its metrics, "
                    "a tensor with one value per example"
                )
            batches.append(np.stack([values.detach().float().cpu().numpy() for values in measured]))
        scores = np.concatenate(batches, axis=1)
        for row, metric in zip(scores, metrics, strict=True):
            worst = 0 if metric.higher_is_better else metric.ceiling
            fixed = np.clip(np.rint(row * metric.scale), 0, metric.ceiling)
            row[:] = np.where(np.isfinite(row), fixed, worst)
        return scores.astype(np.int64)

    def tally(self, module: torch.nn.Module) -> Tally:
        scores = self.scores(module)
        return Tally(scores.shape[1], tuple(scores.sum(axis=1).tolist()))
