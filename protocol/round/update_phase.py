"""A round until its cut-off: train, commit to the update, and enter the commitments."""

from collections.abc import Iterator

from fedjury.protocol.messages import (
    CommitmentList,
    ListedCommitment,
    SignedMessage,
    Update,
    UpdateCommitment,
    commitment_to,
)
from fedjury.protocol.round.actions import Action, EnterProvenance, TrainUpdate
from fedjury.protocol.round.cutoff import first_of_each, majority, signature_check
from fedjury.protocol.round.phase import Phase
from fedjury.protocol.round.progress import Progress
from fedjury.protocol.round.state import Pending, RoundState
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
            if context.groups:
                yield from state.send(update, witnesses)
            entered = (name, context.round) in context.job_entry.provenance
            if not entered and (listed := self._to_enter()) is not None:
                yield EnterProvenance(update, listed)
        elif name in context.trainers:
            state.progress = Progress("training", context.aggregators[0], (name,))
            yield TrainUpdate()

    def _list(self) -> Iterator[Action]:
        state, context = self.state, self.context
        wait, arrived = state.wait("commitments", state.began), (yield from self._arrived())
        expected = state.present(context.trainers)
        wait.review(self.tick, expected, arrived, majority(expected), self.deadlines("trainer"))
        if wait.ended_at is None:
            self.show_progress("training", context.aggregators, wait.missing)
            return
        unentered = [t for t in expected if (t, context.round) not in context.job_entry.provenance]
        self.show_progress("training", context.aggregators, unentered)
        listed = tuple(
            ListedCommitment(signed.author, signed.message.update, signed.envelope.signature)
            for signed in arrived.values()
        )
        others = [t for t in context.trainers if t not in self._listers]
        yield from state.publish(CommitmentList(listed), others)

    def _arrived(self) -> Pending[dict[str, SignedMessage[UpdateCommitment]]]:
        """A masked update is in once its model is here: without it, its group's sum is lost."""
        state, arrived = self.state, {}
        for trainer, (signed, *_) in state.all(UpdateCommitment).items():
            updates = state.all(Update).get(trainer, ())
            masked = next((u for u in updates if u.id == signed.message.update), None)
            if not self.context.groups or (masked and (yield from self.inspect(masked))):
                arrived[trainer] = signed
        return arrived

    def _to_enter(self) -> tuple[ListedCommitment, ...] | None:
        """None until this site has an honest witness's list: its own, or one among enough."""
        state, context = self.state, self.context
        lists = state.all(CommitmentList)
        if state.site.name in self._listers:
            heard = state.site.name in lists
        else:
            online = [witness for witness in self._listers if witness not in self.tick.offline]
            heard = len(lists) > max(0, len(online) - 1) // 3
        if not (heard and (own := state.own(UpdateCommitment))):
            return None
        name, registry = state.site.name, context.registry
        mine = ListedCommitment(name, own[0].message.update, own[0].envelope.signature)
        # Were it to list its own masked update and then go down, nobody might have the model.
        listable = [t for t in context.trainers if t != name or not context.groups]
        return first_of_each(
            [[mine], *(signed.message.commitments for signed, *_ in lists.values())],
            listable,
            signature_check(registry, context.job_entry, context.round, registry.position),
        )
