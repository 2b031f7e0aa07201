"""Predicts how far a disease will progress in a year: a number, not a class."""

import numpy as np
from torch import nn

from fedjury.roles import workload
from fedjury.roles.workload import Example, Metric


class Progression(workload.Workload):
    class Settings(workload.Settings):
        width: int = 32

    # Squared and absolute error, in thousandths, each clipped at 4.
    metrics = (
        Metric("loss", ceiling=4000, scale=1000, higher_is_better=False),
        Metric("error", ceiling=4000, scale=1000, higher_is_better=False),
    )

    def model(self):
        width = self.settings.width
        return nn.Sequential(nn.Linear(10, width), nn.ReLU(), nn.Linear(width, 1))

    def read(self, path):
        with np.load(path) as data:
            for x, y in zip(data["x"], data["y"], strict=True):
                yield Example(np.float32(x), np.float32(y))

    def loss(self, outputs, y):
        return nn.functional.mse_loss(outputs[:, 0], y)

    def measure(self, outputs, y):
        error = (outputs[:, 0] - y).abs()
        return error**2, error
