"""An invitee who can no longer join may not read the ledger."""

import time

from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.transport.peers import Caller
from fedjury.node.transport.wire import Request
from fedjury.protocol.registry import Registry


async def refuse_lapsed_invitee(registry: Registry, caller: Caller, request: Request) -> None:
    """The request filter of the embedded chain's host. Raises PeerError."""
    if caller.kind != "invitee":
        return
    for address, invite in registry.invitations.items():
        if invite.certificate == caller.certificate and (
            fault := registry.invitation_fault(address, time.time())
        ):
            raise PeerError(f"{fault}; ask for a new one")
