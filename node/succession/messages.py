"""What members tell and ask each other about a move, and what a site keeps of it."""

from typing import Annotated

from msgspec import Meta

from fedjury.protocol.codec import Count, Name, Signature, Value
from fedjury.protocol.ledger import Domain
from fedjury.protocol.succession import Move, Statement


class Wish(Value, frozen=True):
    """What an operator has agreed to."""

    leader: Name
    external: bool = False
    """Whether the leader deploys the registry on a network, rather than hosting it."""
    abandon: bool = False
    """Whether to sign even if the move drops something that this site's ledger has."""

    def matches(self, other: "Wish | None") -> bool:
        return other is not None and (other.leader, other.external) == (self.leader, self.external)


class Pledge(Value, frozen=True):
    """A site's part in leaving one ledger. It is on the disk before anyone hears of it."""

    ledger: Domain
    wish: Wish | None = None
    signed: Statement | None = None
    signatures: tuple[Signature, ...] = ()
    """Those that it had seen by then. The leader's is among them, in case the leader is lost."""


class Stance(Value, frozen=True, tag="stance"):
    """Answered with the peer's own. All but `moves` is about the ledger that those lead to."""

    moves: tuple[Move, ...] = ()
    wish: Wish | None = None
    paused: bool = False
    entries: Count = 0
    last_entry: bytes = b""
    """Its hash."""
    draft: Statement | None = None
    objection: Annotated[str, Meta(max_length=1000)] = ""
    agreements: tuple[Signature, ...] = ()
    signatures: tuple[Signature, ...] = ()
    host_has_left: bool = False
    """Said by the host itself. The ledger cannot show it, since a host must stay a member."""


class GetBlocks(Value, frozen=True, tag="blocks"):
    """Answered with a Page of the peer's copy of an embedded chain, present or past."""

    ledger: Domain
    after: Count


class GetEntries(Value, frozen=True, tag="entries"):
    """Answered with some of the peer's entries. They prove nothing by themselves."""

    after: Count


Question = Stance | GetBlocks | GetEntries
