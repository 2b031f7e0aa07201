"""A round until its close: train, assign, test and commit to the results."""

from collections.abc import Iterator, Mapping

from fedjury.protocol.codec import encode
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.messages import (
    Assignment,
    Close,
    Commitment,
    Letter,
    Message,
    Offer,
    Proposal,
    Report,
    Update,
    commitment_to,
)
from fedjury.protocol.round.actions import Action, InspectUpdate, RunTests, TrainUpdate
from fedjury.protocol.round.board import Board, Progress, Step
from fedjury.protocol.round.patience import Moment, Wait, majority
from fedjury.protocol.round.settling import Settling


class Closing(Settling):
    stage = "close"

    def __init__(self, board: Board, moment: Moment) -> None:
        super().__init__(board, moment)
        self._updates = board.wait("updates", board.began)
        self._inspected: dict[str, Letter[Message]] = {}

    def wants(self) -> Iterator[Action]:
        board = self.board
        yield from self._train()
        tests = board.site.name in self.terms.testers
        assignments = (yield from self._assignments()) if tests or self.is_witness else {}
        if tests:
            for assignment in dict.fromkeys(assignments.values()):
                yield from self._test(assignment)
        if self.is_witness:
            yield from self._witness(assignments)
        elif board.mine(Update) or board.site.name not in self.terms.trainers:
            self.tell("testing" if assignments else "training", self.terms.leaders)

    def _train(self) -> Iterator[Action]:
        board = self.board
        if updates := board.mine(Update):
            yield from board.send(updates[0], self.terms.listing.witnesses)
        elif board.site.name in self.terms.trainers:
            board.progress = Progress("training", self.terms.leaders[0], (board.site.name,))
            yield TrainUpdate()

    def _test(self, assignment: Assignment) -> Iterator[Action]:
        name = assignment.id
        report = self.board.in_slot(self.board.site.name, "report", name)
        if report is None:
            yield RunTests(assignment)
            return
        assert isinstance(report.message, Report)
        commitment = Commitment(name, commitment_to(report) if report.message.tallies else None)
        yield from self.board.publish(commitment, self.terms.listing.witnesses)

    def _assignments(self) -> Step[dict[str, Assignment]]:
        """Each aggregator's largest assignment, once this node has found it true."""
        found = {}
        for author, letters in self.board.all(Assignment).items():
            letter = max(letters, key=lambda letter: len(letter.message.offers))
            try:
                if (yield from self._verify(letter.message, author)):
                    found[author] = letter.message
            except InvalidError as error:
                self.board.accuse(f"its assignment is false: {error}", letter)
        return found

    def _verify(self, assignment: Assignment, source: str) -> Step[bool]:
        board = self.board
        if not (yield from board.gather((offer.letter for offer in assignment.offers), source)):
            return False
        self.terms.updates(assignment, board.letters)
        complete = True
        for offer in assignment.offers:
            if not (yield from self._inspect(board.letters[offer.letter])):
                complete = False
            elif encode(board.inspections[offer.letter]) != encode(offer.inspection):
                raise InvalidError(f"it misreports {offer.trainer}'s update")
        return complete

    def _inspect(self, letter: Letter[Message]) -> Step[bool]:
        if letter.id in self.board.inspections:
            return True
        yield InspectUpdate(letter)
        return False

    def _witness(self, assignments: dict[str, Assignment]) -> Iterator[Action]:
        board, leaders = self.board, self.terms.leaders
        closes = yield from self._closes()
        yield from self._await_updates()
        if self._updates.settled_at is None:
            self.tell("training", leaders, self._updates.missing)
            return
        assignments |= {proposal.author: close.assignment for proposal, close in closes.items()}
        waits = {}
        for author, assignment in assignments.items():
            omitted = self.omitted(self._updates, (offer.trainer for offer in assignment.offers))
            yield from self.forward(
                (self._inspected[trainer] for trainer in sorted(omitted)), author
            )
            if not omitted:
                waits[author] = self._await_commitments(assignment)

        assigners = self.eligible(leaders, self._updates.settled_at)
        closers: list[str] = []
        if due := [wait.settled_at for wait in waits.values() if wait.settled_at is not None]:
            first = next(leader for leader in leaders if leader in waits)
            closers = self.eligible(self.queue_from(first), min(due))
            self.tell("closing", closers[-1:])
        elif waits:
            author = next(leader for leader in leaders if leader in waits)
            self.tell("testing", self.queue_from(author), waits[author].missing)
        else:
            self.tell("assigning", assigners[-1:])

        if board.site.name in (*assigners, *closers):
            yield from self._lead(board.site.name in closers)
        for proposal, close in closes.items():
            wait = waits.get(proposal.author)
            if wait and wait.settled_at is not None and proposal.author in closers:
                commitments = self._commitments(close.assignment)
                omitted = self.omitted(wait, close.commitments)
                yield from self.answer(
                    proposal, [commitments[tester] for tester in sorted(omitted)]
                )
        yield from self.submit()

    def _closes(self) -> Step[dict[Letter[Proposal], Close]]:
        """The proposed closes that are true, as far as they go."""
        board, closes = self.board, {}
        for proposal in self.latest_proposals():
            author = proposal.author
            try:
                close = yield from board.open(author, "close", Close, proposal.message.sealed)
                if close is None:
                    continue
                gathered = yield from board.gather(close.commitments.values(), author)
                if (yield from self._verify(close.assignment, author)) and gathered:
                    self.terms.promises(close, board.letters)
                    closes[proposal] = close
            except InvalidError as error:
                board.accuse(f"its close is false: {error}", proposal)
        return closes

    def _await_updates(self) -> Iterator[Action]:
        """An update is in once its model is here: a mere announcement can be a stall."""
        board = self.board
        announced = board.all(Update)
        for trainer in self.terms.trainers:
            for letter in announced.get(trainer, ()):
                if (yield from self._inspect(letter)):
                    self._inspected[trainer] = letter
                    break
        expected = board.present(self.terms.trainers)
        self._updates.review(
            self.moment, expected, self._inspected, majority(expected), self.patience.for_work
        )

    def _commitments(self, assignment: Assignment) -> Mapping[str, Letter[Message]]:
        name = assignment.id
        found = ((t, self.board.in_slot(t, "commitment", name)) for t in self.terms.testers)
        return {tester: letter for tester, letter in found if letter}

    def _await_commitments(self, assignment: Assignment) -> Wait:
        wait = self.board.wait(assignment, self.moment.now)
        expected = self.board.present(self.terms.testers)
        arrived = self._commitments(assignment)
        wait.review(self.moment, expected, arrived, majority(expected), self.patience.for_work)
        return wait

    def _lead(self, may_close: bool) -> Iterator[Action]:
        """Assign every update that is here, again if one more comes, and propose the close."""
        board = self.board
        offers = tuple(
            Offer(trainer, letter.id, board.inspections[letter.id])
            for trainer, letter in self._inspected.items()
        )
        earlier = (letter.message for letter in board.mine(Assignment))
        assignment = max((*earlier, Assignment(offers)), key=lambda a: len(a.offers))
        yield from board.publish(assignment, (*self.terms.testers, *self.terms.listing.witnesses))
        if may_close and self._await_commitments(assignment).settled_at is not None:
            commitments = self._commitments(assignment)
            yield from self.propose(
                Close(assignment, {tester: letter.id for tester, letter in commitments.items()})
            )
