"""Running models on a site's examples."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, Protocol, runtime_checkable

import torch
from torch.utils._pytree import tree_leaves, tree_map

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Tally
from fedjury.protocol.tensors import Array
from fedjury.roles.data.examples import Dataset
from fedjury.roles.data.items import stacked
from fedjury.roles.learner import Learner
from fedjury.roles.metrics import Results, bounded, tally
from fedjury.roles.pytorch.network import Network, to_device
from fedjury.roles.workload import Workload

CACHE_BYTES = 256 << 20
"""Bytes of ready batches that are shared between the models under test."""
BATCH_ELEMENTS = 1 << 18
"""Inputs of this size keep a small network's activations in the processor's cache."""
MAX_TOGETHER, TOGETHER_BYTES = 16, 64 << 20
TOGETHER_ON_CPU = 8
MOST_LOGITS = 1000
"""Examples whose logits are kept. More would sharpen no verdict."""

_log = logging.getLogger(__name__)

Batch = tuple[torch.Tensor, torch.Tensor]


@runtime_checkable
class Stackable(Protocol):
    """A module that knows a faster way than `torch.vmap` to run as several models."""

    def side_by_side(self, states: Mapping[str, torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        """The outputs, and each tensor of `states`, have one more first axis: the model."""


def make_batch(workload: Workload, x: Array, y: Array, device: torch.device) -> Batch:
    """Of a learner's examples, it holds only the first few that are alike in shape."""
    if isinstance(workload, Learner):
        count, x, targets = stacked(x, BATCH_ELEMENTS)
        y = y[:count] if workload.classes else targets
    inputs, labels = tree_map(lambda values: to_device(values, device), (x, y))
    return workload.inputs(inputs), labels


def size_of(batch: Batch) -> int:
    return len(tree_leaves(batch[1])[0])


def forward_of(workload: Workload, module: torch.nn.Module) -> Callable[[Any], Any]:
    module.eval()  # For each model: it also clears the caches of timm's attention layers.
    return partial(workload.infer, module) if isinstance(workload, Learner) else module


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
        self.one_by_one = isinstance(workload, Learner)
        """Whether models cannot be tested in one pass."""

    def __len__(self) -> int:
        return len(self._indexes)

    def _batch(self, start: int) -> Batch:
        if start in self._cached:
            return self._cached[start]
        rows = self._indexes[start : start + self._size]
        batch = make_batch(self._workload, self._data.x[rows], self._data.y[rows], self._device)
        if self._cached_bytes < CACHE_BYTES:
            self._cached[start] = batch
            self._cached_bytes += sum(values.nbytes for values in tree_leaves(batch))
        return batch

    def outputs(self, forward: Callable[[torch.Tensor], Any]) -> Iterator[tuple[Any, torch.Tensor]]:
        """A module's outputs and the labels, batch by batch."""
        if isinstance(forward, torch.nn.Module):
            forward = forward_of(self._workload, forward)
        start = 0
        while start < len(self):
            inputs, y = batch = self._batch(start)
            start += size_of(batch)
            # A module may write to its input, which the next model is to see too.
            with torch.no_grad():
                outputs = forward(tree_map(torch.clone, inputs))
            yield outputs, y

    def results(self, module: torch.nn.Module) -> Results:
        gathered = _Gathered(self._workload)
        for outputs, y in self.outputs(module):
            gathered.add(outputs, y)
        return gathered.results()

    def tally(self, module: torch.nn.Module) -> Tally:
        return tally(self.results(module).values)

    def results_together(
        self, module: torch.nn.Module, states: Sequence[Mapping[str, torch.Tensor]]
    ) -> list[Results]:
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
        gathered = [_Gathered(self._workload) for _ in states]
        for outputs, y in self.outputs(forward):
            for results, own in zip(gathered, outputs, strict=True):
                results.add(own, y)
        return [results.results() for results in gathered]


class _Gathered:
    """One model's results, gathered batch by batch."""

    def __init__(self, workload: Workload) -> None:
        self._workload = workload
        self._measured = [torch.zeros(len(workload.metrics), 0)]
        self._logits: list[torch.Tensor] = []

    def add(self, outputs: Any, y: torch.Tensor) -> None:
        workload, classes = self._workload, len(self._workload.classes)
        count = len(tree_leaves(y)[0])
        logits = classes and getattr(outputs, "shape", ()) == (count, classes)
        if logits and sum(map(len, self._logits)) < MOST_LOGITS:
            self._logits.append(outputs.to("cpu", torch.float32, copy=True))
        measured = workload.measure(outputs, y)
        if [values.shape for values in measured] != [(count,)] * len(workload.metrics):
            raise FedjuryError(
                "the workload's measure() must return, for each of its metrics, "
                "a tensor with one value per example"
            )
        self._measured.append(torch.stack([values.detach().float() for values in measured]))

    def results(self) -> Results:
        measured = torch.cat([batch.cpu() for batch in self._measured], 1).numpy()
        logits = torch.cat(self._logits).numpy() if self._logits else None
        return Results(bounded(measured, self._workload.metrics), logits)


def group_size(network: Network) -> int:
    """How many models to test in one pass. A small one alone leaves a GPU idle."""
    most = MAX_TOGETHER
    if network.device.type == "cpu":
        most = TOGETHER_ON_CPU if isinstance(network.module, Stackable) else 1
    return max(1, min(most, TOGETHER_BYTES // max(1, network.layout.data_bytes)))


def run_each(
    evaluator: Evaluator, network: Network, loads: Sequence[Callable[[], None]]
) -> Iterator[Results]:
    """Test the models that these functions load into the network."""
    size, done = 1 if evaluator.one_by_one else group_size(network), 0
    while min(size, len(loads) - done) > 1:
        states = []
        for load in loads[done:][:size]:
            load()
            states.append(network.copy_of("parameter", "buffer", "local"))
        try:
            found = evaluator.results_together(network.module, states)
        except (RuntimeError, ValueError) as error:
            # Out of memory, or a module that branches on values. A real fault shows again below.
            _log.info("testing models one by one: %s", error)
            break
        done += len(found)
        yield from found
    for load in loads[done:]:
        load()
        yield evaluator.results(network.module)
