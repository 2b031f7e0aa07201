"""A summed round from its cut-off to its close: unmask each group's sum, and assign those.

The updates are masked, so they went out before the cut-off. That is the one list of contributors.
"""

from collections.abc import Iterable, Iterator

from fedjury.protocol.messages import (
    Assignment,
    GroupSum,
    MaskSeeds,
    Message,
    SignedMessage,
    Unmasking,
    Update,
)
from fedjury.protocol.privacy import secure_sum
from fedjury.protocol.privacy.secure_sum import Group
from fedjury.protocol.round import validate
from fedjury.protocol.round.actions import Action, OpenSum, Sign, UnmaskSum
from fedjury.protocol.round.close_phase import ClosePhase
from fedjury.protocol.round.state import Pending

Updates = dict[str, SignedMessage[Update]]


class SummedPhase(ClosePhase):
    def _reveal(self) -> Iterator[Action]:
        state, witnesses = self.state, self.context.job_entry.witnesses
        if update := state.own_update():
            yield from state.send(update, witnesses)
        group = self.context.group_of.get(state.site.name)
        if own := state.own(Unmasking):
            yield from state.send(own[0], witnesses)
        elif group and (updates := (yield from self._gather(group))):
            dealt = self._dealt(updates)
            if len(dealt) >= group.least:
                yield UnmaskSum(dealt)

    def _gather(self, group: Group) -> Pending[Updates | None]:
        """The group's updates that the cut-off names; None until all are here, {} if too few."""
        state = self.state
        named = {m: self._counted[m] for m in group.members if m in self._counted}
        if len(named) < group.least:
            return {}
        yield from state.fetch_messages(named.values(), self.context.aggregators[0])
        updates = {member: signed for member in named if (signed := state.counted(member))}
        return updates if len(updates) == len(named) else None

    def _dealt(self, updates: Updates) -> secure_sum.Dealt:
        messages = {member: signed.message for member, signed in updates.items()}
        return validate.contributors(self.context, messages)

    def _await_updates(self) -> Iterator[Action]:
        """A member is in once its group's sum is, or once it has done all that it can."""
        expected: list[str] = []
        arrived: list[str] = []
        for group in self.context.groups:
            updates = yield from self._gather(group)
            if updates is None:
                expected += (member for member in group.members if member in self._counted)
            elif len(dealt := self._dealt(updates)) >= group.least:
                expected += dealt
                arrived += yield from self._open(group, updates)
        present = self.state.present(expected)
        self._updates.review(self.tick, present, arrived, 0, self._for_sum)

    def _for_sum(self, member: str, since: float, _: float) -> float:
        """Fetching and adding up the updates is given time by how long it took to get them."""
        return self.timeouts.for_work(member, since, since - self.state.began)

    def _open(self, group: Group, updates: Updates) -> Pending[list[str]]:
        """Return the members who are in."""
        state, dealt = self.state, self._dealt(updates)
        if signed := self._own_seeds(group):
            if not (yield from self._sum(group.name, signed.message.seeds, updates.values())):
                return []
            self._inspected |= updates
            self._found |= {name: state.inspections[u.id] for name, u in updates.items()}
            return list(updates)
        offered = (s.message for messages in state.all(MaskSeeds).values() for s in messages)
        seeds = next(
            (
                m.seeds
                for m in offered
                if m.group == group.name and secure_sum.opens(group, dealt, m.seeds)
            ),
            None,
        )
        unmaskings = [s for messages in state.all(Unmasking).values() for s in messages]
        answers = ((signed.author, signed.message.shares) for signed in unmaskings)
        if seeds := seeds or secure_sum.recover(group, dealt, answers):
            yield Sign(MaskSeeds(group.name, seeds))
            return []
        return [signed.author for signed in unmaskings if signed.author in dealt]

    def _own_seeds(self, group: Group) -> SignedMessage[MaskSeeds] | None:
        return next((s for s in self.state.own(MaskSeeds) if s.message.group == group.name), None)

    def _sum(
        self, group: str, seeds: bytes, updates: Iterable[SignedMessage[Update]]
    ) -> Pending[GroupSum | None]:
        updates, inspected = tuple(updates), True
        for signed in updates:
            inspected &= yield from self.inspect(signed)
        if inspected and group not in self.state.sums:
            yield OpenSum(group, seeds, updates)
        return self.state.sums.get(group) if inspected else None

    def _verify(self, assignment: Assignment, source: str) -> Pending[bool]:
        if not (yield from super()._verify(assignment, source)):
            return False
        complete = True
        for claimed in assignment.sums:
            members = (m for m in self._counted if self.context.group_of[m].name == claimed.group)
            updates = (signed for member in members if (signed := self.state.counted(member)))
            if found := (yield from self._sum(claimed.group, claimed.seeds, updates)):
                validate.check_sum(claimed, found)
            else:
                complete = False
        return complete

    def _to_forward(self, trainers: Iterable[str]) -> Iterator[SignedMessage[Message]]:
        """With a group's seeds, the aggregator can fetch the rest."""
        for group in dict.fromkeys(self.context.group_of[trainer] for trainer in trainers):
            if signed := self._own_seeds(group):
                yield signed

    def _sums(self) -> tuple[GroupSum, ...]:
        opened = dict.fromkeys(self.context.group_of[trainer].name for trainer in self._inspected)
        return tuple(self.state.sums[name] for name in opened)
