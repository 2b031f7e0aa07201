"""An operator's agreement to move the federation to another ledger."""

from msgspec.structs import replace

from fedjury.node.admin.commands import MoveFederation, Moving
from fedjury.node.config.home import Home, load
from fedjury.node.driver.node import Node
from fedjury.node.runtime.text import listed
from fedjury.node.succession.messages import Pledge, Wish
from fedjury.node.succession.mover import Mover
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.succession import needed


async def agree(node: Node, mover: Mover, home: Home | None, request: MoveFederation) -> Moving:
    """Raises FedjuryError."""
    members, leader, wish = node.registry.profiles(), request.leader, None
    moving = Moving(moves=len(mover.ledgers.moves), needed=needed(len(members)), running=node.works)
    if leader:
        if node.name not in members:
            raise FedjuryError(
                "this site's copy of the ledger does not list it as a member; if the copy is lost, "
                "restore it from a backup"
            )
        if leader not in members:
            raise FedjuryError(f"{leader!r} is not a member; choose from {listed(members)}")
        if not members[leader].endpoints and len(members) > 1:
            raise FedjuryError(f"{leader} has no open port, so it cannot lead a move")
        wish = Wish(leader, request.access is not None, request.abandon)
        if home and _followed_unasked(home, wish):
            await mover.wish(None)
            return replace(moving, already=True)
        signed = mover.ledgers.pledge.signed
        if home and request.access and not (signed and signed.leader != leader):
            home.next.save_access(request.access)
    await mover.wish(wish)
    return moving


def _followed_unasked(home: Home, wish: Wish) -> bool:
    """An operator who comes after enough others means their move, not a further one."""
    membership = home.membership()
    if not membership.moves:
        return False
    last = membership.moves[-1].statement
    pledge = load(home.pledge_file, Pledge) if home.pledge_file.exists() else None
    has_spoken = pledge and (
        pledge.ledger == membership.ledger
        or (pledge.ledger == last.ledger and wish.matches(pledge.wish))
    )
    return wish.matches(Wish(last.leader, membership.host is None)) and not has_spoken
