"""The built-in survival model: proportional hazards in discrete time (Cox 1972, section 6).

Unlike Cox's partial likelihood, its loss is each patient's own, so it adds up over sites and can
be clipped for privacy.
"""

import re
from collections import OrderedDict
from collections.abc import Collection, Sequence
from typing import Annotated, Any, Literal

import numpy as np
import torch
from msgspec import Meta
from torch import nn
from torch.nn.functional import softplus

from fedjury.protocol.job import Metric
from fedjury.protocol.tensors import Array
from fedjury.roles.data.features import FLAGS, look_up
from fedjury.roles.data.table import Block
from fedjury.roles.workloads.classifier.settings import ClassifierSettings, OutcomeSettings
from fedjury.roles.workloads.outcomes import concordance
from fedjury.roles.workloads.outcomes.multilabel import flags
from fedjury.roles.workloads.outcomes.predictor import SCALE, Predictor

WORDS = dict.fromkeys(("event", "dead", "died", "death", "deceased", "1:deceased"), 1)
WORDS |= dict.fromkeys(("censored", "alive", "living", "0:living"), 0)
_SAYS_CENSORED = re.compile(r"(?<![a-z])cens|censor|cnsr|alive|living|survived", re.IGNORECASE)
"""CDISC's CNSR is 1 for the censored, and many a "cens" is 1 for the event."""


class SurvivalSettings(OutcomeSettings, frozen=True):
    time: str = ""
    """The column with the time to the event, or to the last contact."""
    event: str = ""
    """The column that says whether it happened."""
    event_means: Literal["", "event", "censored"] = ""
    """What a 1 or a yes in it says. The first, unless the column's name casts doubt on that."""
    horizon: Annotated[float, Meta(ge=0, le=1e30)] = 0.0
    """How far the model looks ahead; 0 for three spreads beyond the usual time."""
    intervals: Annotated[int, Meta(ge=1, le=200)] = 10

    @property
    def outcomes(self) -> tuple[str, ...]:
        return self.time, self.event

    def targets(self, block: Block) -> Array:
        spellings = {cell: yes ^ (self.event_means == "censored") for cell, yes in FLAGS.items()}
        times, events = super().targets(block)[:, 0], flags(block, self.event, spellings | WORDS)
        if not self.event_means and _SAYS_CENSORED.search(self.event):
            text = 'could mean either; set event_means = "event" or "censored" in the job'
            block.blame(look_up(block.text(self.event), FLAGS) >= 0, self.event, text)
        block.blame(times < 0, self.time, "is negative; mend it or remove it")
        block.blame(np.isnan(events), self.event, "is empty or unknown; fill it in or remove it")
        return np.stack([times, events], 1)


class Survival(Predictor):
    """The outputs are the log-odds of the event in each interval, for one who has reached it."""

    Settings = SurvivalSettings

    def __init__(self, settings: SurvivalSettings) -> None:
        super().__init__(settings, "the `time` and the `event`")
        usual = max(0, settings.label_center or 0) + 3 * (settings.label_spread or 1)
        self.horizon = settings.horizon or float(f"{usual:.2g}")
        self._start = -float(np.log(2 * settings.intervals))
        """A hazard that about four patients in ten do not survive to the horizon."""
        self.metrics = (Metric("loss", 8 * SCALE, SCALE, False),)

    @classmethod
    def defaults(
        cls, settings: ClassifierSettings, given: Collection[str], private: bool
    ) -> dict[str, Any]:
        # Events are few, so the simplest model is the default in every mode.
        return super().defaults(settings, given, private or len(settings.shape) == 1)

    def model(self) -> nn.Module:
        # A linear layer, since private training is fastest with nothing but those.
        risk, baseline = super().model(), nn.Linear(1, self.settings.intervals)
        nn.init.ones_(baseline.weight).requires_grad_(False)
        nn.init.constant_(baseline.bias, self._start)
        chain = risk if isinstance(risk, nn.Sequential) else nn.Sequential(OrderedDict(risk=risk))
        chain.add_module("baseline", baseline)
        return chain

    def measure(self, outputs: torch.Tensor, y: torch.Tensor) -> Sequence[torch.Tensor]:
        count = self.settings.intervals
        into = y[:, :1] / self.horizon * count - torch.arange(count, device=y.device)
        struck = (y[:, 1:] > 0) & (into >= 0) & (into < 1)
        # One who is lost to follow-up has survived a part of that interval.
        each = torch.where(struck, softplus(-outputs), into.clamp(0, 1) * softplus(outputs))
        return (each.sum(1),)

    def risk(self, outputs: torch.Tensor) -> torch.Tensor:
        return outputs.float().mean(1) - self._start

    def cells(self, risks: torch.Tensor, y: Array) -> Array:
        """Each example's place in the concordance's histogram."""
        return concordance.cells(risks.cpu().numpy(), y[:, 0] / self.horizon, y[:, 1])

    def answers(self, outputs: torch.Tensor) -> dict[str, Sequence[str | float]]:
        chances = (-softplus(outputs.float())).cumsum(1).exp().T.tolist()
        ends = np.linspace(0, self.horizon, len(chances) + 1)[1:]
        curve = {f"survival({end:g})": own for end, own in zip(ends, chances, strict=True)}
        return {"risk": self.risk(outputs).tolist()} | curve

    def preprocessing(self) -> dict[str, Any]:
        return super().preprocessing() | {"horizon": self.horizon}
