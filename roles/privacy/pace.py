"""How far a private round goes, and in how many steps. All that it rests on is public.

Steps on all of a site's patients cost the same whether they are few and long or many and short:
only the sum of their rates decides how much noise reaches the model. So that sum is set to let in
a fixed amount, and a site with more patients, or a job with a larger ε, goes further.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from fedjury.roles.loop import Round
from fedjury.roles.settings import Settings

NOISE = 0.85
"""Of each weight in the job's last model, for two classes, in units of 1 / √(layer's inputs)."""
MAX_RATE, MAX_LOGISTIC_RATE = 2.5, 20.0
"""Of a step, in the same units. Logistic regression's loss curves gently, so it bears more."""
MOMENTUM = 0.9
LAST_RATE = 0.25
"""The rate falls evenly over the rounds, to this share of the first."""
JOB_STEPS, ROUND_STEPS = 100, 10
"""A round takes at most its share of the first, or the second if that is more."""


@dataclass(frozen=True)
class Pace:
    rate: float
    costs: tuple[float, ...]
    """One for each step. They add up to the round's."""

    @classmethod
    def of(
        cls,
        settings: Settings,
        round: Round,
        cost: float,
        patients: float,
        shapes: Sequence[Sequence[int]],
        classes: int,
    ) -> "Pace":
        """`cost` is the round's, and `shapes` are those of the tensors that train."""
        fan_in = max(math.prod(shape[1:]) for shape in shapes)
        logistic = classes and all(tuple(shape[:1]) == (classes,) for shape in shapes)
        fastest = MAX_LOGISTIC_RATE if logistic else MAX_RATE
        unit = settings.private_rate / math.sqrt(fan_in)
        noise = NOISE * max(1, classes - 1) ** 0.25
        distance = noise * patients * math.sqrt(cost * round.trainers / round.rounds)
        most = settings.private_steps or max(ROUND_STEPS, JOB_STEPS // round.rounds)
        # By momentum, a gradient goes on moving the model in the steps after its own.
        reaches = [(1 - MOMENTUM**left) / (1 - MOMENTUM) for left in range(1, most + 1)]
        totals = list(accumulate(reaches))
        enough = (n for n, total in enumerate(totals, 1) if total * fastest >= distance)
        # Any other model's curvature is unknown, and the shorter its steps, the safer.
        steps = next(enough, most) if logistic and not settings.private_steps else most
        total = totals[steps - 1]
        fallen = (1 - LAST_RATE) * (round.number - 0.5) / round.rounds
        rate = min(fastest, distance / total) * (1 - fallen) / ((1 + LAST_RATE) / 2)
        # The least noise reaches the model if each step costs in proportion to its reach.
        return cls(unit * rate, tuple(cost * reach / total for reach in reaches[:steps][::-1]))
