"""Running models on a site's examples."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Tally
from fedjury.protocol.tensors import Array
from fedjury.roles.data.examples import Dataset
from fedjury.roles.metrics import EXAMPLES, levelled_loss
from fedjury.roles.pytorch.network import Network
from fedjury.roles.workload import Workload

CACHE_BYTES = 256 << 20
"""Bytes of ready batches that are shared between the models under test."""
BATCH_ELEMENTS = 1 << 18
"""Inputs of this size keep a small network's activations in the processor's cache."""
MAX_TOGETHER, TOGETHER_BYTES = 16, 64 << 20
TOGETHER_ON_CPU = 8

_log = logging.getLogger(__name__)

Batch = tuple[torch.Tensor, torch.Tensor]


@runtime_checkable
class Stackable(Protocol):
    """A module that knows a faster way than `torch.vmap` to run as several models."""

    def side_by_side(self, states: Mapping[str, torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        """The outputs, and each tensor of `states`, have one more first axis: the model."""


def make_batch(workload: Workload, x: Array, y: Array, device: torch.device) -> Batch:
    return workload.inputs(torch.from_numpy(x).to(device)), torch.from_numpy(y).to(device)


class Evaluator:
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
        self._cached: dict[int, Batch] = {}
        self._cached_bytes = 0

    def __len__(self) -> int:
        return len(self._indexes)

    def _batch(self, start: int) -> Batch:
        if start in self._cached:
            return self._cached[start]
        rows = self._indexes[start : start + self._size]
        batch = make_batch(self._workload, self._data.x[rows], self._data.y[rows], self._device)
        if self._cached_bytes < CACHE_BYTES:
            self._cached[start] = batch
            self._cached_bytes += batch[0].nbytes + batch[1].nbytes
        return batch

    def outputs(self, forward: Callable[[torch.Tensor], Any]) -> Iterator[tuple[Any, torch.Tensor]]:
        """A module's outputs and the labels, batch by batch."""
        if isinstance(forward, torch.nn.Module):
            forward.eval()  # For each model: it also clears the caches of timm's attention layers.
        for start in range(0, len(self), self._size):
            inputs, y = self._batch(start)
            # A module may write to its input, which the next model is to see too.
            with torch.no_grad():
                outputs = forward(inputs.clone())
            yield outputs, y

    def _scored(self, module: torch.nn.Module) -> "_Scores":
        scores = _Scores(self._workload)
        for outputs, y in self.outputs(module):
            scores.add(outputs, y)
        return scores

    def scores(self, module: torch.nn.Module) -> Array:
        return self._scored(module).table()

    def tally(self, module: torch.nn.Module) -> Tally:
        return self._scored(module).tally()

    def tally_together(
        self, module: torch.nn.Module, states: Sequence[Mapping[str, torch.Tensor]]
    ) -> list[Tally]:
        """Test the module with each of these states, in one pass.

        Raises RuntimeError or ValueError if torch cannot vectorise the module.
        """
        stacked = {name: torch.stack([state[name] for state in states]) for name in states[0]}
        module.eval()

        def side_by_side(inputs: torch.Tensor) -> torch.Tensor:
            assert isinstance(module, Stackable)
            state = module.state_dict()  # For the tensors that no model changes.
            frozen = {name: v.expand(len(states), *v.shape) for name, v in state.items()}
            outputs = module.side_by_side(frozen | stacked, inputs)
            # A kernel may multiply a neighbour's values by zero, which infinity survives as NaN.
            if not outputs.isfinite().all():
                raise ValueError("an output is not finite")
            return outputs

        def mapped(inputs: torch.Tensor) -> torch.Tensor:
            every = torch.vmap(lambda state: torch.func.functional_call(module, state, (inputs,)))
            if not isinstance(outputs := every(stacked), torch.Tensor):
                raise ValueError("its output is not one tensor")
            return outputs

        forward = side_by_side if isinstance(module, Stackable) else mapped
        scores = [_Scores(self._workload) for _ in states]
        for outputs, y in self.outputs(forward):
            for own_scores, own in zip(scores, outputs, strict=True):
                own_scores.add(own, y)
        return [own_scores.tally() for own_scores in scores]


class _Scores:
    """One model's results, gathered batch by batch."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._measured = [torch.zeros(len(workload.metrics), 0)]
        self._answers: list[Batch] = []

    def add(self, outputs: Any, y: torch.Tensor) -> None:
        workload, classes = self._workload, len(self._workload.classes)
        logits = classes and getattr(outputs, "shape", ()) == (len(y), classes)
        if logits and y.ndim == 1 and sum(len(seen) for _, seen in self._answers) < EXAMPLES:
            self._answers.append((outputs.to("cpu", torch.float32, copy=True), y.cpu()))
        measured = workload.measure(outputs, y)
        if [values.shape for values in measured] != [(len(y),)] * len(workload.metrics):
            raise FedjuryError(
                "the workload's measure() must return, for each of its metrics, "
                "a tensor with one value per example"
            )
        self._measured.append(torch.stack([values.detach().float() for values in measured]))

    def table(self) -> Array:
        """Integers within the metrics' bounds: a row for each metric, a column for each example."""
        scores = torch.cat([batch.cpu() for batch in self._measured], 1).numpy().astype(np.float64)
        for row, metric in zip(scores, self._workload.metrics, strict=True):
            worst = 0 if metric.higher_is_better else metric.ceiling
            fixed = np.clip(np.rint(row * metric.scale), 0, metric.ceiling)
            row[:] = np.where(np.isfinite(row), fixed, worst)
        return scores.astype(np.int64)

    def tally(self) -> Tally:
        scores, levelled = self.table(), 0
        if self._answers:
            logits, y = (torch.cat(batches) for batches in zip(*self._answers, strict=True))
            levelled = levelled_loss(logits.numpy(), y.long().numpy())
        return Tally(scores.shape[1], tuple(scores.sum(axis=1).tolist()), levelled)


def group_size(network: Network) -> int:
    """How many models to test in one pass. A small one alone leaves a GPU idle."""
    most = MAX_TOGETHER
    if network.device.type == "cpu":
        most = TOGETHER_ON_CPU if isinstance(network.module, Stackable) else 1
    return max(1, min(most, TOGETHER_BYTES // max(1, network.layout.data_bytes)))


def tally_each(
    evaluator: Evaluator, network: Network, loads: Sequence[Callable[[], None]]
) -> list[Tally]:
    """Test the models that these functions load into the network."""
    size = group_size(network)
    tallies: list[Tally] = []
    while min(size, len(loads) - len(tallies)) > 1:
        states = []
        for load in loads[len(tallies) :][:size]:
            load()
            states.append(network.copy_of("parameter", "buffer", "local"))
        try:
            tallies += evaluator.tally_together(network.module, states)
        except (RuntimeError, ValueError) as error:
            # Out of memory, or a module that branches on values. A real fault shows again below.
            _log.info("testing models one by one: %s", error)
            break
    for load in loads[len(tallies) :]:
        load()
        tallies.append(evaluator.tally(network.module))
    return tallies
