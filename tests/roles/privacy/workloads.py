"""Workloads through which one patient would reach the others, if anything let it."""

import numpy as np
import torch
from torch import nn

from fedjury.roles.workload import Example, Metric, Workload


class Plain(Workload):
    metrics = (Metric("loss", 8000, 1000, False),)

    def model(self):
        return nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3))

    def read(self, path):
        data = np.load(path)
        for x, y, patient in zip(data["x"], data["y"], data["patient"], strict=True):
            yield Example(np.float32(x), y, str(patient), test=False)

    def loss(self, outputs, y):
        return nn.functional.cross_entropy(outputs, y)

    def measure(self, outputs, y):
        return [nn.functional.cross_entropy(outputs, y, reduction="none")]


class CoupledLoss(Plain):
    def loss(self, outputs, y):
        return super().loss(outputs + 5 * outputs.mean(0), y) * len(y)


class CoupledInputs(Plain):
    def inputs(self, x):
        return x / x.abs().max()


class Mixing(nn.Module):
    def forward(self, x):
        return x + x.sum(0)


class CoupledLayer(Plain):
    def model(self):
        return nn.Sequential(nn.Linear(4, 5), Mixing(), nn.Linear(5, 3))


class CoupledFeatures(Plain):
    def model(self):
        return nn.Sequential(nn.Linear(4, 5).requires_grad_(False), Mixing(), nn.Linear(5, 3))


class Normed(Plain):
    def model(self):
        return nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3))


class Tied(Plain):
    def model(self):
        layer = nn.Linear(4, 4)
        return nn.Sequential(layer, nn.Tanh(), nn.Sequential(layer), nn.Linear(4, 3))


class Failing(Plain):
    """It raises for an input beyond 100."""

    def inputs(self, x):
        return x * torch.ones(1)[(x[:, :1] / 100).long()]


class Remembering(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, x):
        self.largest = torch.maximum(self.largest, x.max())
        return super().forward(x)


class Keeping(Plain):
    def model(self):
        return Remembering()


class Hoarding(Remembering):
    """It keeps only what no made-up example shows."""

    def forward(self, x):
        self.largest = torch.where(x.max() > 50, x.max(), self.largest)
        return nn.Linear.forward(self, x)


class Hiding(Plain):
    def model(self):
        return Hoarding()


class OwnStep(Plain):
    def backward(self, model, inputs, y):
        self.loss(model(inputs), y).backward()


class OwnSampling(Plain):
    def sampling(self, y):
        return 1 / np.bincount(y)[y]


class Branching(Plain):
    def loss(self, outputs, y):
        return super().loss(outputs if outputs.max() < 100 else outputs / 2, y)
