"""What the built-in rules remember from round to round, in `Standing.memory`."""

from typing import Literal

from fedjury.protocol.codec import Value, decode, encode
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.evidence import Standing, Task


class Memory(Value, frozen=True):
    format: Literal[1]
    sizes: dict[str, int] = {}
    """Each tester's examples, as last counted."""
    reputations: dict[str, float] = {}
    """A tester that is not here has 1."""
    suspicions: dict[str, float] = {}
    """The evidence of lying against each tester."""
    liars: dict[str, str] = {}
    """The testers that are out for it, and why."""
    silences: dict[str, float] = {}
    """Reports committed and not revealed, less what has been forgiven since."""
    harm: dict[str, float] = {}
    """The evidence against each trainer."""
    sole_holders: tuple[str, ...] = ()
    """Trainers that, in the first round, proved to share no class with any other site."""
    credible: tuple[str, ...] = ()
    """Trainers whose first update the other sites found sound."""
    probe_noise: float = 1.0
    """About the noise that takes away half of what the model has learnt."""
    swing: float = 0.0
    """How far a guessing model's accuracy has lately swung at a typical site."""
    consensus: dict[str, float] = {}
    """The last pooled results in the first metric, by `label`."""
    results: dict[str, tuple[bytes, tuple[float, ...]]] = {}
    """By tester: its data's mark, and its means for the average that the last verdict chose."""

    def pack(self) -> bytes:
        return encode(self)


def recall(standing: Standing) -> Memory:
    """Read the memory. Another judge's is taken as empty, so that rules can be mixed."""
    try:
        return decode(Memory, standing.memory)
    except InvalidError:
        return Memory(format=1)


def label(task: Task) -> str:
    """What a task is called from one round to the next."""
    return f"{task.kind} {task.subject}"
