"""Which invitations still hold. The registry lists them all until they are used."""

import time
from collections.abc import Iterable

from fedjury.contracts.mirror import Mirror
from fedjury.node.admin.motions import is_governed
from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.transport.peers import Caller
from fedjury.node.transport.wire import Request
from fedjury.protocol.ledger import Carried, Entry, Invite, Started
from fedjury.protocol.registry import Registry


def lapsed_invitations(entries: Iterable[Entry]) -> set[bytes]:
    """By address: the founder's own, once the first job has started."""
    founders: set[bytes] = set()
    governed = False
    for entry in entries:
        match entry.event:
            case Started():
                governed = True
            case Carried(Invite(address)) if governed:
                founders.discard(address)
            case Carried(Invite(address)):
                founders.add(address)
    return founders if governed else set()


class InviteeFilter:
    """At the embedded chain's host: a guest who can no longer join may not read the ledger."""

    def __init__(self, registry: Registry, mirror: Mirror) -> None:
        self._registry = registry
        self._mirror = mirror
        self._lapsed: set[bytes] = set()
        self._governed = False

    async def screen(self, caller: Caller, request: Request) -> None:
        """Raises PeerError."""
        if caller.kind != "invitee":
            return
        if not self._governed and is_governed(self._registry):
            self._governed, self._lapsed = True, lapsed_invitations(self._mirror.entries())
        for address, invite in self._registry.invitations.items():
            if invite.certificate == caller.certificate:
                if invite.expires <= time.time():
                    raise PeerError("the invitation has expired; ask for a new one")
                if address in self._lapsed:
                    raise PeerError(
                        "the invitation lapsed when the first job started; ask for a new one"
                    )
