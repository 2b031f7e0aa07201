"""A round's local training."""

from collections.abc import Iterator

import numpy as np
import torch

from fedjury.protocol.tensors import Array
from fedjury.roles.data.examples import Dataset
from fedjury.roles.pytorch.evaluator import make_batch
from fedjury.roles.pytorch.network import Network
from fedjury.roles.workload import Workload


def draw(count: int, chances: Array | None, random: np.random.Generator) -> Array:
    """One epoch's examples: each once, or as many drawn with replacement by their chances."""
    if chances is None:
        return random.permutation(count)
    return random.choice(count, count, p=chances / chances.sum())


def _batches(order: Array, size: int) -> list[Array]:
    # Even sizes: a last batch of one or two would take a wild step, and breaks batch norm.
    count = -(-len(order) // size)
    return np.array_split(order, count if size == 1 else max(1, min(count, len(order) // 2)))


def _pull_back(anchored: list[tuple[torch.Tensor, torch.Tensor]], mu: float) -> None:
    """Add the gradient of FedProx's term, mu/2 times the squared distance from the start."""
    for parameter, anchor in anchored:
        if parameter.grad is not None:
            parameter.grad = parameter.grad.to_dense().add_(parameter.detach() - anchor, alpha=mu)


def train(
    workload: Workload, network: Network, data: Dataset, labels: Array, seed: int
) -> Iterator[None]:
    """Train on `data.train`, whose labels are given, and yield after each epoch."""
    settings = workload.settings
    if not settings.epochs or not len(labels):
        return
    random = np.random.default_rng(seed)
    shared = network.values("parameter") if settings.proximal else []
    anchored = [(parameter, parameter.detach().clone()) for parameter in shared]
    parameters = [p for p in network.module.parameters() if p.requires_grad]
    optimizer = workload.optimizer(parameters)
    chances = workload.sampling(labels)
    for _ in range(settings.epochs):
        # Seeded each epoch, so that whatever runs between epochs cannot shift dropout.
        torch.manual_seed(int(random.integers(2**63)))
        network.set_training()
        for rows in _batches(draw(len(labels), chances, random), settings.batch_size):
            batch = make_batch(workload, data.x[data.train[rows]], labels[rows], network.device)
            for parameter in parameters:
                parameter.grad = None
            workload.backward(network.module, *batch)
            _pull_back(anchored, settings.proximal)
            optimizer.step()
        network.module.zero_grad()
        yield
