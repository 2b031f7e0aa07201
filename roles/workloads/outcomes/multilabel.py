"""The built-in multi-label classifier: it answers yes or no for each of several columns."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from msgspec import Meta
from torch.nn.functional import softplus

from fedjury.protocol.job import Metric
from fedjury.protocol.tensors import Array
from fedjury.roles.data.features import BLANK, FLAGS, UNKNOWN, look_up
from fedjury.roles.data.table import Block
from fedjury.roles.workloads.classifier.settings import MAX_CLASSES, OutcomeSettings
from fedjury.roles.workloads.outcomes.predictor import SCALE, Predictor


def flags(block: Block, column: str, spellings: Mapping[str, int] = FLAGS) -> Array:
    """1, 0, or NaN for a blank."""
    found = look_up(cells := block.text(column), spellings)
    if (unknown := found == UNKNOWN).any():
        # Beside a 2, a 1 may well mean no.
        unclear = cells.filter(unknown | cells.str.contains(r"^\d").to_numpy()).unique().sort()
        own = block.table.own(column).values | dict.fromkeys(unclear[:8], "VALUE")
        remedy = f'{block.table.advice(column, values=own)}, with "yes" or "no" for each VALUE'
        block.blame(unknown, column, f"is neither yes nor no; mend it, or {remedy}")
    return np.where(found <= BLANK, np.nan, found)


class MultiLabelSettings(OutcomeSettings, frozen=True):
    HAS_SCALE: ClassVar[bool] = False
    labels: Annotated[tuple[str, ...], Meta(max_length=MAX_CLASSES)] = ()
    blank: Literal["", "no", "unknown"] = ""
    """What an empty cell of theirs means. Both habits are common, so neither is assumed."""

    @property
    def outcomes(self) -> tuple[str, ...]:
        return self.labels

    def targets(self, block: Block) -> Array:
        y = np.stack([flags(block, column) for column in self.labels], 1)
        for column, own in zip(self.labels, y.T, strict=True):
            advice = 'is empty; fill it in, or set blank = "no" or "unknown" in the job'
            block.blame(np.isnan(own) & (not self.blank), column, advice)
        return np.where(np.isnan(y), 0 if self.blank == "no" else -1, y)


class MultiLabel(Predictor):
    Settings = MultiLabelSettings

    def __init__(self, settings: MultiLabelSettings) -> None:
        super().__init__(settings, "the `labels` to predict")
        self.outputs = len(settings.labels)
        self.metrics = (
            Metric("accuracy", SCALE, SCALE, True),
            Metric("loss", 4 * SCALE, SCALE, False),
        )

    def measure(self, outputs: torch.Tensor, y: torch.Tensor) -> Sequence[torch.Tensor]:
        """Means over the labels that are known."""
        known, margins = y >= 0, outputs * (2 * y - 1)
        weights = known / known.sum(1, keepdim=True).clamp(min=1)
        right = ((outputs > 0) == (y > 0)) & outputs.isfinite()
        return (right * weights).sum(1), (softplus(-margins) * weights).sum(1)

    def answers(self, outputs: torch.Tensor) -> dict[str, Sequence[str | float]]:
        columns = zip(self.settings.labels, outputs.float().sigmoid().T.tolist(), strict=True)
        return {f"p({name})": column for name, column in columns}

    def preprocessing(self) -> dict[str, Any]:
        return super().preprocessing() | {"labels": self.settings.labels}
