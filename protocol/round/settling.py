"""What a close and a record have in common: whose turn it is, proposing, endorsing, submitting."""

from collections.abc import Iterable, Iterator, Sequence
from typing import ClassVar

from fedjury.protocol.errors import InvalidError
from fedjury.protocol.keys import recover
from fedjury.protocol.ledger import Settle, Stage
from fedjury.protocol.messages import Close, Endorsement, Letter, Message, Proposal, Record
from fedjury.protocol.round.actions import Action, Submit
from fedjury.protocol.round.board import Board, Progress
from fedjury.protocol.round.patience import Moment, Patience, Wait


class Settling:
    """One look at the board, on the way to one of the round's two ledger entries."""

    stage: ClassVar[Stage]

    def __init__(self, board: Board, moment: Moment) -> None:
        self.board = board
        self.terms = board.terms
        self.moment = moment
        self.patience = Patience(board.terms, moment)
        self.is_witness = "witness" in board.roles

    def queue_from(self, first: str) -> tuple[str, ...]:
        turn = self.terms.leaders.index(first)
        return self.terms.leaders[turn:] + self.terms.leaders[:turn]

    def eligible(self, queue: Sequence[str], due: float) -> list[str]:
        """The aggregators whose turn has come. Those passed over may still finish."""
        queue = self.board.present(queue)
        return queue[: self.patience.leaders(queue, self.board.faults, due, self.board.began)]

    def tell(self, phase: str, queue: Sequence[str], waiting_for: Sequence[str] = ()) -> None:
        out = {*self.board.faults, *self.moment.offline}
        able = [leader for leader in self.board.present(queue) if leader not in out]
        leader = (*able, *queue, self.terms.leaders[0])[0]
        self.board.progress = Progress(phase, leader, tuple(waiting_for) or (leader,))

    def latest_proposals(self) -> list[Letter[Proposal]]:
        revisions = (self.board.proposals(author, self.stage) for author in self.terms.leaders)
        return [letters[-1] for letters in revisions if letters]

    def omitted(self, wait: Wait, included: Iterable[str]) -> set[str]:
        """The members whose letters came in time, and that an aggregator has left out."""
        return set(self.board.present(wait.timely.difference(included)))

    def forward(self, omitted: Iterable[Letter[Message]], aggregator: str) -> Iterator[Action]:
        for letter in omitted:
            yield from self.board.send(letter, [aggregator])

    def answer(
        self, proposal: Letter[Proposal], omitted: Sequence[Letter[Message]]
    ) -> Iterator[Action]:
        """Endorse a true proposal, unless it omits what this witness received in time."""
        if omitted:
            yield from self.forward(omitted, proposal.author)
            return
        signature = self.board.site.signer.sign(self.board.to_sign(proposal))
        yield from self.board.publish(Endorsement(proposal.id, signature), [proposal.author])

    def propose(self, value: Close | Record) -> Iterator[Action]:
        board = self.board
        earlier = board.proposals(board.site.name, self.stage)
        proposal = Proposal(self.stage, len(earlier), board.seal(self.stage, value))
        if earlier and earlier[-1].message.sealed == proposal.sealed:
            proposal = earlier[-1].message
        yield from board.publish(proposal, self.terms.listing.witnesses)

    def submit(self) -> Iterator[Action]:
        """Write the first of this node's proposals that has a quorum."""
        board, terms = self.board, self.terms
        needed = terms.registry.quorum(terms.listing)
        proposals = board.proposals(board.site.name, self.stage)
        for proposal in proposals:
            signatures = self._signatures(proposal)
            if len(signatures) >= needed:
                board.progress = Progress("writing to the ledger", board.site.name)
                yield Submit(
                    Settle(
                        terms.listing.id,
                        terms.round,
                        self.stage,
                        board.is_last(self.stage),
                        proposal.message.sealed,
                        tuple(signatures.values())[:needed],
                    )
                )
                return
            if proposal is proposals[-1]:
                silent = [w for w in board.present(terms.listing.witnesses) if w not in signatures]
                board.progress = Progress("witnessing", board.site.name, tuple(silent))

    def _signatures(self, proposal: Letter[Proposal]) -> dict[str, bytes]:
        """By witness, in the order of arrival, so that a quorum once reached stays the same."""
        board, signed = self.board, self.board.to_sign(proposal)
        signatures: dict[str, bytes] = {}
        for letter in board.letters.values():
            message = letter.message
            if not isinstance(message, Endorsement) or message.proposal != proposal.id:
                continue
            witness = self.terms.registry.members[letter.author]
            try:
                signer = recover(signed, message.signature)
            except InvalidError as error:
                board.accuse(f"its endorsement is false: {error}", letter)
                continue
            if signer == witness.profile.address and witness.removed_at is None:
                signatures.setdefault(letter.author, message.signature)
        return signatures
