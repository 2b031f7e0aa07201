"""The built-in classifier, which needs no code."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import torch
from msgspec import Meta
from msgspec.structs import replace

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Metric
from fedjury.roles.classifier import networks
from fedjury.roles.data.arrays import read_arrays
from fedjury.roles.data.examples import DataError, Example, Problem
from fedjury.roles.data.labels import distinct, label_key
from fedjury.roles.data.scaling import LIMIT, Moments
from fedjury.roles.workload import Settings, Workload

MAX_CLASSES = 10_000
LOSS_SCALE = 1024
Size = Annotated[int, Meta(ge=1, le=1 << 24)]


class ClassifierSettings(Settings, frozen=True):
    model: str = "mlp"
    hidden: Annotated[tuple[Size, ...], Meta(max_length=64)] = (256,)
    classes: Annotated[int, Meta(ge=2, le=MAX_CLASSES)] | tuple[str | int, ...] = ()
    """Their names; or their number, if they are named 0, 1, 2 and so on."""
    shape: tuple[Size, ...] = ()
    center: tuple[float, ...] = ()
    spread: tuple[Annotated[float, Meta(gt=0)], ...] = ()


class Classifier(Workload):
    Settings = ClassifierSettings
    settings: ClassifierSettings

    def __init__(self, settings: ClassifierSettings) -> None:
        super().__init__(settings)
        named = range(settings.classes) if isinstance(settings.classes, int) else settings.classes
        self.classes = tuple(map(str, named))
        # Well above the loss of a guess, so that a confident mistake still costs more.
        ceiling = max(8, math.ceil(math.log(len(self.classes) or 1)) + 3)
        self.metrics = (
            Metric("accuracy", 1, 1, True),
            Metric("loss", ceiling * LOSS_SCALE, LOSS_SCALE, False),
        )
        self._center, self._spread = torch.tensor(settings.center), torch.tensor(settings.spread)

    def complete(self, path: Path) -> ClassifierSettings:
        settings = self.settings
        if self.classes and settings.shape and settings.center and settings.spread:
            return settings
        labels, moments, shape = set(), Moments(), settings.shape
        for example in read_arrays(path):
            if isinstance(example, Problem):
                raise DataError([example])
            labels.add(example.y)
            moments.add(example.x)
            shape = shape or example.x.shape
        center, spread = moments.scaling()
        return replace(
            settings,
            classes=self.classes or distinct(labels),
            shape=shape,
            center=settings.center or center,
            spread=settings.spread or spread,
        )

    def model(self) -> torch.nn.Module:
        settings = self.settings
        if settings.model == "mlp":
            return networks.mlp(settings.shape, settings.hidden, len(self.classes))
        if settings.model == "cnn":
            return networks.cnn(settings.shape, len(self.classes))
        raise FedjuryError(f'there is no model {settings.model!r}; choose "mlp" or "cnn"')

    def read(self, path: Path) -> Iterator[Example | Problem]:
        index = {label_key(name): np.int64(k) for k, name in enumerate(self.classes)}
        for example in read_arrays(path):
            if isinstance(example, Problem):
                yield example
            elif label_key(example.y) not in index:
                yield Problem(example.where, f"the job has no class {example.y!r}; add it")
            else:
                yield example._replace(y=index[label_key(example.y)])

    def inputs(self, x: torch.Tensor) -> torch.Tensor:
        scaled = (x.float() - self._center.to(x.device)).div_(self._spread.to(x.device))
        return scaled.nan_to_num_(0.0).clamp_(-LIMIT, LIMIT)

    def loss(self, outputs: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(outputs, y)

    def measure(self, outputs: torch.Tensor, y: torch.Tensor) -> Sequence[torch.Tensor]:
        loss = torch.nn.functional.cross_entropy(outputs.float(), y, reduction="none")
        return (outputs.argmax(1) == y) & loss.isfinite(), loss
