"""A site's training loop. The trainer trains through nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from fedjury.protocol.evidence import Tally


@dataclass(frozen=True)
class Round:
    number: int
    """From 1."""
    rounds: int
    """How many rounds of the job train."""
    trainers: int = 1
    """How many sites do."""
    seed: int = 0
    """This site's, for this round. Peers can work it out, so private training never uses it."""
    state: dict[str, Any] = field(default_factory=dict)
    """What this site left here in its last round, even before a restart. It is never sent."""


class Loop(ABC):
    """Peers get whatever it returns, and whatever it leaves in the model."""

    size: int
    """How much it trains on. The site's update weighs accordingly."""

    @abstractmethod
    def fit(self, model: torch.nn.Module, round: Round) -> Iterator[None]:
        """Train the model, which holds the round's weights, in place. Yield after each epoch."""

    @abstractmethod
    def evaluate(self, model: torch.nn.Module) -> Tally | None:
        """How the model does on the site's test examples, if that may be told."""
