"""An invitee who can no longer join may not read the ledger."""

import time

from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.transport.peers import Caller
from fedjury.node.transport.wire import Request
from fedjury.protocol.registry import Registry


class InviteeFilter:
    """For the embedded chain's host."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def filter_request(self, caller: Caller, request: Request) -> None:
        """Raises PeerError."""
        if caller.kind != "invitee":
            return
        for address, invite in self._registry.invitations.items():
            if invite.certificate == caller.certificate and (
                fault := self._registry.invitation_fault(address, time.time())
            ):
                raise PeerError(f"{fault}; ask for a new one")
