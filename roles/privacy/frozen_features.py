"""Running a model's frozen first layers once, where a private job would run them at every step."""

import copy
import dataclasses
from collections import OrderedDict

import numpy as np
import torch
from torch import nn

from fedjury.protocol.tensors import Array, Layout
from fedjury.roles.data.examples import Dataset
from fedjury.roles.privacy.per_example import layers, measurements
from fedjury.roles.progress import counted
from fedjury.roles.pytorch.network import Network, to_device
from fedjury.roles.storage.models import digest_of
from fedjury.roles.workload import Workload

MAX_BYTES = 2 << 30
CHUNK_VALUES = 1 << 17


class FrozenFeatures:
    """Keeps them for one data set."""

    def __init__(self, data: Dataset) -> None:
        self._data = data
        self._kept: tuple[bytes, Array] | None = None

    def skip(self, workload: Workload, network: Network) -> tuple[Workload, Network, Dataset]:
        """Three that give the same outputs. The network shares its tensors with the one given."""
        data, chain = self._data, list(layers(network.module).items())
        count = self._frozen_layers(workload, network)
        if not count:
            return workload, network, data
        key = digest_of(network.view(Layout(network.of_kind("frozen"))))
        if self._kept is None or self._kept[0] != key:
            self._kept = None
            self._kept = key, self._compute(workload, _part(network, chain[:count]))
        rest = copy.copy(workload)
        vars(rest)["inputs"] = torch.clone  # A layer may write to its input.
        return rest, _part(network, chain[count:]), dataclasses.replace(data, x=self._kept[1])

    def _frozen_layers(self, workload: Workload, network: Network) -> int:
        """How many give one tensor that is the same in every step, and all of which can be kept."""
        frozen = {id(tensor) for tensor in network.values("frozen")}
        if not frozen:
            return 0
        network.set_training()
        x = workload.inputs(to_device(np.zeros_like(self._data.x[:1]), network.device))
        count, costly = 0, False
        for number, layer in enumerate(layers(network.module).values(), 1):
            tensors = {id(tensor) for tensor in layer.state_dict(keep_vars=True).values()}
            if tensors - frozen:
                break
            try:
                x = torch.vmap(layer, randomness="error")(x[None])[0]
            except (RuntimeError, ValueError, TypeError):
                break  # Dropout, say.
            costly = costly or bool(tensors)
            kept = isinstance(x, torch.Tensor) and x.dtype == torch.float32 and x.shape[:1] == (1,)
            if costly and kept and x.nbytes * len(self._data.y) <= MAX_BYTES:
                count = number
        return count

    def _compute(self, workload: Workload, first: Network) -> Array:
        x, y = self._data.x, self._data.y

        def run(rows: Array) -> Array:
            found = measurements(workload, first, lambda out, _: out[0], x[rows], y[rows])
            if len(rows) > 1 and not found.isfinite().all():
                return np.concatenate([*map(run, np.array_split(rows, 2))])  # As the gate does.
            return found.cpu().numpy()

        sample = run(np.arange(1))
        features = np.empty((len(y), *sample.shape[1:]), sample.dtype)
        step = max(1, CHUNK_VALUES // x[0].size)
        batches = np.split(np.arange(len(y)), range(step, len(y), step))
        for rows in counted(batches, "frozen layers: batch"):
            features[rows] = run(rows)
        return features


def _part(network: Network, chain: list[tuple[str, nn.Module]]) -> Network:
    part = copy.copy(network)
    part.module = nn.Sequential(OrderedDict(chain))
    return part
