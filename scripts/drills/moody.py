"""A workload for the digits that reads or trains only while no file beside its data forbids it."""

import time
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

import numpy as np
from torch import Tensor, nn

from fedjury.roles import workload
from fedjury.roles.loop import Round


def _sleep_while(flag: Path) -> None:
    while flag.exists():
        time.sleep(0.2)


class Moody(workload.Workload):
    class Settings(workload.Settings, frozen=True):
        seconds: float = 0
        """That each round's training takes at least."""

    metrics = (workload.Metric("loss", ceiling=8000, scale=1000, higher_is_better=False),)
    data: ClassVar[Path]

    def model(self) -> nn.Module:
        return nn.Linear(64, 10)

    def read(self, path: Path) -> Iterator[workload.Example]:
        Moody.data = path
        _sleep_while(path.with_suffix(".reading"))
        with np.load(path) as data:
            for x, y in zip(data["x"], data["y"], strict=True):
                yield workload.Example(np.ravel(x).astype(np.float32) / 16, y)

    def loss(self, outputs: Tensor, y: Tensor) -> Tensor:
        return nn.functional.cross_entropy(outputs, y)

    def measure(self, outputs: Tensor, y: Tensor) -> list[Tensor]:
        return [nn.functional.cross_entropy(outputs, y, reduction="none")]

    def start_round(self, round: Round) -> None:
        time.sleep(self.settings.seconds)
        _sleep_while(self.data.with_suffix(".hang"))
