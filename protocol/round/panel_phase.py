"""A round with panels, from its cut-off to its close. A site inspects only its own panel's updates.

The panels are drawn from the salts of all the updates that the cut-off names. If one is kept back,
there are no panels and every site checks every update, so withholding cannot buy another draw.
"""

from collections.abc import Iterator

from fedjury.protocol.codec import digest
from fedjury.protocol.messages import Attestation, Message, SignedMessage, Update, Withdrawal
from fedjury.protocol.round.actions import Action
from fedjury.protocol.round.close_phase import ClosePhase
from fedjury.protocol.round.cutoff import majority
from fedjury.protocol.round.delegation import Delegation
from fedjury.protocol.round.state import Pending, RoundState
from fedjury.protocol.round.timeouts import Tick
from fedjury.protocol.work import Inspection


class PanelPhase(ClosePhase):
    def __init__(self, state: RoundState, tick: Tick) -> None:
        super().__init__(state, tick)
        self._delegation = Delegation(state, tick)
        self._delegated: dict[str, Inspection | None] = {}
        """By trainer: what its panel attests, or None while that is awaited."""

    def actions(self) -> Iterator[Action]:
        state = self.state
        updates = {trainer: u for trainer in self._counted if (u := state.counted(trainer))}
        if missing := self._counted.keys() - updates.keys():
            is_lost = missing & state.all(Withdrawal).keys()
            if not (is_lost or self._delegation.is_late("draw", missing)):
                self._delegated = dict.fromkeys(updates)
        else:
            yield from self._delegate(updates)
        yield from super().actions()
        if missing and self._delegated and state.progress.phase == "training":
            state.progress.waiting_for = tuple(sorted(missing))  # The rest only await the draw.

    def _delegate(self, updates: dict[str, SignedMessage[Update]]) -> Iterator[Action]:
        state, delegation = self.state, self._delegation
        panels = self.context.draw([signed.message.salt for signed in updates.values()])
        found = {
            t: state.inspections[u.id] for t, u in updates.items() if u.id in state.inspections
        }
        mates = next((panel for panel in panels if state.site.name in panel), ())
        is_due = len(found.keys() & mates) >= majority(mates)
        for panel in panels:
            work = digest("inspect", [updates[trainer].id for trainer in panel])
            if found.keys() >= {*panel}:
                own = Attestation(work, inspections=tuple(found[trainer] for trainer in panel))
                yield from delegation.attest(own, panel)
            elif panel == mates:
                continue
            elif attested := delegation.attested(work, panel):
                self._delegated.update(zip(panel, attested.inspections, strict=True))
            elif not delegation.has_failed(work, panel, is_due):
                self._delegated.update(dict.fromkeys(panel))

    def _inspection(
        self, signed: SignedMessage[Message], by_panels: bool = True
    ) -> Pending[Inspection | None]:
        if by_panels and signed.author in self._delegated:
            return self.state.inspections.get(signed.id, self._delegated[signed.author])
        return (yield from super()._inspection(signed))
