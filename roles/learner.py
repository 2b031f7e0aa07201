"""The interface for those who keep their own training loop and their own torch data sets."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset

from fedjury.protocol.errors import PermanentError
from fedjury.roles.data.examples import Reference
from fedjury.roles.data.items import fetch, hash_of
from fedjury.roles.workload import Example, Metric, Problem, Round, Settings, Workload

__all__ = ["Example", "Learner", "Metric", "Round", "Settings"]


class Learner(Workload):
    """Subclass this, and give `model`, `data` and `fit`; and `classes`, or `metrics` and `measure`.

    fedjury splits the data and tests the models, since the jury needs each example's result.
    """

    metrics: tuple[Metric, ...] = (
        Metric("accuracy", 1, 1, True),
        Metric("loss", 8 * 1024, 1024, False),
    )

    @abstractmethod
    def data(self, path: Path) -> Dataset[Any] | tuple[Dataset[Any], Dataset[Any]]:
        """A site's examples; or, if it has its own split, those to train and those to test on."""

    @abstractmethod
    def fit(self, model: Any, data: Dataset[Any], round: Round) -> Any:
        """Train the model, which holds the round's weights. It may yield after each epoch."""

    def example(self, item: Any) -> Example:
        """An item's input and target, and its patient as `group`."""
        if not (isinstance(item, tuple | list) and len(item) == 2):
            raise PermanentError(
                "the learner's items are not pairs of an input and a target; "
                "give it `example(item)`, which returns Example(x, y)"
            )
        return Example(*item)

    def infer(self, model: Any, inputs: Any) -> Any:
        """The outputs for a batch of inputs of one shape: the place for a sliding window."""
        return model(inputs)

    def evaluate(self, model: Any, data: Dataset[Any], round: Round) -> dict[str, Any]:
        """Your own figures of the round's model on the test items, for the site's log alone."""
        return {}

    def measure(self, outputs: Any, y: torch.Tensor) -> Sequence[torch.Tensor]:
        if not self.classes:
            raise PermanentError("give the learner its `classes`, or `metrics` and `measure`")
        loss = cross_entropy(outputs.float(), y, reduction="none")
        return (outputs.argmax(1) == y) & loss.isfinite(), loss

    def loss(self, outputs: Any, y: torch.Tensor) -> torch.Tensor:
        """The batch's mean of the metric named "loss", for a `fit` that wants it."""
        return self.measure(outputs, y)[[m.name for m in self.metrics].index("loss")].mean()

    def read(self, path: Path) -> Iterable[Example | Problem]:
        found = self.data(path)
        if isinstance(found, tuple):
            trained = list(self._described(found[0], f"{path}, training item", False))
            yield from trained
            patients = {item.group for item in trained if isinstance(item, Example)} - {""}
            for item in self._described(found[1], f"{path}, test item", True):
                twice = isinstance(item, Example) and item.group in patients
                text = "its patient is also among the training items; split by patient"
                yield Problem(item.where, text) if twice else item
        else:
            yield from self._described(found, f"{path}, item", None)

    def _described(self, data: Any, name: str, test: bool | None) -> Iterator[Example | Problem]:
        if not (hasattr(data, "__getitem__") and hasattr(data, "__len__")):
            raise PermanentError(
                f"the learner's `data` gave a {type(data).__name__}; "
                "return a Dataset with a length, or a pair of them"
            )
        for index in range(len(data)):
            reference = Reference(data, index, self.example)
            own = fetch(reference)
            where, identity = own.where or f"{name} {index}", hash_of(own.x)
            side = own.test if test is None else test
            # A random test item would blur every comparison, and drift to the training side.
            if side is not False and index < 32 and hash_of(fetch(reference, 1).x) != identity:
                raise PermanentError(
                    f"{where} is another each time it is read; augment in `fit`, or have `data` "
                    "return a training set and a test set, and augment only the first"
                )
            label = np.ravel(own.y).tolist() if self.classes else [0]
            if len(label) != 1 or label[0] not in range(len(self.classes) or 1):
                yield Problem(where, "its target is not the index of one of the `classes`")
            else:
                y, group = np.int64(label[0]), str(own.group)
                yield Example(reference, y, group, where, side, identity, hash_of(own.y))
