"""The hooks through which demos, tests and research make a site dishonest. There are no others."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedjury.protocol.codec import digest
from fedjury.protocol.evidence import Tally, Task, Verdict
from fedjury.protocol.job import Metric
from fedjury.protocol.messages import Message, Record, SignedMessage, Update
from fedjury.protocol.tensors import Array

Tensors = dict[str, Array]


@dataclass
class Coalition:
    """What colluding sites know together. `notes` is shared only within one process."""

    members: tuple[str, ...] = ()
    seed: int = 0
    notes: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class HookContext:
    """Which member a hook runs for, and in which round."""

    member: str
    round: int


@dataclass(frozen=True)
class ReportContext:
    """What a tester knows when it writes its report."""

    tasks: tuple[Task, ...]
    metrics: tuple[Metric, ...]
    last_verdict: Verdict | None
    all_tasks: tuple[Task, ...] = ()
    """The round's, with those of other panels. Its verdict lists figures in this order."""


class Adversary:
    """Hooks on a site's data, updates, reports and messages. As they stand, all are honest."""

    def __init__(self, coalition: Coalition | None = None) -> None:
        self.coalition = coalition or Coalition()

    def random(self, context: HookContext) -> np.random.Generator:
        """A generator that is the same for one member and round."""
        seed = digest("adversary", self.coalition.seed, context.member, context.round)
        return np.random.default_rng(int.from_bytes(seed))

    # These run in the worker.

    def training_labels(self, context: HookContext, labels: Array, classes: int) -> Array:
        """The class indices to train on."""
        return labels

    def update(self, context: HookContext, base: Tensors, trained: Tensors) -> Tensors:
        """The tensors to publish, of any name, shape or value."""
        return trained

    def claimed_size(self, context: HookContext, examples: int) -> int:
        """The number of training examples to claim."""
        return examples

    def test_subset(self, context: HookContext, examples: int) -> Array | None:
        """The indices of the test examples to use, or None for all."""
        return None

    # These run in the daemon.

    def announcement(self, context: HookContext, update: Update) -> Update:
        """The update's message to commit to."""
        return update

    def report(
        self, context: HookContext, report: ReportContext, tallies: tuple[Tally, ...]
    ) -> tuple[Tally, ...]:
        """The tallies to commit to."""
        return tallies

    def record(self, context: HookContext, record: Record) -> Record:
        """The record to propose, and to endorse, for the round."""
        return record

    def heeds(self, context: HookContext, signed: SignedMessage[Message]) -> bool:
        """Whether to take notice of a message that a peer sent unasked."""
        return True

    def message(self, context: HookContext, peer: str, message: Message) -> Message:
        """What to sign and send to this peer in place of the site's own message."""
        return message

    def delay(self, context: HookContext, peer: str, message: Message) -> float:
        """Seconds to hold a message back; infinity never sends it."""
        return 0.0
