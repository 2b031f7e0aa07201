"""What the built-in rules remember from round to round, in `Standing.memory`."""

from typing import Literal

from fedjury.protocol.codec import Value, decode, encode
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.evidence import Standing


class Testimony(Value, frozen=True, array_like=True):
    """One tester's word on one trainer: running means over the rounds of sums over its patients."""

    rounds: int = 0
    patients: float = 0.0
    harm: float = 0.0
    """How much better they do without the trainer's update than with it."""
    lesson: float = 0.0
    """How far the update alone moves them towards their true classes."""
    noise: float = 0.0
    """The variance of the privacy noise in these means, as a share of a whole jury's round's."""


class Memory(Value, frozen=True):
    format: Literal[2]
    sizes: dict[str, int] = {}
    """Each tester's examples, as last reported."""
    reputations: dict[str, float] = {}
    """Under the published rules. A tester that is not here has 1."""
    testimony: dict[str, dict[str, Testimony]] = {}
    """By trainer and tester."""
    unused: tuple[str, ...] = ()
    """The trainers whose last update the tests did not favour."""
    pull: float = 0.0
    """The strongest that an honest site has shown in any round."""
    odds: dict[str, tuple[int, float, float]] = {}
    """By tester: the rounds in which it was scored, and the two odds that it lies."""
    class_counts: dict[str, tuple[int, ...]] = {}

    def pack(self) -> bytes:
        return encode(self)


def recall(standing: Standing) -> Memory:
    """Read the memory. Another judge's is taken as empty, so that rules can be mixed."""
    try:
        return decode(Memory, standing.memory)
    except InvalidError:
        return Memory(format=2)
