"""A round from its cut-off to its close: reveal, assign, test and commit to the results."""

from collections.abc import Iterable, Iterator, Mapping

from fedjury.protocol.errors import InvalidError
from fedjury.protocol.messages import (
    AssignedUpdate,
    Assignment,
    Close,
    Commitment,
    GroupSum,
    Message,
    Proposal,
    Report,
    SignedMessage,
    Update,
    Withdrawal,
    commitment_to,
)
from fedjury.protocol.round import validate
from fedjury.protocol.round.actions import Action, RunTests
from fedjury.protocol.round.cutoff import majority
from fedjury.protocol.round.phase import Phase
from fedjury.protocol.round.state import Pending, RoundState
from fedjury.protocol.round.timeouts import QuorumWait, Tick
from fedjury.protocol.work import Inspection


class ClosePhase(Phase):
    stage = "close"

    def __init__(self, state: RoundState, tick: Tick) -> None:
        super().__init__(state, tick)
        assert self.context.cutoff
        self._counted = self.context.cutoff.commitments
        self._updates = state.wait("updates", tick.now)
        self._inspected: dict[str, SignedMessage[Update]] = {}
        self._found: dict[str, Inspection] = {}

    def actions(self) -> Iterator[Action]:
        state = self.state
        yield from self._reveal()
        assignments = yield from self._assignments()
        for assignment in dict.fromkeys(assignments.values()):
            if state.site.name in self.context.testers(assignment):
                yield from self._test(assignment)
        if self.is_witness:
            yield from self._witness(assignments)
        else:
            self.show_progress("testing" if assignments else "assigning", self.context.aggregators)

    def _reveal(self) -> Iterator[Action]:
        state, witnesses = self.state, self.context.job_entry.witnesses
        if update := state.own_update():
            yield from state.send(update, witnesses)
        elif state.site.name in self._counted:
            yield from state.publish(Withdrawal(), witnesses)

    def _test(self, assignment: Assignment) -> Iterator[Action]:
        name = assignment.id
        report = self.state.in_slot(self.state.site.name, "report", name)
        if report is None:
            yield RunTests(assignment)
            return
        assert isinstance(report.message, Report)
        commitment = Commitment(name, commitment_to(report) if report.message.tallies else None)
        yield from self.state.publish(commitment, self.context.job_entry.witnesses)

    def _assignments(self) -> Pending[dict[str, Assignment]]:
        """Each aggregator's largest assignment, if this node needs it and found it valid."""
        found, name = {}, self.state.site.name
        for author, messages in self.state.all(Assignment).items():
            signed = max(messages, key=lambda signed: len(signed.message.updates))
            if not (self.is_witness or name in self.context.testers(signed.message)):
                continue
            try:
                if (yield from self._verify(signed.message, author)):
                    found[author] = signed.message
            except InvalidError as error:
                yield from self.state.dispute(f"its assignment is false: {error}", signed)
        return found

    def _verify(self, assignment: Assignment, source: str) -> Pending[bool]:
        """Whether the assignment has been checked in full. Raises InvalidError."""
        state = self.state
        ids = (assigned.message_id for assigned in assignment.updates)
        if not (yield from state.fetch_messages(ids, source)):
            return False
        validate.check_assignment(self.context, assignment, state.messages)
        complete, by_panels = True, bool(self.context.panels(assignment))
        for assigned in assignment.updates:
            signed = state.messages[assigned.message_id]
            if found := (yield from self._inspection(signed, by_panels)):
                validate.check_inspection(assigned, found)
            else:
                complete = False
        return complete

    def _inspection(
        self, signed: SignedMessage[Message], by_panels: bool = True
    ) -> Pending[Inspection | None]:
        """`by_panels` if the word of the update's panel will do."""
        yield from self.inspect(signed)
        return self.state.inspections.get(signed.id)

    def _witness(self, assignments: dict[str, Assignment]) -> Iterator[Action]:
        state, aggregators = self.state, self.context.aggregators
        closes = yield from self._closes()
        yield from self._await_updates()
        if self._updates.ended_at is None:
            self.show_progress("training", aggregators, self._updates.missing)
            return
        assignments |= {proposal.author: close.assignment for proposal, close in closes.items()}
        waits = {}
        for author, assignment in assignments.items():
            omitted = self.omitted(self._updates, (a.trainer for a in assignment.updates))
            omitted &= self._inspected.keys()
            yield from self.forward(self._to_forward(sorted(omitted)), author)
            if not omitted:
                waits[author] = self._await_commitments(assignment)

        assigners = self.eligible(aggregators, self._updates.ended_at)
        closers: list[str] = []
        if due := [wait.ended_at for wait in waits.values() if wait.ended_at is not None]:
            first = next(aggregator for aggregator in aggregators if aggregator in waits)
            closers = self.eligible(self.queue_from(first), min(due))
            self.show_progress("closing", closers[-1:])
        elif waits:
            author = next(aggregator for aggregator in aggregators if aggregator in waits)
            self.show_progress("testing", self.queue_from(author), waits[author].missing)
        else:
            self.show_progress("assigning", assigners[-1:])

        if state.site.name in (*assigners, *closers):
            yield from self._lead(state.site.name in closers)
        for proposal, close in closes.items():
            wait = waits.get(proposal.author)
            if wait and wait.ended_at is not None and proposal.author in closers:
                commitments = self._commitments(close.assignment)
                omitted = self.omitted(wait, close.commitments)
                yield from self.answer(
                    proposal, [commitments[tester] for tester in sorted(omitted)]
                )
        yield from self.submit()

    def _closes(self) -> Pending[dict[SignedMessage[Proposal], Close]]:
        """The proposed closes that are valid, though they may omit someone."""
        state, closes = self.state, {}
        for proposal in self.latest_proposals():
            author = proposal.author
            try:
                close = yield from state.unseal(author, "close", Close, proposal.message.sealed)
                if close is None:
                    continue
                gathered = yield from state.fetch_messages(close.commitments.values(), author)
                if (yield from self._verify(close.assignment, author)) and gathered:
                    validate.check_close(self.context, close, state.messages)
                    closes[proposal] = close
            except InvalidError as error:
                yield from state.dispute(f"its close is false: {error}", proposal)
        return closes

    def _await_updates(self) -> Iterator[Action]:
        """An update is in once its model is here: a mere announcement can be a stall."""
        state = self.state
        for trainer in self._counted:
            signed = state.counted(trainer)
            if signed and (found := (yield from self._inspection(signed))):
                self._inspected[trainer], self._found[trainer] = signed, found
        expected = [t for t in state.present(self._counted) if t not in state.all(Withdrawal)]
        # Whichever minority of the trainers is down, the others suffice.
        trainers = state.present(self.context.trainers)
        enough = len(expected) - (len(trainers) - majority(trainers))
        self._updates.review(
            self.tick, expected, self._inspected, enough, self.deadlines("trainer")
        )

    def _to_forward(self, trainers: Iterable[str]) -> Iterator[SignedMessage[Message]]:
        """What an aggregator needs to assign these trainers' updates."""
        return (self._inspected[trainer] for trainer in trainers)

    def _sums(self) -> tuple[GroupSum, ...]:
        return ()

    def _commitments(self, assignment: Assignment) -> Mapping[str, SignedMessage[Message]]:
        name, testers = assignment.id, self.context.testers(assignment)
        found = ((t, self.state.in_slot(t, "commitment", name)) for t in testers)
        return {tester: signed for tester, signed in found if signed}

    def _await_commitments(self, assignment: Assignment) -> QuorumWait:
        wait = self.state.wait(assignment, self.tick.now)
        expected = self.state.present(self.context.testers(assignment))
        arrived = self._commitments(assignment)
        wait.review(self.tick, expected, arrived, majority(expected), self.deadlines("tester"))
        return wait

    def _lead(self, may_close: bool) -> Iterator[Action]:
        """Assign every update that is here, again if one more comes, and propose the close."""
        state = self.state
        updates = tuple(
            AssignedUpdate(trainer, signed.id, self._found[trainer], signed.message.salt)
            for trainer, signed in self._inspected.items()
        )
        earlier = (signed.message for signed in state.own(Assignment))
        assignment = max(
            (*earlier, Assignment(updates, self._sums())), key=lambda a: len(a.updates)
        )
        yield from state.publish(
            assignment, (*self.context.testers(assignment), *self.context.job_entry.witnesses)
        )
        if may_close and self._await_commitments(assignment).ended_at is not None:
            commitments = self._commitments(assignment)
            yield from self.propose(
                Close(assignment, {tester: signed.id for tester, signed in commitments.items()})
            )
