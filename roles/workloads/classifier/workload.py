"""The built-in classifier, which needs no code."""

import math
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Metric
from fedjury.protocol.tensors import Array
from fedjury.roles.data.census import Census
from fedjury.roles.data.features import places
from fedjury.roles.data.labels import label_key
from fedjury.roles.data.scaling import LIMIT
from fedjury.roles.workload import Example, Problem, Workload
from fedjury.roles.workloads.classifier import completion, networks, reading
from fedjury.roles.workloads.classifier.sampler import class_weights, loss_weights
from fedjury.roles.workloads.classifier.settings import ClassifierSettings

LOSS_SCALE = 1024
BALANCED_HEADROOM = 4
"""How much higher the loss is clipped when rare classes count for more."""
DEFAULT_TRAINING: dict[str, Any] = {"optimizer": "sgd", "learning_rate": 0.03}


def _check(settings: ClassifierSettings) -> None:
    if settings.lora and not settings.model.startswith("hf:"):
        raise FedjuryError('`lora` is for model = "hf:NAME"; leave it out')
    names, known = settings.class_names, places(settings.class_names)
    if len(set(names)) < len(names):
        raise FedjuryError("two of the job's `classes` have the same name; remove one")
    counted = [known.get(name, known.get(label_key(name), -1)) for name in settings.class_counts]
    if names and counted and sorted(counted) != list(range(len(names))):
        raise FedjuryError(
            "`class_counts` must give a count for each of the job's classes; mend it"
        )
    features = settings.shape[0] if len(settings.shape) == 1 else 1
    for values in (settings.center, settings.spread):
        fitting = not settings.shape or len(values) in (0, 1, features)
        if not fitting or not all(map(math.isfinite, values)):
            raise FedjuryError(
                "`center` and `spread` must each hold one number, or one for each of a table's "
                "inputs; mend them or leave them out"
            )


