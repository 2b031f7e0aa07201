"""A workload with all that makes real models hard to average."""

import numpy as np
import torch
from torch import nn

from fedjury.roles.workload import Example, Metric, Workload


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(64, 32), nn.BatchNorm1d(32), nn.Dropout(0.1))
        self.first, self.second = nn.Linear(32, 32), nn.Linear(32, 32)
        self.second.weight = self.first.weight
        self.gain = nn.Parameter(torch.ones(32, dtype=torch.bfloat16))
        self.turned = nn.Parameter(torch.eye(32).roll(1, 0).T)
        self.head = nn.Linear(32, 10)
        self.register_buffer("mask", torch.tensor([0.0, -torch.inf]))
        self.register_buffer("flag", torch.tensor(True))

    def forward(self, x):
        hidden = self.second(self.first(self.stem(x.div_(16))).relu())
        return self.head(hidden * self.gain @ self.turned)


class Awkward(Workload):
    metrics = (Metric("accuracy", 1, 1, True), Metric("loss", 8000, 1000, False))

    def model(self):
        return Net()

    def read(self, path):
        data = np.load(path)
        return map(Example, data["x"].astype(np.float32), data["y"])

    def loss(self, outputs, y):
        return nn.functional.cross_entropy(outputs, y)

    def measure(self, outputs, y):
        return outputs.argmax(1) == y, nn.functional.cross_entropy(outputs, y, reduction="none")


class BranchingNet(Net):
    def forward(self, x):
        outputs = super().forward(x)
        return outputs / 2 if outputs.max() > 100 else outputs


class Branching(Awkward):
    def model(self):
        return BranchingNet()


class Named(Awkward):
    classes = tuple("abcdefghij")
