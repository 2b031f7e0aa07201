"""Where a round stands. `fedjury status` needs it, so it imports nothing heavy."""

from dataclasses import dataclass


@dataclass
class Progress:
    phase: str = "training"
    aggregator: str = ""
    waiting_for: tuple[str, ...] = ()
