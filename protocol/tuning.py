"""What a site puts in place of a job's plain model. It goes to the site's worker, and no peer."""

from fedjury.protocol.codec import Digest, Value


class Adaptation(Value, frozen=True):
    """A classifier's logits become `scale` times themselves, plus `shifts`."""

    scale: float
    shifts: tuple[float, ...]
    weights: tuple[float, ...]
    """The answer is the class whose probability times its weight is highest."""


class Tuning(Value, frozen=True):
    adaptation: Adaptation | None = None
    positive: str = ""
    threshold: float | None = None
    """The positive class is the answer exactly if its probability is at least this."""
    own: Digest | None = None
    """Weights that the site has trained alone."""

    @property
    def rereads_logits(self) -> bool:
        return bool(self.adaptation) or self.threshold is not None

    @property
    def changes_answers(self) -> bool:
        return self.rereads_logits or bool(self.own)

    @property
    def described(self) -> str:
        """To follow a model's name."""
        kind = ", replaced by this site's own" if self.own else ", adapted" * bool(self.adaptation)
        at = "" if self.threshold is None else f" from a probability of {self.threshold:g}"
        return kind + f", finding {self.positive}{at}" * bool(self.positive)


PLAIN = Tuning()
