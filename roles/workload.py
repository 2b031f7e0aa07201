"""The workload interface: a model, its loss and metrics, and a reader for a site's data."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import torch
from msgspec import Meta

from fedjury.protocol.codec import Count, Value
from fedjury.protocol.job import Metric
from fedjury.protocol.tensors import Array
from fedjury.roles.data.examples import Example, Problem
from fedjury.roles.learning.optimizers import SGD, Adam, Optimizer

__all__ = ["Example", "Metric", "Problem", "Settings", "Workload"]


class Settings(Value, frozen=True):
    """What a job may set for any workload. Subclass it to add your own; give each a default."""

    epochs: Annotated[int, Meta(ge=0, le=1000)] = 3
    batch_size: Annotated[int, Meta(ge=1, le=1 << 20)] = 32
    optimizer: Literal["adam", "sgd"] = "adam"
    learning_rate: Annotated[float, Meta(gt=0, le=100)] = 0.003
    momentum: Annotated[float, Meta(ge=0, lt=1)] = 0.9
    """For SGD."""
    weight_decay: Annotated[float, Meta(ge=0, le=1)] = 0.0
    proximal: Annotated[float, Meta(ge=0, le=1e6)] = 0.0
    """FedProx's mu: how hard training is pulled back to the round's starting model."""
    frozen: tuple[str, ...] = ()
    """Patterns, such as "features.*", for tensors that keep their starting values."""
    local: tuple[str, ...] = ()
    """Patterns for tensors that each site trains for itself."""
    test_fraction: Annotated[float, Meta(ge=0, le=1)] = 0.2
    final_fraction: Annotated[float, Meta(ge=0, le=1)] = 0.0
    """Kept from training and from every round's tests, for the final figure alone."""
    min_test_examples: Annotated[int, Meta(ge=1)] = 10
    max_test_examples: Count = 0
    """The most examples that a site tests a model on; 0 for all."""


class Workload(ABC):
    """Subclass this, and give `metrics`, `model`, `read`, `loss` and `measure`."""

    Settings: ClassVar[type[Settings]] = Settings
    metrics: tuple[Metric, ...]
    """One of them should be named "loss": it is what updates are judged by."""
    classes: tuple[str, ...] = ()
    """If `y` is a class's index, their names."""

    def __init__(self, settings: Any) -> None:
        self.settings = settings

    @abstractmethod
    def model(self) -> torch.nn.Module:
        """A fresh model. torch is seeded beforehand."""

    @abstractmethod
    def read(self, path: Path) -> Iterable[Example | Problem]:
        """Yield a site's examples one by one; they need not fit in memory."""

    @abstractmethod
    def loss(self, outputs: Any, y: torch.Tensor) -> torch.Tensor:
        """The number that training minimises, for one batch."""

    @abstractmethod
    def measure(self, outputs: Any, y: torch.Tensor) -> Sequence[torch.Tensor]:
        """For each metric, one value per example. They are clipped and rounded afterwards."""

    def complete(self, path: Path) -> Any:
        """The settings, with blanks filled in from the submitter's data. Every site sees them."""
        return self.settings

    def inputs(self, x: torch.Tensor) -> torch.Tensor:
        """Turn a batch, as read, into the model's input. Put random augmentation in `backward`."""
        return x

    def backward(self, model: torch.nn.Module, inputs: torch.Tensor, y: torch.Tensor) -> None:
        """The training step, up to the gradients."""
        torch.autograd.backward(self.loss(model(inputs), y))

    def optimizer(self, parameters: Sequence[torch.Tensor]) -> Optimizer:
        """Made afresh each round. Any of torch.optim's will do."""
        settings = self.settings
        if settings.optimizer == "sgd":
            return SGD(parameters, settings.learning_rate, settings.momentum, settings.weight_decay)
        return Adam(parameters, settings.learning_rate, settings.weight_decay)

    def sampling(self, y: Array) -> Array | None:
        """Each training example's relative chance of being drawn; None to use each once."""
        return None
