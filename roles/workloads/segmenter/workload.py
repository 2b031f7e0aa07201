"""The built-in segmenter: a learner that trains a U-Net on patches."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import torch
from msgspec import Meta
from msgspec.structs import replace
from torch.nn.functional import cross_entropy

from fedjury.roles.data import images
from fedjury.roles.data.examples import Reference
from fedjury.roles.learner import Example, Learner, Metric, Round, Settings
from fedjury.roles.workload import Problem
from fedjury.roles.workloads.segmenter.pairs import Pairs, read_image
from fedjury.roles.workloads.segmenter.unet import UNet

TILE = 128


class SegmenterSettings(Settings, frozen=True):
    batch_size: Annotated[int, Meta(ge=1, le=1024)] = 2
    regions: Annotated[dict[str, Annotated[int, Meta(ge=1)]], Meta(max_length=255)] = {}
    """Each one's value in the masks. Without any, all that is not 0 is one region."""
    window: tuple[float, float] | None = None
    width: Annotated[int, Meta(ge=1, le=256)] = 8
    patch: Annotated[int, Meta(ge=8, le=4096)] = 64
    dimensions: Literal[0, 2, 3] = 0

    def __post_init__(self) -> None:
        if self.window and not self.window[0] < self.window[1]:
            raise ValueError("`window` must rise")
        if len(set(self.regions.values())) < len(self.regions):
            raise ValueError("two of the `regions` have the same value")


def _dice(found: Iterable[torch.Tensor], y: torch.Tensor) -> torch.Tensor:
    """For each example, the mean over the regions. One that is rightly absent scores 1."""
    each = []
    for region, own in enumerate(found, 1):  # In turn, since a volume is large.
        own, truth = own.flatten(1), y.flatten(1) == region
        each.append((2 * (own * truth).sum(1) + 1e-3) / (own.sum(1) + truth.sum(1) + 1e-3))
    return torch.stack(each).mean(0)


class Segmenter(Learner):
    Settings = SegmenterSettings
    settings: SegmenterSettings
    metrics = (Metric("dice", 1000, 1000, True), Metric("loss", 3000, 1000, False))

    @property
    def region_names(self) -> list[str]:
        return sorted(self.settings.regions, key=self.settings.regions.__getitem__) or [
            "foreground"
        ]

    def complete(self, path: Path) -> SegmenterSettings:
        if self.settings.dimensions or not len(pairs := self.data(path)):
            return self.settings
        return replace(self.settings, dimensions=pairs[0].y.ndim)

    def model(self) -> UNet:
        return UNet(self.settings.dimensions, self.settings.width, 1 + len(self.region_names))

    def data(self, path: Path) -> Pairs:
        regions = {
            name: self.settings.regions[name] for name in self.region_names if self.settings.regions
        }
        return Pairs(path, replace(self.settings, regions=regions))

    def example(self, item: Example) -> Example:
        return item

    def _patch(self, example: Example) -> tuple[torch.Tensor, torch.Tensor]:
        """Every other one is centred in a region, since those are often small."""
        x, y, side = example.x, example.y, self.settings.patch
        inside = np.flatnonzero(y) if np.random.random() < 0.5 else ()
        middle = np.random.choice(inside) if len(inside) else np.random.randint(y.size)
        starts = (np.array(np.unravel_index(middle, y.shape)) - side // 2).tolist()
        starts = [max(0, min(at, size - side)) for at, size in zip(starts, y.shape, strict=True)]
        part = (..., *(slice(at, at + side) for at in starts))
        return torch.tensor(x[part].copy())[None], torch.tensor(y[part].copy())[None]

    def fit(self, model: UNet, data: Any, round: Round) -> None:
        optimizer = self.optimizer([p for p in model.parameters() if p.requires_grad])
        device, size = model.head.weight.device, self.settings.batch_size
        for _ in range(self.settings.epochs):
            for batch in torch.split(torch.randperm(len(data)), size):
                model.zero_grad()
                for index in batch.tolist():  # One by one, as a small image gives a small patch.
                    x, y = (own.to(device) for own in self._patch(data[index]))
                    torch.autograd.backward(self.loss(model(x), y) / len(batch))
                optimizer.step()

    def infer(self, model: UNet, inputs: torch.Tensor) -> torch.Tensor:
        return model.tiled(inputs, TILE)

    def measure(self, outputs: torch.Tensor, y: torch.Tensor) -> Sequence[torch.Tensor]:
        best = outputs.max(1).indices
        found = (best == region for region in range(1, outputs.shape[1]))
        entropy = cross_entropy(outputs, y.long(), reduction="none").flatten(1).mean(1)
        return _dice(found, y), entropy + 1 - _dice(outputs.softmax(1).unbind(1)[1:], y)

    def unlabelled(self, path: Path) -> Iterable[Example | Problem]:
        for file in images.images_under(path):
            x = read_image(file, self.settings.window)
            if x.ndim - 1 == self.settings.dimensions:
                yield Example(Reference([Example(x, 0)], 0, self.example), 0, where=str(file))
            else:
                yield Problem(str(file), f"it is not in {self.settings.dimensions} dimensions")

    def preprocessing(self) -> dict[str, Any]:
        return {"regions": self.region_names, "window": self.settings.window}

    def answers(self, outputs: torch.Tensor) -> dict[str, Sequence[str | float]]:
        masks = outputs.argmax(1).flatten(1).cpu().numpy()
        columns: dict[str, Sequence[str | float]] = {
            "shape": [" ".join(map(str, outputs.shape[2:]))] * len(masks)
        }
        for value, name in enumerate(self.region_names, 1):
            edges = (np.flatnonzero(np.diff(own, prepend=0, append=0)) for own in masks == value)
            columns[f"size({name})"] = (masks == value).sum(1).tolist()
            columns[f"runs({name})"] = [" ".join(map(str, own)) for own in edges]
        return columns
