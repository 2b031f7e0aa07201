"""The workload interface: a model, its loss and metrics, and a reader for a site's data."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch

from fedjury.protocol.job import Metric
from fedjury.protocol.tensors import Array
from fedjury.roles.data.examples import Example
from fedjury.roles.data.problems import Problem
from fedjury.roles.loop import Round
from fedjury.roles.optimizers import SGD, AdamW, Optimizer
from fedjury.roles.settings import Settings

__all__ = ["Example", "Metric", "Problem", "Round", "Settings", "Workload"]


class Workload(ABC):
    """Subclass this, and give `metrics`, `model`, `read`, `loss` and `measure`."""

    Settings: ClassVar[type[Settings]] = Settings
    metrics: tuple[Metric, ...]
    """One of them should be named "loss": it is what updates are judged by."""
    classes: tuple[str, ...] = ()
    """If `y` is a class's index, their names. The outputs are then taken for logits."""
    wants_class_counts: bool = False
    """Whether `with_class_counts` needs them."""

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

    @classmethod
    def defaults(cls, settings: Any, given: Collection[str], private: bool) -> dict[str, Any]:
        """For a new job: values for settings that are not `given`, to suit the completed ones."""
        return {}

    def start_round(self, round: Round) -> None:  # noqa: B027
        """Called before each round's training: the place for a schedule."""

    def inputs(self, x: torch.Tensor) -> torch.Tensor:
        """Turn a batch, as read, into the model's input. Put random augmentation in `backward`."""
        return x

    def backward(self, model: torch.nn.Module, inputs: torch.Tensor, y: torch.Tensor) -> None:
        """The training step, up to the gradients."""
        torch.autograd.backward(self.loss(model(inputs), y))

    def optimizer(self, parameters: Sequence[torch.Tensor]) -> Optimizer:
        """Made afresh each round, unless the job is private. Any of torch.optim's will do."""
        return (SGD if self.settings.optimizer == "sgd" else AdamW)(parameters, self.settings)

    def sampling(self, y: Array) -> Array | None:
        """Each training example's relative chance of being drawn; None to use each once."""
        return None

    def with_class_counts(self, counts: Sequence[int]) -> "Workload":
        """This workload, told each class's count: the pooled one to train, the site's to test."""
        return self

    def unlabelled(self, path: Path) -> Iterable[Example | Problem]:
        """Yield inputs to predict from. Their `y` is not used."""
        return self.read(path)

    def answers(self, outputs: Any) -> dict[str, Sequence[str | float]]:
        """A batch of predictions, as columns of a table."""
        columns = outputs.reshape(len(outputs), -1).T.tolist()
        named = self._by_class(outputs) if outputs.shape[1:] == (len(self.classes),) else {}
        return named | {f"output {number}": column for number, column in enumerate(columns)}

    def _by_class(self, logits: torch.Tensor) -> dict[str, Sequence[str | float]]:
        probabilities = logits.float().softmax(1)
        best = [self.classes[index] for index in probabilities.argmax(1).tolist()]
        columns = zip(self.classes, probabilities.T.tolist(), strict=True)
        return {"prediction": best} | {f"p({name})": column for name, column in columns}

    def notes(self, path: Path, x: Array) -> Sequence[str]:
        """What `fedjury check` should tell an operator about how the data was read."""
        return ()

    def preprocessing(self) -> dict[str, Any]:
        """What `read` and `inputs` do to an example, for those who use an exported model."""
        return {}
