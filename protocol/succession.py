"""Succession: the statement by which a federation's members move it to another ledger.

The successor starts from a copy of the old ledger's entries, so the federation has one history
however often it moves. Its first ledger stays its name in all that is signed or sealed.

Any two sets of `needed` signers share more members than may be dishonest, and an honest member
signs one statement for each ledger. So a ledger has at most one successor.
"""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from fedjury.protocol.codec import Count, Digest, Name, Signature, Value, digest, encode
from fedjury.protocol.crypto.keys import recover
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import Domain, Entry, Moved
from fedjury.protocol.registry import Registry, by_call


class Statement(Value, frozen=True):
    ledger: Domain
    """The one that ends."""
    block: Count
    """Its last block that counts."""
    successor: Domain
    leader: Name
    """Who set the successor up, and hosts it if it is an embedded chain."""
    entries: Count
    size: Count
    history: Digest
    """Of what the successor inherits: so many entries, in so many bytes."""

    @classmethod
    def of(cls, ledger: Domain, inherited: Sequence[Entry]) -> "Statement":
        """`inherited` is from `inheritance`."""
        *_, last, moved = inherited
        assert isinstance(moved.event, Moved)
        history, successor = encode(inherited), moved.event.successor
        named = digest("history", history)
        return cls(ledger, last.block, successor, moved.author, len(inherited), len(history), named)

    def inherits(self, entries: Sequence[Entry]) -> list[Entry] | None:
        """What the successor inherits, if these entries begin with the history that it names."""
        if not 1 < self.entries <= len(entries) + 1:
            return None
        inherited = inheritance(entries[: self.entries - 1], self.leader, self.successor)
        return inherited if Statement.of(self.ledger, inherited) == self else None

    @property
    def to_agree(self) -> bytes:
        """What a member signs to say that it has checked this draft. That binds it to nothing."""
        return digest("succession draft", self)

    @property
    def to_sign(self) -> bytes:
        return digest("succession", self)


class Move(Value, frozen=True):
    statement: Statement
    signatures: tuple[Signature, ...]


def present_ledger(first: Domain, moves: Sequence[Move]) -> Domain:
    return moves[-1].statement.successor if moves else first


def needed(members: int) -> int:
    """More than (n + f) / 2, where f of the n members may be dishonest."""
    return (members + max(0, members - 1) // 3) // 2 + 1


def signers(registry: Registry, signed: bytes, signatures: Iterable[bytes]) -> dict[str, bytes]:
    """The present members' signatures among these, by name."""
    found = {}
    for signature in signatures:
        with suppress(InvalidError):
            if name := registry.accounts.get(recover(signed, signature)):
                found[name] = signature
    return found


def is_enough(registry: Registry, signed: bytes, signatures: Iterable[bytes]) -> bool:
    return len(signers(registry, signed, signatures)) >= needed(len(registry.accounts))


def inheritance(entries: Sequence[Entry], leader: str, successor: Domain) -> list[Entry]:
    return [*entries, Entry(leader, Moved(successor), bytes(20), 0, entries[-1].time, bytes(32))]


def registry_of(first: Domain, entries: Iterable[Entry]) -> Registry:
    """For entries that have been checked before. It holds none of their sealed values."""
    registry = Registry.for_rules(first)
    for call in by_call(entries):
        registry.apply_call(call, verify_signatures=False)
    return registry


def shared(one: Sequence[Entry], other: Sequence[Entry]) -> int:
    """How many entries two histories begin with alike."""
    differences = (n for n, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
    return next(differences, min(len(one), len(other)))


def loss(own: Registry, other: Registry) -> str:
    """What a site would give up for a history that does not contain its own; empty if nothing.

    Provenance entries and open votes do not count: the daemons or the members make them again.
    """
    if own.profiles() != other.profiles():
        return "it has other members, keys or addresses"
    for job in own.jobs.values():
        there, short = other.jobs.get(job.id), job.id.hex()[:12]
        if job.started_at and not (there and there.started_at):
            return f"it lacks the start of job {short}"
        if there and len(there.quorum_certificates) < len(job.quorum_certificates):
            return f"it lacks round {len(there.quorum_certificates) // 2 + 1} of job {short}"
        if there and job.state == "cancelled" != there.state:
            return f"it lacks the end of job {short}"
        if there and job.dismissed - there.dismissed:
            return f"it lacks the withdrawal of a grant for job {short}"
    if any(map(own.is_used, other.invitations)):
        return "it lacks the withdrawal of an invitation"
    return ""
