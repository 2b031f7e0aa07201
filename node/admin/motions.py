"""Where the members' votes stand."""

import datetime

from fedjury.node.admin.job_selection import short
from fedjury.node.runtime.text import listed
from fedjury.protocol.codec import Value, digest
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Cancel, Grant, Invite, Motion, Remove
from fedjury.protocol.registry import Registry


class Ballot(Value, frozen=True, kw_only=True, omit_defaults=False):
    id: str
    """What `fedjury members --vote` takes."""
    subject: str
    carried: bool
    voters: tuple[str, ...]
    """Those in favour, while it is undecided."""
    needed: int
    """How many more votes it takes."""
    undecided: tuple[str, ...]

    def outcome(self) -> str:
        if self.carried:
            return f"The motion to {self.subject} is carried."
        votes = "one more vote" if self.needed == 1 else f"{self.needed} more votes"
        return (
            f"The motion to {self.subject} needs {votes}, from among {listed(self.undecided)}: "
            f"fedjury members DIR --vote {self.id}"
        )


def is_carried(registry: Registry, motion: Motion) -> bool:
    match motion:
        case Invite(address):
            return registry.invitations.get(address) == motion and motion not in registry.motions
        case Remove(member):
            return registry.is_removed(member)
        case Cancel(job):
            return registry.jobs[job].state == "cancelled"
        case Grant(job):
            return motion in registry.jobs[job].grants


def ballot(registry: Registry, motion: Motion) -> Ballot:
    carried, in_favour = is_carried(registry, motion), registry.motions.get(motion, ())
    electorate = [] if carried else registry.electorate(motion)
    voters = tuple(name for name in electorate if name in in_favour)
    undecided = tuple(name for name in electorate if name not in in_favour)
    return Ballot(
        id=_full_id(motion)[:16],
        subject=_subject(motion),
        carried=carried,
        voters=voters,
        # Removals can make a majority of old votes, but only another vote carries the motion.
        needed=0 if carried else max(1, len(electorate) // 2 + 1 - len(voters)),
        undecided=undecided or voters,
    )


def open_motions(registry: Registry, now: float) -> list[Motion]:
    """The undecided ones that could still be carried."""

    def is_open(motion: Motion) -> bool:
        match motion:
            case Invite(address, expires=expires, name=name):
                return (
                    expires > now and name not in registry.members and not registry.is_used(address)
                )
            case Grant(job) if registry.jobs[job].is_dismissed(motion):
                return False
            case Cancel(job):
                return not registry.jobs[job].has_ended
        return not is_carried(registry, motion)

    return list(filter(is_open, registry.motions))


def open_invitations(registry: Registry, now: float) -> list[Invite]:
    """Those that admit a site, and then those that still await votes."""
    carried = [
        i for i in registry.invitations.values() if not registry.invitation_fault(i.address, now)
    ]
    return carried + [m for m in open_motions(registry, now) if isinstance(m, Invite)]


def invitation_id(address: bytes) -> str:
    return address.hex()[:12]


def find_motion(registry: Registry, name: str) -> Motion | None:
    """The undecided motion with this id. Raises FedjuryError."""
    prefix = name.strip().lower()
    found = [m for m in registry.motions if len(prefix) >= 8 and _full_id(m).startswith(prefix)]
    if len(found) > 1:
        raise FedjuryError(f"several motions begin with {name}; give more of the id")
    return found[0] if found else None


def invitation_for(registry: Registry, address: bytes) -> Invite:
    """The one that was just made for this one-time key, carried or not."""
    motions = (*registry.invitations.values(), *registry.motions)
    return next(m for m in motions if isinstance(m, Invite) and m.address == address)


def format_time(seconds: int) -> str:
    """Another member may have named a time beyond the calendar."""
    latest = min(seconds, 253_370_764_800)
    return f"{datetime.datetime.fromtimestamp(latest, datetime.UTC):%Y-%m-%d %H:%M} UTC"


def _full_id(motion: Motion) -> str:
    return digest("motion", motion).hex()


def _subject(motion: Motion) -> str:
    match motion:
        case Invite(name=name):
            return f"invite {name or 'a site under any name'}"
        case Remove(member):
            return f"remove {member}"
        case Cancel(job):
            return f"cancel job {short(job)}"
        case Grant(job, auditor):
            return f"let {auditor} audit job {short(job)}"
