"""Small classifiers on flat parameter vectors."""

import math
from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from fedjury.protocol.job import Metric
from fedjury.scripts.judging.corpus import Features, Labels

METRICS = (Metric("accuracy", 1, 1, True), Metric("loss", 8 * 1024, 1024, False))
BATCH = 32

Scores = NDArray[np.uint16]


def scores(logits: Features, labels: Labels) -> Scores:
    """Each example's part of each of `METRICS`."""
    logits = logits - logits.max(axis=0)
    own = logits[labels, np.arange(len(labels))]
    loss = np.log(np.exp(np.maximum(logits, -30)).sum(axis=0)) - own
    loss = np.minimum(np.nan_to_num(loss, nan=np.inf), METRICS[1].ceiling / METRICS[1].scale)
    return np.stack([own == 0, np.rint(loss * METRICS[1].scale)], axis=1).astype(np.uint16)


class Network(ABC):
    def __init__(self, *layers: tuple[int, ...]) -> None:
        """Each layer is the shape of its weights, outputs first. Each has a bias too."""
        self._layers = layers
        self._shapes = [shape for layer in layers for shape in (layer, layer[:1])]

    @abstractmethod
    def logits(self, model: Features, features: Features) -> Features:
        """By class and example."""

    @abstractmethod
    def train(
        self, base: Features, features: Features, labels: Labels, order: Labels, rate: float
    ) -> Features:
        """Stochastic gradient descent over the examples in `order`."""

    def tensors(self, model: Features) -> list[Features]:
        """Views of the weights and biases."""
        parts = np.split(model, np.cumsum([math.prod(shape) for shape in self._shapes])[:-1])
        return [part.reshape(shape) for part, shape in zip(parts, self._shapes, strict=True)]

    def start(self, rng: np.random.Generator) -> Features:
        parts = [
            rng.uniform(-1, 1, math.prod(layer) + layer[0]) / math.sqrt(math.prod(layer[1:]))
            for layer in self._layers
        ]
        return np.concatenate(parts).astype(np.float32)

    def perturb(self, model: Features, noise: float, key: bytes) -> Features:
        rng = np.random.default_rng(int.from_bytes(key))
        probe = model.copy()
        for tensor in self.tensors(probe):
            tensor += noise * np.sqrt(np.mean(tensor**2)) * rng.standard_normal(tensor.shape)
        return probe


class Perceptron(Network):
    """One hidden layer. Plain numpy is fastest at this size."""

    def __init__(self, inputs: int, classes: int) -> None:
        super().__init__((64, inputs), (classes, 64))

    def logits(self, model: Features, features: Features) -> Features:
        first, first_bias, second, second_bias = self.tensors(model)
        hidden = np.maximum(features @ first.T + first_bias, 0)
        return np.asarray(second @ hidden.T + second_bias[:, None])

    def train(
        self, base: Features, features: Features, labels: Labels, order: Labels, rate: float
    ) -> Features:
        model = base.copy()
        first, first_bias, second, second_bias = self.tensors(model)
        for start in range(0, len(order), BATCH):
            batch = order[start : start + BATCH]
            inputs = features[batch]
            hidden = np.maximum(inputs @ first.T + first_bias, 0)
            logits = hidden @ second.T + second_bias
            error = np.exp(logits - logits.max(axis=1, keepdims=True))
            error /= error.sum(axis=1, keepdims=True)
            error[np.arange(len(batch)), labels[batch]] -= 1
            error *= rate / BATCH
            back = (error @ second) * (hidden > 0)
            second -= error.T @ hidden
            second_bias -= error.sum(axis=0)
            first -= back.T @ inputs
            first_bias -= back.sum(axis=0)
        return model
