"""What a close and a record have in common: whose turn it is, proposing, endorsing, submitting."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar

from fedjury.protocol.crypto.keys import recover
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import Settle, Stage
from fedjury.protocol.messages import (
    Close,
    Duty,
    Endorsement,
    Message,
    Proposal,
    Record,
    SignedMessage,
)
from fedjury.protocol.round.actions import Action, InspectUpdate, Submit
from fedjury.protocol.round.progress import Progress
from fedjury.protocol.round.state import Pending, RoundState
from fedjury.protocol.round.timeouts import QuorumWait, Tick, Timeouts


class Phase:
    """One step on the way to one of the round's two ledger entries."""

    stage: ClassVar[Stage]

    def __init__(self, state: RoundState, tick: Tick) -> None:
        self.state = state
        self.context = state.context
        self.tick = tick
        self.timeouts = Timeouts(state.context, tick)
        self.is_witness = "witness" in state.roles

    def deadlines(self, duty: Duty) -> Callable[[str, float, float], float]:
        """As `Timeouts.for_work`, but nobody waits for a member that has said that it cannot."""

        def deadline(member: str, since: float, span: float) -> float:
            is_absent = self.state.notices(member, duty) % 2
            return since if is_absent else self.timeouts.for_work(member, since, span)

        return deadline

    def queue_from(self, first: str) -> tuple[str, ...]:
        turn = self.context.aggregators.index(first)
        return self.context.aggregators[turn:] + self.context.aggregators[:turn]

    def eligible(self, queue: Sequence[str], due: float) -> list[str]:
        """The aggregators whose turn has come. Those passed over may still finish."""
        queue = self.state.present(queue)
        return queue[: self.timeouts.turns_reached(queue, self.state.faults, due, self.state.began)]

    def show_progress(
        self, phase: str, queue: Sequence[str], waiting_for: Sequence[str] = ()
    ) -> None:
        out = {*self.state.faults, *self.tick.offline}
        able = [aggregator for aggregator in self.state.present(queue) if aggregator not in out]
        aggregator = (*able, *queue, self.context.aggregators[0])[0]
        if self.state.unattested and phase in ("training", "judging"):
            phase, waiting_for = "attesting", sorted(self.state.unattested)
        self.state.progress = Progress(phase, aggregator, tuple(waiting_for) or (aggregator,))

    def inspect(self, signed: SignedMessage[Message]) -> Pending[bool]:
        """Whether the update's model is here and has been inspected."""
        if signed.id in self.state.inspections:
            return True
        yield InspectUpdate(signed)
        return False

    def latest_proposals(self) -> list[SignedMessage[Proposal]]:
        revisions = (
            self.state.proposals(author, self.stage) for author in self.context.aggregators
        )
        return [messages[-1] for messages in revisions if messages]

    def omitted(self, wait: QuorumWait, included: Iterable[str]) -> set[str]:
        """The members whose messages came in time, and that an aggregator has left out."""
        return set(self.state.present(wait.in_time.difference(included)))

    def forward(
        self, omitted: Iterable[SignedMessage[Message]], aggregator: str
    ) -> Iterator[Action]:
        for signed in omitted:
            yield from self.state.send(signed, [aggregator])

    def answer(
        self, proposal: SignedMessage[Proposal], omitted: Sequence[SignedMessage[Message]]
    ) -> Iterator[Action]:
        """Endorse a true proposal, unless it omits what this witness received in time."""
        if omitted:
            yield from self.forward(omitted, proposal.author)
            return
        signature = self.state.site.signer.sign(self.state.digest_to_sign(proposal))
        yield from self.state.publish(Endorsement(proposal.id, signature), [proposal.author])

    def propose(self, value: Close | Record) -> Iterator[Action]:
        state = self.state
        earlier = state.proposals(state.site.name, self.stage)
        proposal = Proposal(self.stage, len(earlier), state.seal(self.stage, value))
        if earlier and earlier[-1].message.sealed == proposal.sealed:
            proposal = earlier[-1].message
        yield from state.publish(proposal, self.context.job_entry.witnesses)

    def submit(self) -> Iterator[Action]:
        """Write the first of this node's proposals that has a quorum."""
        state, context = self.state, self.context
        needed = context.registry.quorum(context.job_entry)
        proposals = state.proposals(state.site.name, self.stage)
        for proposal in proposals:
            signatures = self._signatures(proposal)
            if len(signatures) >= needed:
                state.progress = Progress("writing to the ledger", state.site.name)
                yield Submit(
                    Settle(
                        context.job_entry.id,
                        context.round,
                        self.stage,
                        state.is_last(self.stage),
                        proposal.message.sealed,
                        tuple(signatures.values())[:needed],
                    )
                )
                return
            if proposal is proposals[-1]:
                silent = [
                    w for w in state.present(context.job_entry.witnesses) if w not in signatures
                ]
                state.progress = Progress("witnessing", state.site.name, tuple(silent))

    def _signatures(self, proposal: SignedMessage[Proposal]) -> dict[str, bytes]:
        """By witness, in the order of arrival, so that a quorum once reached stays the same."""
        state, digest_to_sign = self.state, self.state.digest_to_sign(proposal)
        signatures: dict[str, bytes] = {}
        for signed in state.messages.values():
            message = signed.message
            if not isinstance(message, Endorsement) or message.proposal != proposal.id:
                continue
            witness = self.context.registry.members[signed.author]
            try:
                signer = recover(digest_to_sign, message.signature)
            except InvalidError as error:
                state.accuse(f"its endorsement is false: {error}", signed)
                continue
            if signer == witness.profile.address and state.present([signed.author]):
                signatures.setdefault(signed.author, message.signature)
        return signatures
