"""What a site finds out about a model. None of it goes to another site."""

from typing import Literal

from fedjury.protocol.codec import Value
from fedjury.protocol.evidence import Estimate
from fedjury.protocol.tuning import Adaptation, Tuning

Choice = Literal["shared", "adapted", "own"]


class Benefit(Value, frozen=True, omit_defaults=False):
    """The shared model, its adapted copy and the site's own model, on the same patients."""

    metric: str
    patients: int
    cross_validated: bool
    figures: dict[Choice, float]
    gains: dict[Choice, Estimate]
    """Over the site's own model; positive is better."""
    common_answer: float
    """The figure of the best answer that is the same for all."""
    beats_constant: bool
    """Whether the advised model does better than that, by more than chance."""
    advice: Choice
    adaptation: Adaptation | None
    own: Tuning
    """What puts the site's own model in the shared one's place."""

    @property
    def proposal(self) -> str:
        """To stand before the command."""
        if self.beats_constant:
            return f"To use the {self.advice} model"
        return f"If you use one all the same, take the {self.advice} model"

    @property
    def option(self) -> str:
        """That of `fedjury deploy`, for the advised model."""
        return "" if self.advice == "shared" else f" --{self.advice}"

    @property
    def conclusion(self) -> str:
        best = self.advice
        if not self.beats_constant:
            return (
                "No model clearly beats a constant answer here, so the federation is no help yet."
            )
        if best == "own":
            return "The federation does not help here: this site's own model is clearly better."
        if self.gains[best].low > 0:
            helps = "seems to help" if self.cross_validated else "helps"
            return f"The federation {helps} here: the {best} model beats this site's own."
        return f"These patients cannot tell the {best} model from this site's own."
