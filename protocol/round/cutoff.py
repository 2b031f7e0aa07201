"""The cut-off: the point on the ledger that fixes a round's updates, before any is seen.

A trainer first sends only a commitment to its update. When it has waited for the others', it lists
them in its provenance entry. The cut-off falls once a majority of the trainers have made their
entries: an update counts only if one of those lists it, and no honest trainer reveals its own
until then. One of a majority is honest, so nobody who was in time is left out. The ledger orders
the entries, so nodes whose waits ended differently still find the same cut-off.
"""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass

from fedjury.protocol.codec import Value, decode, encode
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import Provenance
from fedjury.protocol.messages import Envelope, ListedCommitment, UpdateCommitment, read
from fedjury.protocol.registry import JobEntry, Registry


class EntryBody(Value, frozen=True, array_like=True):
    """The `model` of a provenance entry."""

    epoch_log: bytes
    """Sealed."""
    commitments: tuple[ListedCommitment, ...]
    """Not sealed, or a trainer could hold up the round by keeping its key."""


def entry_body(entry: Provenance) -> EntryBody:
    """In a job of format 1, and from a cheat, it lists nothing."""
    try:
        return decode(EntryBody, entry.model)
    except InvalidError:
        return EntryBody(entry.model, ())


def majority(members: Collection[str]) -> int:
    return min(len(members), len(members) // 2 + 1)


@dataclass(frozen=True)
class Cutoff:
    position: int
    commitments: dict[str, bytes]
    """By trainer. Of two by one trainer, the one that was listed first."""


def find_cutoff(
    registry: Registry, job_entry: JobEntry, round: int, trainers: Collection[str]
) -> Cutoff | None:
    """Once there is one, no later entry changes it."""
    opened, entries = job_entry.opened_at(round), job_entry.provenance_order.get(round, {})
    if len(entries) < majority(list(filter(job_entry.takes_part, trainers))):
        return None
    departures = (at for at in job_entry.departed.values() if at > opened)
    for position in sorted((opened, *entries.values(), *departures)):
        present = [trainer for trainer in trainers if job_entry.takes_part(trainer, position)]
        entered = [trainer for trainer, at in entries.items() if at <= position]
        if len(set(entered).intersection(present)) >= majority(present):
            calls = (job_entry.provenance[trainer, round].event for trainer in entered)
            lists = (entry_body(c).commitments for c in calls if isinstance(c, Provenance))
            is_signed = signature_check(registry, job_entry, round, position)
            listed = first_of_each(lists, present, is_signed)
            return Cutoff(position, {c.trainer: c.update for c in listed})
    return None


def first_of_each(
    lists: Iterable[Iterable[ListedCommitment]],
    trainers: Collection[str],
    is_signed: Callable[[ListedCommitment], bool],
) -> tuple[ListedCommitment, ...]:
    """Each trainer's first true commitment. A list gets one try for each trainer."""
    found: dict[str, ListedCommitment] = {}
    for commitments in lists:
        by_trainer = {listed.trainer: listed for listed in commitments}
        for trainer in trainers:
            if trainer not in found and trainer in by_trainer and is_signed(by_trainer[trainer]):
                found[trainer] = by_trainer[trainer]
    return tuple(found[trainer] for trainer in trainers if trainer in found)


def signature_check(
    registry: Registry, job_entry: JobEntry, round: int, position: int
) -> Callable[[ListedCommitment], bool]:
    """By the keys that a trainer had from the round's opening to a position, and no later one."""

    def is_signed(listed: ListedCommitment) -> bool:
        body = encode(UpdateCommitment(listed.update))
        envelope = Envelope(1, listed.trainer, job_entry.id, round, body, listed.signature)
        profiles = registry.members[listed.trainer].profiles(job_entry.opened_at(round), position)
        try:
            return read(registry.domain, envelope).signer in {p.address for p in profiles}
        except InvalidError:
            return False

    return is_signed
