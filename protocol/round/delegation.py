"""Work that one panel does for all the sites.

A result counts once every member of the panel attests it. If they differ, or one is late, a site
does that work itself. So a cheat can cost the others bytes and time, but cannot change a result.
"""

from collections.abc import Iterable, Iterator, Sequence

from fedjury.protocol.codec import encode
from fedjury.protocol.messages import Attestation, Message, SignedMessage
from fedjury.protocol.round.actions import Action
from fedjury.protocol.round.state import RoundState
from fedjury.protocol.round.timeouts import Tick, Timeouts


class Delegation:
    def __init__(self, state: RoundState, tick: Tick) -> None:
        self._state, self._tick = state, tick
        self._timeouts = Timeouts(state.context, tick)
        self._began = state.wait("updates", tick.now).began

    def _said(self, work: bytes, panel: Sequence[str]) -> dict[str, SignedMessage[Message]]:
        found = ((member, self._state.in_slot(member, "attestation", work)) for member in panel)
        return {member: signed for member, signed in found if signed}

    def attested(self, work: bytes, panel: Sequence[str]) -> Attestation | None:
        said = list(self._said(work, panel).values())
        if len(said) < len(panel) or len({signed.envelope.body for signed in said}) > 1:
            return None
        assert isinstance(said[0].message, Attestation)
        return said[0].message

    def has_failed(self, work: bytes, panel: Sequence[str], is_due: bool) -> bool:
        """`is_due` once this site has done its own share, which shows how long one takes."""
        said = self._said(work, panel)
        if len({signed.envelope.body for signed in said.values()}) > 1:
            return True
        if not is_due:
            return False
        silent = [member for member in panel if member not in said]
        if self.is_late(work, silent):
            return True
        self._state.unattested.update(silent)
        return False

    def is_late(self, purpose: object, members: Iterable[str]) -> bool:
        """Whether any of them is. Their time runs from the first call for this purpose."""
        state, tick = self._state, self._tick
        since = state.wait(("delegated", purpose), tick.now).began
        return any(
            not state.present([member])
            or tick.reached(self._timeouts.for_share(member, since, since - self._began))
            for member in members
        )

    def attest(self, own: Attestation, panel: Sequence[str]) -> Iterator[Action]:
        """Set this site's result beside the panel's word, and tell the others if it is a member."""
        state, body = self._state, encode(own)
        if state.site.name in panel:
            yield from state.publish(own, state.context.job_entry.witnesses)
        for member, signed in self._said(own.work, panel).items():
            if signed.envelope.body != body and member != state.site.name:
                yield from state.dispute(
                    "it attested a result that the updates do not give", signed
                )
