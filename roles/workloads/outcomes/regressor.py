"""The built-in regressor: it predicts one number."""

from collections.abc import Sequence
from typing import Any

import torch

from fedjury.protocol.job import Metric
from fedjury.roles.workloads.classifier.settings import OutcomeSettings
from fedjury.roles.workloads.outcomes.predictor import SCALE, Predictor

FAR = 4
"""Spreads. A larger error counts as this one, and pulls no harder in training."""
MOST = 2**20


class Regressor(Predictor):
    """The model's output is the label less its center, in spreads."""

    Settings = OutcomeSettings

    def __init__(self, settings: OutcomeSettings) -> None:
        super().__init__(settings, "the `label` to predict")
        self._middle, self._width = settings.label_center or 0.0, settings.label_spread or 1.0
        # A metric's integers can express only so large or so small a unit.
        natural = SCALE / MOST <= self._width <= MOST / FAR
        self._unit = self._width if natural else 1.0
        scale = max(1, round(SCALE / self._unit))
        ceiling = round(FAR * self._unit * scale)
        self.metrics = (
            Metric("error" if natural else "error_in_spreads", ceiling, scale, False),
            Metric("loss", FAR**2 // 2 * SCALE, SCALE, False),
        )

    def measure(self, outputs: torch.Tensor, y: torch.Tensor) -> Sequence[torch.Tensor]:
        error = (outputs[:, 0] - (y[:, 0] - self._middle) / self._width).abs()
        near = error.clamp(max=FAR)
        return error * self._unit, near * (error - near / 2)  # Huber's loss.

    def answers(self, outputs: torch.Tensor) -> dict[str, Sequence[str | float]]:
        return {"prediction": [self._middle + self._width * z for z in outputs[:, 0].tolist()]}

    def preprocessing(self) -> dict[str, Any]:
        return super().preprocessing() | {"prediction": f"{self._middle} + {self._width} * output"}