class Classifier(Workload):
    Settings = ClassifierSettings
    settings: ClassifierSettings
    device = torch.device("cpu")
    """The site's, for what reading computes."""

    def __init__(self, settings: ClassifierSettings) -> None:
        _check(settings)
        super().__init__(settings)
        self.classes = settings.class_names
        self.outputs = len(self.classes)
        self.wants_class_counts = settings.wants_class_counts
        # Well above the loss of a guess, so that a confident mistake still costs more.
        ceiling = max(8, math.ceil(math.log(len(self.classes) or 1)) + 3)
        ceiling *= BALANCED_HEADROOM if settings.balance else 1
        self.metrics = (
            Metric("accuracy", 1, 1, True),
            Metric("loss", ceiling * LOSS_SCALE, LOSS_SCALE, False),
        )
        self._center, self._spread = torch.tensor(settings.center), torch.tensor(settings.spread)

    def complete(self, path: Path) -> ClassifierSettings:
        return self.filled_in(path)

    def filled_in(self, path: Path | None, census: Census | None = None) -> ClassifierSettings:
        return completion.complete(self.settings, path, census)

    @classmethod
    def defaults(
        cls, settings: ClassifierSettings, given: Collection[str], private: bool
    ) -> dict[str, Any]:
        images = len(settings.shape) == 3
        if private and "hidden" not in given:
            # The more that is trained, the more noise there is in the model.
            model = "wavelets" if images and min(settings.shape[1:]) >= 4 else "linear"
        else:
            model = "cnn" if images and min(settings.shape[1:]) >= 16 else "mlp"
        # Adam's steps are all of one size, so those of sites with different classes cancel.
        sgd = {} if {"optimizer", "learning_rate"} & {*given} else DEFAULT_TRAINING
        return {"model": settings.model or model} | sgd

    def model(self) -> torch.nn.Module:
        name, shape, classes = self.settings.model, self.settings.shape, self.outputs
        if name == "linear":
            return networks.linear(shape, classes)
        if name == "wavelets":
            return networks.wavelets(shape, classes)
        if name == "mlp":
            return networks.mlp(shape, self.settings.hidden, classes)
        if name == "cnn":
            return networks.cnn(shape, classes)
        if name.startswith("timm:"):
            return networks.from_timm(name.removeprefix("timm:"), shape, classes)
        raise FedjuryError(
            f'there is no model {name!r}; choose "linear", "wavelets", "mlp", "cnn", '
            '"timm:NAME" or "hf:NAME"'
        )

    def read(self, path: Path) -> Iterable[Example | Problem]:
        return reading.examples(self.settings, path)

    def unlabelled(self, path: Path) -> Iterable[Example | Problem]:
        return reading.unlabelled(self.settings, path)

    def notes(self, path: Path, x: Array) -> Sequence[str]:
        return list(reading.notes(self.settings, path, x))

    def inputs(self, x: torch.Tensor) -> torch.Tensor:
        scaled = (x.float() - self._center.to(x.device)).div_(self._spread.to(x.device))
        return scaled.nan_to_num_(0.0).clamp(-LIMIT, LIMIT)

    def loss(self, outputs: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return _cross_entropy(outputs, y).mean()

    def backward(self, model: torch.nn.Module, inputs: torch.Tensor, y: torch.Tensor) -> None:
        if self.settings.model == "cnn":
            # torch's pooling is faster with the channels last, and the layers keep that order.
            inputs = inputs.clone(memory_format=torch.channels_last)
        super().backward(model, inputs, y)

    def measure(self, outputs: torch.Tensor, y: torch.Tensor) -> Sequence[torch.Tensor]:
        loss = _cross_entropy(outputs.float(), y)
        correct = (outputs.argmax(1) == y) & loss.isfinite()
        if self.settings.balance:
            # The loss that the sampler minimises. By the plain one, a fair update would look bad.
            loss *= torch.tensor(loss_weights(self._counts()), dtype=loss.dtype, device=y.device)[y]
        return correct, loss

    def _counts(self) -> list[int]:
        counts = self.settings.class_counts
        loose = {label_key(name): count for name, count in counts.items()}
        return [counts.get(name, loose.get(label_key(name), 1)) for name in self.classes]

    def sampling(self, y: Array) -> Array | None:
        return class_weights(self._counts())[y] if self.settings.balance else None

    def with_class_counts(self, counts: Sequence[int]) -> "Classifier":
        if not self.wants_class_counts:
            return self
        if len(counts) != len(self.classes):
            raise FedjuryError(
                "the fair sampler has no class counts, which are pooled only among three or more "
                "sites; give `class_counts` in the job"
            )
        return type(self)(
            replace(self.settings, class_counts=dict(zip(self.classes, counts, strict=True)))
        )

    def answers(self, outputs: torch.Tensor) -> dict[str, Sequence[str | float]]:
        return self._by_class(outputs)

    def preprocessing(self) -> dict[str, Any]:
        settings = self.settings
        steps: dict[str, Any] = {
            "shape": settings.shape,
            "center": settings.center,
            "spread": settings.spread,
            "formula": f"clip((x - center) / spread, -{LIMIT:g}, {LIMIT:g}); 0 if x is missing",
        }
        if settings.columns:
            steps["features"] = reading.feature_map(settings).names
            if settings.dictionary:
                steps["dictionary"] = msgspec.to_builtins(settings.dictionary)
        elif len(settings.shape) == 3:
            steps["image"] = (
                "for files: upright by EXIF, on white, grey or RGB from 0 to 255 "
                f"(16-bit images are white at {2 ** (settings.bits or 16) - 1}), "
                "resized to the shape by Pillow's bilinear filter, channels first"
            )
        return steps


def _cross_entropy(logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """For each example. Under `torch.vmap`, torch's own runs in Python and imports sympy."""
    return -logits.log_softmax(1).gather(1, y.unsqueeze(1)).squeeze(1)
