"""What the built-in rules remember from round to round, in `Standing.memory`."""

from typing import Literal

from fedjury.protocol.codec import Value, decode, encode
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.evidence import Standing


class History(Value, frozen=True):
    """One tester's past."""

    examples: int = 0
    """As last counted, after caps."""
    suspicion: float = 0.0
    silences: float = 0.0
    """Reports committed and not revealed, less what has been forgiven since."""
    reputation: float = 1.0


class Memory(Value, frozen=True):
    format: Literal[1]
    testers: dict[str, History] = {}
    harm: dict[str, float] = {}
    """The evidence against each trainer."""
    probe_noise: float = 1.0
    """About the noise that takes away half of what the model has learnt."""

    def pack(self) -> bytes:
        return encode(self)


def recall(standing: Standing) -> Memory:
    """Read the memory. Another judge's is taken as empty, so that rules can be mixed."""
    try:
        return decode(Memory, standing.memory)
    except InvalidError:
        return Memory(format=1)
