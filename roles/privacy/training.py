"""Private training: gradient descent on all of a site's patients, with noise in each step."""

from collections.abc import Iterator
from functools import partial
from statistics import harmonic_mean

import numpy as np
import torch

from fedjury.protocol.privacy.accounting import rough
from fedjury.protocol.tensors import Array
from fedjury.roles.data.examples import Dataset
from fedjury.roles.loop import Loop, Round
from fedjury.roles.privacy.gate import Factored, Gate
from fedjury.roles.privacy.pace import MOMENTUM, Pace
from fedjury.roles.privacy.per_example import (
    factored_chunk,
    factored_gradients,
    gradients,
    trainable,
)
from fedjury.roles.progress import counted
from fedjury.roles.pytorch.network import Network
from fedjury.roles.workload import Workload


class PrivateLoop(Loop):
    """Trains on `data.train`, whose labels are given, at this cost for a round.

    The model that it leaves is worked out from its start and the gate's sums alone. That goes for
    site-local tensors too, on which the site's reports depend.
    """

    def __init__(
        self,
        gate: Gate,
        cost: float,
        workload: Workload,
        network: Network,
        data: Dataset,
        labels: Array,
    ) -> None:
        self._gate, self._cost = gate, cost
        self._workload, self._network, self._data, self._labels = workload, network, data, labels
        # Not a count of those who train: by moving the split, jobs could ask who is among them.
        share = 1 - workload.settings.test_fraction - workload.settings.final_fraction
        self.size = max(1, round(share * rough(len(np.unique(data.patients)))))
        # Asked of the classes and not of the site's labels, so that no patient weighs on another.
        chances = workload.sampling(np.arange(len(workload.classes))) if workload.classes else None
        self._weights = None if chances is None else chances / chances.max()

    def fit(self, model: torch.nn.Module, round: Round) -> Iterator[None]:
        """The round is one epoch."""
        workload, settings = self._workload, self._workload.settings
        workload.start_round(round)
        if not settings.epochs:
            yield
            return
        parameters = list(trainable(self._network).values())
        sizes = [parameter.numel() for parameter in parameters]
        shapes = [parameter.shape for parameter in parameters]
        # Each class weighs the inverse of its count, so this is the average patient's weight.
        count = self.size * (1 if self._weights is None else harmonic_mean(self._weights.tolist()))
        pace = Pace.of(settings, round, self._cost, count, shapes, len(workload.classes))

        values = torch.cat([p.detach().flatten().cpu() for p in parameters]).double()
        pull = settings.proximal * values if settings.proximal else 0
        velocity, patients = torch.zeros_like(values), self._data.patients[self._data.train]
        at_once = factored_chunk(self._network, self._data.x)
        noisy_sum = partial(self._gate.noisy_sum, self._rows, patients, len(values))
        for cost in counted(pace.costs, f"round {round.number}: step"):
            self._network.set_training()
            # All in place, since each of these is twice the model's size.
            velocity.mul_(MOMENTUM).add_(noisy_sum(cost, self._factored, at_once), alpha=1 / count)
            # The two pulls are taken at the step's end, where no rate can overshoot them.
            values.sub_(velocity, alpha=pace.rate).add_(pull, alpha=pace.rate)
            values /= 1 + pace.rate * (settings.proximal + settings.weight_decay)
            for parameter, part in zip(parameters, torch.split(values, sizes), strict=True):
                parameter.detach().copy_(part.view(parameter.shape))
        yield

    def evaluate(self, model: torch.nn.Module) -> None:
        """A figure for each epoch is not worth its cost."""

    def _examples(self, positions: Array) -> tuple[Array, Array]:
        return self._data.x[self._data.train[positions]], self._labels[positions]

    def _rows(self, positions: Array) -> torch.Tensor:
        rows = gradients(self._workload, self._network, *self._examples(positions)).float()
        return rows.mul_(self._factors(positions, rows.norm(dim=1))[:, None])

    def _factored(self, positions: Array) -> Factored:
        rows = factored_gradients(self._workload, self._network, *self._examples(positions))
        return rows.scaled(self._factors(positions, rows.lengths()))

    def _factors(self, positions: Array, lengths: torch.Tensor) -> torch.Tensor:
        """A class's weight comes after clipping, which would otherwise undo it."""
        clip: float = self._workload.settings.private_clip
        if self._weights is None:
            return torch.full_like(lengths, 1 / clip)
        return lengths.new_tensor(self._weights[self._labels[positions]]) / lengths.clamp(min=clip)
