"""Several attacks at one site, each in its own rounds."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from fedjury.protocol.evidence import Tally
from fedjury.protocol.messages import Message, Record, SignedMessage
from fedjury.roles.adversary import Adversary, HookContext, ReportContext
from fedjury.roles.attacks.updates import Tensors


class Combined(Adversary):
    """Each part is handed what the one before made."""

    def __init__(self, parts: Sequence[tuple[Adversary, Container[int]]]) -> None:
        super().__init__()
        self.measured: dict[int, tuple[Tally, ...]] = {}
        """By round, the site's results before any part changed them."""
        self._parts = parts

    def _active(self, turn: HookContext) -> Iterator[Adversary]:
        return (part for part, rounds in self._parts if turn.round in rounds)

    def training_labels(
        self, turn: HookContext, labels: NDArray[Any], classes: int
    ) -> NDArray[Any]:
        for part in self._active(turn):
            labels = part.training_labels(turn, labels, classes)
        return labels

    def update(self, turn: HookContext, base: Tensors, trained: Tensors) -> Tensors:
        for part in self._active(turn):
            trained = part.update(turn, base, trained)
        return trained

    def claimed_size(self, turn: HookContext, examples: int) -> int:
        for part in self._active(turn):
            examples = part.claimed_size(turn, examples)
        return examples

    def test_subset(self, turn: HookContext, examples: int) -> NDArray[Any] | None:
        subsets = (part.test_subset(turn, examples) for part in self._active(turn))
        return next((subset for subset in subsets if subset is not None), None)

    def report(
        self, turn: HookContext, testing: ReportContext, tallies: tuple[Tally, ...]
    ) -> tuple[Tally, ...]:
        self.measured[turn.round] = tallies
        for part in self._active(turn):
            tallies = part.report(turn, testing, tallies)
        return tallies

    def record(self, turn: HookContext, record: Record) -> Record:
        for part in self._active(turn):
            record = part.record(turn, record)
        return record

    def heeds(self, turn: HookContext, signed: SignedMessage[Message]) -> bool:
        return all(part.heeds(turn, signed) for part in self._active(turn))

    def message(self, turn: HookContext, peer: str, message: Message) -> Message:
        for part in self._active(turn):
            message = part.message(turn, peer, message)
        return message

    def delay(self, turn: HookContext, peer: str, message: Message) -> float:
        return sum(part.delay(turn, peer, message) for part in self._active(turn))
