"""A convolutional network for 28x28 images: deeper models answer noise and skew differently."""

import numpy as np
import torch
from torch.nn import functional

from fedjury.scripts.judging.corpus import Features, Labels
from fedjury.scripts.judging.network import BATCH, Network


def _forward(tensors: list[torch.Tensor], images: Features) -> torch.Tensor:
    layers = list(zip(tensors[::2], tensors[1::2], strict=True))
    values = torch.from_numpy(images).reshape(-1, 1, 28, 28)
    for weights, bias in layers[:2]:
        # A stride in place of pooling costs a quarter as much.
        values = functional.conv2d(values, weights, bias, stride=2).relu()
    values = values.flatten(1)
    for weights, bias in layers[2:-1]:
        values = functional.linear(values, weights, bias).relu()
    return functional.linear(values, *layers[-1])


class LeNet(Network):
    def __init__(self, classes: int) -> None:
        super().__init__((6, 1, 5, 5), (16, 6, 5, 5), (120, 256), (84, 120), (classes, 84))

    def start(self, rng: np.random.Generator) -> Features:
        return super().start(rng) * np.float32(2)

    def logits(self, model: Features, features: Features) -> Features:
        tensors = [torch.from_numpy(tensor) for tensor in self.tensors(model)]
        return np.ascontiguousarray(_forward(tensors, features).numpy().T)

    def train(
        self, base: Features, features: Features, labels: Labels, order: Labels, rate: float
    ) -> Features:
        model = base.copy()
        tensors = [torch.from_numpy(tensor).requires_grad_() for tensor in self.tensors(model)]
        for start in range(0, len(order), BATCH):
            batch = order[start : start + BATCH]
            logits = _forward(tensors, features[batch])
            loss = functional.cross_entropy(logits, torch.tensor(labels[batch]), reduction="sum")
            gradients = torch.autograd.grad(loss / BATCH, tensors)
            with torch.no_grad():
                for tensor, gradient in zip(tensors, gradients, strict=True):
                    tensor -= rate * gradient
        return model
