"""What the members' stances add up to."""

from collections.abc import Iterable, Mapping

from fedjury.node.runtime.text import listed
from fedjury.node.succession.messages import Stance, Wish
from fedjury.protocol.ledger import Domain
from fedjury.protocol.registry import Registry
from fedjury.protocol.succession import Move, Statement, signers

Signed = Mapping[Statement, set[str]]

HOW_TO_MOVE = "the members must each run `fedjury move DIR --to NAME`, naming a new host"


def signed_statements(registry: Registry, ledger: Domain, stances: Iterable[Stance]) -> Signed:
    """Who is shown to have signed which statement about a ledger, whether or not enough have."""
    shown: dict[Statement, set[bytes]] = {}
    for stance in stances:
        draft = [Move(stance.draft, stance.signatures)] if stance.draft else []
        about = (move for move in (*stance.moves, *draft) if move.statement.ledger == ledger)
        if move := next(about, None):
            shown.setdefault(move.statement, set()).update(move.signatures)
    return {s: set(signers(registry, s.to_sign, found)) for s, found in shown.items()}


def rivalry(signed: Signed, draft: Statement, own_name: str) -> str:
    """Why a site must not sign a draft; empty if it may."""
    for other, names in signed.items():
        if other != draft and own_name in names:
            return f"it signed a move to {other.leader} before it was restored, and signs no other"
        if other != draft and draft.leader in names:
            return f"{draft.leader} has signed another statement; agree on another leader"
    return ""


def split(registry: Registry, ours: Move, other: Move) -> str:
    """What to make of a peer that claims another successor for a ledger."""
    one, two = (signers(registry, m.statement.to_sign, m.signatures) for m in (ours, other))
    claim = (
        f"it claims another move, to {other.statement.leader}, than the one to "
        f"{ours.statement.leader} that this site made"
    )
    if twice := sorted(one.keys() & two.keys()):
        return f"{claim}; {listed(twice)} signed both, which splits the federation"
    return f"{claim}; no member is shown to have signed both, so it may lie"


def if_host_is_lost(host: str) -> str:
    return f"{host} hosts the ledger; if it is gone for good, {HOW_TO_MOVE}"


def described(wish: Wish) -> str:
    where = " --ledger URL" * wish.external
    return f"move the federation (`fedjury move DIR --to {wish.leader}{where}`)"
