"""Private training: gradient descent on all of a site's patients, with noise in each step."""

from collections.abc import Iterator

import torch

from fedjury.protocol.privacy.accounting import rough
from fedjury.protocol.tensors import Array
from fedjury.roles.data.examples import Dataset
from fedjury.roles.privacy.gate import Gate
from fedjury.roles.privacy.per_example import gradients, trainable
from fedjury.roles.pytorch.network import Network
from fedjury.roles.workload import Workload


def train_privately(
    gate: Gate, cost: float, workload: Workload, network: Network, data: Dataset, labels: Array
) -> Iterator[None]:
    """Train on `data.train`, whose labels are given. An epoch is one step; yield after each."""
    settings, parameters = workload.settings, list(trainable(network).values())
    starts = [parameter.detach().clone() for parameter in parameters]
    sizes = [parameter.numel() for parameter in parameters]
    patients, count = data.patients[data.train], rough(data.count_patients(data.train))
    optimizer = workload.optimizer(parameters)

    def per_example(positions: Array) -> torch.Tensor:
        return gradients(workload, network, data.x[data.train[positions]], labels[positions])

    for _ in range(settings.epochs):
        network.set_training()
        mean = gate.noisy_sum(per_example, patients, sum(sizes), cost / settings.epochs) / count
        for parameter, start, gradient in zip(
            parameters, starts, torch.split(mean, sizes), strict=True
        ):
            pull = settings.proximal * (parameter.detach() - start)
            parameter.grad = gradient.view_as(parameter).to(parameter) + pull
        optimizer.step()
        network.module.zero_grad()
        yield
