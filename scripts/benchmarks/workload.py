"""The workload of a round with no training or testing."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from fedjury.roles import workload
from fedjury.roles.workload import Example, Metric
from fedjury.scripts.benchmarks.portable.dummy_model import DummyModel


class IdleSettings(workload.Settings, frozen=True):
    size: int = 250_000


class Idle(workload.Workload):
    Settings = IdleSettings
    metrics = (Metric("loss", 1, 1, False),)

    def model(self) -> torch.nn.Module:
        return DummyModel(self.settings.size)

    def read(self, path: Path) -> Iterator[Example]:
        yield Example(0.0, 0.0, test=False)  # An update from no examples would be refused.

    def loss(self, outputs: Any, y: torch.Tensor) -> torch.Tensor:
        raise AssertionError("this workload is for jobs with epochs = 0")

    def measure(self, outputs: Any, y: torch.Tensor) -> Sequence[torch.Tensor]:
        raise AssertionError("this workload is for jobs with testing = false")
