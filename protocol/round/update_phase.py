"""A round until its cut-off: train, commit to the update, and enter the commitments."""

from collections.abc import Iterator

from fedjury.protocol.messages import (
    CommitmentList,
    ListedCommitment,
    UpdateCommitment,
    commitment_to,
)
from fedjury.protocol.round.actions import Action, EnterProvenance, TrainUpdate
from fedjury.protocol.round.cutoff import first_of_each, majority, signature_check
from fedjury.protocol.round.phase import Phase
from fedjury.protocol.round.state import Progress, RoundState
from fedjury.protocol.round.timeouts import Tick


class UpdatePhase(Phase):
    def __init__(self, state: RoundState, tick: Tick) -> None:
        super().__init__(state, tick)
        members, witnesses = self.context.registry.members, self.context.job_entry.witnesses
        self._listers = [w for w in state.present(witnesses) if members[w].profile.endpoints]
        """Only a witness that listens has a link to every trainer, so these wait for the others."""

    def actions(self) -> Iterator[Action]:
        state, context = self.state, self.context
        witnesses, name = context.job_entry.witnesses, state.site.name
        self.show_progress("training", context.aggregators)
        if name in self._listers:
            yield from self._list()
        if update := state.own_update():
            yield from state.publish(UpdateCommitment(commitment_to(update)), witnesses)
            if listed := self._to_enter():
                yield EnterProvenance(update, listed)
        elif name in context.trainers:
            state.progress = Progress("training", context.aggregators[0], (name,))
            yield TrainUpdate()

    def _list(self) -> Iterator[Action]:
        state, context = self.state, self.context
        wait, arrived = state.wait("commitments", state.began), state.all(UpdateCommitment)
        expected = state.present(context.trainers)
        wait.review(self.tick, expected, arrived, majority(expected), self.timeouts.for_work)
        if wait.ended_at is None:
            self.show_progress("training", context.aggregators, wait.missing)
            return
        unentered = [t for t in expected if (t, context.round) not in context.job_entry.provenance]
        self.show_progress("training", context.aggregators, unentered)
        listed = tuple(
            ListedCommitment(signed.author, signed.message.update, signed.envelope.signature)
            for signed, *_ in arrived.values()
        )
        others = [t for t in context.trainers if t not in self._listers]
        yield from state.publish(CommitmentList(listed), others)

    def _to_enter(self) -> tuple[ListedCommitment, ...]:
        """Nothing until this site has an honest witness's list: its own, or one among enough."""
        state, context = self.state, self.context
        lists = state.all(CommitmentList)
        if state.site.name in self._listers:
            heard = state.site.name in lists
        else:
            online = [witness for witness in self._listers if witness not in self.tick.offline]
            heard = len(lists) > max(0, len(online) - 1) // 3
        if not (heard and (own := state.own(UpdateCommitment))):
            return ()
        mine = ListedCommitment(state.site.name, own[0].message.update, own[0].envelope.signature)
        registry = context.registry
        return first_of_each(
            [[mine], *(signed.message.commitments for signed, *_ in lists.values())],
            context.trainers,
            signature_check(registry, context.job_entry, context.round, registry.position),
        )
