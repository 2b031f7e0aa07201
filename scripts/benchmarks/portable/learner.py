"""A client's work, in Flower and in FLARE."""

from functools import cached_property

import numpy as np
import torch
from torch.utils.data import DataLoader, TensorDataset

from .dummy_model import DummyModel
from .lenet import TEST_BATCH, Batches, evaluate, lenet
from .run_config import Weights, read_config


class Learner:
    def __init__(self, site: int) -> None:
        self._site, self._config = site, read_config()
        size = self._config.dummy_bytes
        self._model = DummyModel(size) if size else lenet(self._config.tuned)

    def fit(self, weights: Weights) -> tuple[Weights, int]:
        self._load(weights)
        examples = 1 if self._config.dummy_bytes else self._train()
        return [values.numpy() for values in self._model.state_dict().values()], examples

    def test(self, weights: Weights) -> tuple[float, int, float]:
        """The mean loss, the examples and the accuracy."""
        self._load(weights)
        x, y = self._testing
        if self._config.tuned:
            batches: Batches = zip(
                torch.split(x, TEST_BATCH), torch.split(y, TEST_BATCH), strict=True
            )
        else:
            batches = DataLoader(TensorDataset(x, y), TEST_BATCH)
        correct, loss = evaluate(self._model, batches)
        return loss / len(y), len(y), correct / len(y)

    def _load(self, weights: Weights) -> None:
        # Copied straight in: a state dict of fresh tensors would cost Flower one more copy.
        for parameter, values in zip(self._model.parameters(), weights, strict=True):
            parameter.detach().numpy()[...] = values

    def _train(self) -> int:
        model, settings, (x, y) = self._model, self._config.settings, self._training
        if self._config.tuned:
            batches: Batches = (
                (x[rows].clone(memory_format=torch.channels_last), y[rows])
                for rows in torch.split(torch.randperm(len(y)), settings["batch_size"])
            )
        else:
            batches = DataLoader(TensorDataset(x, y), settings["batch_size"], shuffle=True)
        optimizer = torch.optim.SGD(
            model.parameters(), settings["learning_rate"], settings["momentum"]
        )
        model.train()
        for inputs, labels in batches:
            optimizer.zero_grad()
            torch.autograd.backward(torch.nn.functional.cross_entropy(model(inputs), labels))
            optimizer.step()
        return len(y)

    @cached_property
    def _training(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._read("x", "y")

    @cached_property
    def _testing(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self._read("x_test", "y_test")

    def _read(self, x: str, y: str) -> tuple[torch.Tensor, torch.Tensor]:
        [center], [spread] = self._config.settings["center"], self._config.settings["spread"]
        with np.load(self._config.data[self._site]) as arrays:
            images = torch.from_numpy(arrays[x]).float()[:, None]
            return (images - center) / spread, torch.from_numpy(arrays[y]).long()
