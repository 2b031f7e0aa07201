"""The model and the data that the three learners share."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset


def network():
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def load(path):
    with np.load(path) as data:
        return TensorDataset(
            torch.tensor(data["x"] / 16).float().flatten(1), torch.tensor(data["y"])
        )
