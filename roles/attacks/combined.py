"""Several attacks at one site, each in its own rounds."""

from collections.abc import Container, Iterator, Sequence

from fedjury.protocol.evidence import Tally
from fedjury.protocol.messages import Message, Record, SignedMessage, Update
from fedjury.protocol.tensors import Array
from fedjury.roles.adversary import Adversary, HookContext, ReportContext, Tensors


class Combined(Adversary):
    """Each part is handed what the one before made."""

    def __init__(self, parts: Sequence[tuple[Adversary, Container[int]]]) -> None:
        super().__init__()
        self.measured: dict[int, tuple[Tally, ...]] = {}
        """By round, the site's results before any part changed them."""
        self._parts = parts

    def _active(self, context: HookContext) -> Iterator[Adversary]:
        return (part for part, rounds in self._parts if context.round in rounds)

    def training_labels(self, context: HookContext, labels: Array, classes: int) -> Array:
        for part in self._active(context):
            labels = part.training_labels(context, labels, classes)
        return labels

    def update(self, context: HookContext, base: Tensors, trained: Tensors) -> Tensors:
        for part in self._active(context):
            trained = part.update(context, base, trained)
        return trained

    def claimed_size(self, context: HookContext, examples: int) -> int:
        for part in self._active(context):
            examples = part.claimed_size(context, examples)
        return examples

    def test_subset(self, context: HookContext, examples: int) -> Array | None:
        subsets = (part.test_subset(context, examples) for part in self._active(context))
        return next((subset for subset in subsets if subset is not None), None)

    def announcement(self, context: HookContext, update: Update) -> Update:
        for part in self._active(context):
            update = part.announcement(context, update)
        return update

    def report(
        self, context: HookContext, report: ReportContext, tallies: tuple[Tally, ...]
    ) -> tuple[Tally, ...]:
        self.measured[context.round] = tallies
        for part in self._active(context):
            tallies = part.report(context, report, tallies)
        return tallies

    def record(self, context: HookContext, record: Record) -> Record:
        for part in self._active(context):
            record = part.record(context, record)
        return record

    def heeds(self, context: HookContext, signed: SignedMessage[Message]) -> bool:
        return all(part.heeds(context, signed) for part in self._active(context))

    def message(self, context: HookContext, peer: str, message: Message) -> Message:
        for part in self._active(context):
            message = part.message(context, peer, message)
        return message

    def delay(self, context: HookContext, peer: str, message: Message) -> float:
        return sum(part.delay(context, peer, message) for part in self._active(context))
