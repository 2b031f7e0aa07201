"""What a site finds out about a model, and sets for it. None of it goes to another site."""

from typing import Literal

from fedjury.protocol.codec import Value
from fedjury.protocol.evidence import Estimate

Choice = Literal["shared", "adapted", "own"]


class Adaptation(Value, frozen=True):
    """A classifier's logits become `scale` times themselves, plus `shifts`."""

    scale: float
    shifts: tuple[float, ...]
    weights: tuple[float, ...]
    """The answer is the class whose probability times its weight is highest."""


class Tuning(Value, frozen=True):
    """How a site turns a classifier's logits into answers."""

    adaptation: Adaptation | None = None
    positive: str = ""
    threshold: float | None = None
    """The positive class is the answer exactly if its probability is at least this."""

    @property
    def changes_answers(self) -> bool:
        return bool(self.adaptation) or self.threshold is not None

    @property
    def described(self) -> str:
        """To follow a model's name."""
        at = "" if self.threshold is None else f" from a probability of {self.threshold:g}"
        return ", adapted" * bool(self.adaptation) + f", finding {self.positive}{at}" * bool(
            self.positive
        )


class Benefit(Value, frozen=True, omit_defaults=False):
    """The shared model, its adapted copy and the site's own model, on the same patients."""

    metric: str
    patients: int
    cross_validated: bool
    figures: dict[Choice, float]
    gains: dict[Choice, Estimate]
    """Over the site's own model; positive is better."""
    common_answer: float | None
    advice: Choice
    adaptation: Adaptation | None

    @property
    def conclusion(self) -> str:
        best: Choice = max(self.gains, key=lambda name: self.gains[name].value)
        if self.advice == "own":
            return "The federation does not help here: this site's own model is clearly better."
        if self.common_answer is not None and self.figures[best] <= self.common_answer:
            return "Neither shared nor adapted model beats always giving the common answer here."
        if self.gains[best].low > 0:
            helps = "seems to help" if self.cross_validated else "helps"
            return f"The federation {helps} here: the {best} model beats this site's own."
        return f"These patients cannot tell the {best} model from this site's own."
