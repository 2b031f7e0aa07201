"""What the regressor, the multi-label classifier and the survival model share."""

from typing import Any

import torch
from msgspec.structs import replace

from fedjury.protocol.errors import PermanentError
from fedjury.roles.data.labels import column_key
from fedjury.roles.workloads.classifier.settings import OutcomeSettings
from fedjury.roles.workloads.classifier.workload import Classifier

SCALE = 1024


class Predictor(Classifier):
    """`measure` gives the loss last."""

    settings: Any

    def __init__(self, settings: OutcomeSettings, needs: str) -> None:
        names = settings.outcomes
        if not (names and all(names)) or len(set(map(column_key, names))) < len(names):
            raise PermanentError(f"the job's settings must name {needs}, each column once")
        if settings.classes or settings.balance:
            raise PermanentError("`classes` and `balance` are for the classifier; leave them out")
        super().__init__(replace(settings, label=names[0]))  # The table is found by its label.
        self.outputs = 1

    def loss(self, outputs: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return self.measure(outputs, y)[-1].mean()
