"""The workload of a round with no training, whose tests are trivial."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fedjury.roles import workload
from fedjury.roles.workload import Example, Metric
from fedjury.scripts.benchmarks.portable.dummy_model import DummyModel

WORKLOADS = {"idle": f"{__name__}:Idle"}


class IdleSettings(workload.Settings, frozen=True):
    size: int = 250_000


class Idle(workload.Workload):
    Settings = IdleSettings
    metrics = (Metric("loss", 1024, 1024, False),)

    def model(self) -> torch.nn.Module:
        return DummyModel(self.settings.size)

    def read(self, path: Path) -> Iterator[Example]:
        return (Example(number / 100, number / 100, test=number % 2 == 0) for number in range(100))

    def loss(self, outputs: Any, y: torch.Tensor) -> torch.Tensor:
        return self.measure(outputs, y)[0].mean()

    def measure(self, outputs: Any, y: torch.Tensor) -> Sequence[torch.Tensor]:
        return [(outputs - y).square()]
