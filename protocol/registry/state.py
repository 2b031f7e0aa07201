"""What the ledger's entries add up to: members, motions, jobs and their settled rounds."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, Literal, cast

from msgspec.structs import replace

from fedjury.protocol import ledger
from fedjury.protocol.crypto.sealing import key_needed
from fedjury.protocol.job import Role
from fedjury.protocol.ledger import Domain, Entry, Motion, Profile, Stage
from fedjury.protocol.registry.by_round import BLOCK_ROUNDS, ByRound, Marks

JobState = Literal["proposed", "running", "finished", "cancelled"]

EVERY_ROUND = 2**32
TOPICS = 16
"""No release reads a post with this topic or a higher one."""


@dataclass
class Member:
    """Positions count the ledger's entries, so every node agrees on them."""

    name: str
    profile: Profile
    retired: dict[bytes, int] = field(default_factory=dict)
    """Former addresses, and the position at which each was replaced."""
    removed_at: int | None = None
    former: list[tuple[Profile, int]] = field(default_factory=list)
    """Each profile that it has had before, and the position at which that was replaced."""

    def profiles(self, since: int, until: int) -> list[Profile]:
        """Those in force from one position to another, oldest first."""
        history = [*self.former, (self.profile, until + 1)]
        last = next(place for place, (_, replaced) in enumerate(history) if replaced > until)
        return [profile for profile, replaced in history[: last + 1] if replaced > since]

    def signs_with(self, address: bytes, since: int) -> bool:
        """Whether the address has been this member's at any time after a position."""
        return address == self.profile.address or self.retired.get(address, -1) > since


@dataclass(frozen=True)
class QuorumCertificate:
    entry: Entry
    settle: ledger.Settle
    signers: tuple[str, ...]
    position: int


@dataclass
class JobEntry:
    """A job, as far as the ledger shows it to anyone."""

    entry: Entry
    submit: ledger.Submit
    approvals: set[str]
    state: JobState = "proposed"
    started_at: int = 0
    quorum_certificates: ByRound[tuple[int, Stage], QuorumCertificate] = field(
        default_factory=lambda: ByRound(tuple[tuple[int, Stage], QuorumCertificate], itemgetter(0))
    )
    provenance: ByRound[tuple[str, int], Entry] = field(
        default_factory=lambda: ByRound(tuple[tuple[str, int], Entry], itemgetter(1))
    )
    """By trainer and round."""
    provenance_order: ByRound[int, dict[str, int]] = field(
        default_factory=lambda: ByRound(tuple[int, dict[str, int]], int)
    )
    """Those entries' positions, by round and trainer."""
    provenance_keys: dict[str, list[bytes]] = field(default_factory=dict)
    """The fingerprints of those that each trainer has sealed with, as many as an honest one has."""
    posts: dict[tuple[str, int], bytes] = field(default_factory=dict)
    """Sealed, by member and topic."""
    grants: list[ledger.Grant] = field(default_factory=list)
    """Those in force."""
    dismissed: set[bytes] = field(default_factory=set)
    """As `Dismiss.auditor`."""
    departed: dict[str, int] = field(default_factory=dict)
    """The position at which each site withdrew, left or was removed."""
    submitted_at: int = 0
    shed_rounds: int = 0
    """The entries of the rounds up to this one are held without their sealed values."""
    is_marked: bool = False
    """Whether only the rules read it, so that it holds one bit for each entry of a round."""

    def __post_init__(self) -> None:
        self.id = self.submit.job
        self.submitter = self.entry.author
        self.roles: dict[str, tuple[Role, ...]] = dict(self.submit.roster)
        self.witnesses = tuple(name for name, roles in self.roles.items() if "witness" in roles)

    def takes_part(self, site: str, position: int | None = None) -> bool:
        """Whether a site of the roster was still in the job at a position, by default the last."""
        return site not in self.departed or (
            position is not None and position < self.departed[site]
        )

    def shed(self, rounds: int) -> None:
        """Let go of the sealed job, and of the first rounds' sealed values, even future ones."""
        if self.submit.sealed:
            self.submit = replace(self.submit, sealed=b"")
            self.entry = replace(self.entry, event=self.submit)
        for round in range(self.shed_rounds + 1, min(rounds, self.current_round) + 1):
            for trainer in self.provenance_order.get(round, ()):
                self.provenance[trainer, round] = _bare(self.provenance[trainer, round])
            for stage in ("close", "record"):
                if full := self.quorum_certificates.get((round, stage)):
                    entry = _bare(full.entry)
                    assert isinstance(entry.event, ledger.Settle)
                    bare = QuorumCertificate(entry, entry.event, full.signers, full.position)
                    self.quorum_certificates[round, stage] = bare
        self.shed_rounds = max(rounds, self.shed_rounds)

    def mark_only(self) -> None:
        """For a new job of which this registry's owner will read nothing."""
        self.shed(EVERY_ROUND)
        self.is_marked = True
        self.quorum_certificates = cast(Any, Marks(0))
        self.provenance, self.posts = cast(Any, Marks(1)), cast(Any, Marks(1))

    def pack(self) -> None:
        """Compress what is left of the rounds that were shed and are long over."""
        rounds = min(self.shed_rounds, self.committed_rounds - BLOCK_ROUNDS // 4)
        if not self.is_marked:
            for held in (self.quorum_certificates, self.provenance, self.provenance_order):
                held.pack(rounds)

    def is_dismissed(self, grant: ledger.Grant) -> bool:
        return hashlib.sha256(grant.certificate).digest() in self.dismissed

    @property
    def has_ended(self) -> bool:
        return self.state in ("finished", "cancelled")

    @property
    def committed_rounds(self) -> int:
        return len(self.quorum_certificates) // 2

    @property
    def current_round(self) -> int:
        """The last round that has begun; 0 before the job starts."""
        return self.committed_rounds + (self.state != "finished") if self.started_at else 0

    def opened_at(self, round: int) -> int:
        return (
            self.quorum_certificates[round - 1, "record"].position if round > 1 else self.started_at
        )


def _bare(entry: Entry) -> Entry:
    match call := entry.event:
        case ledger.Provenance():
            return replace(entry, event=replace(call, data=key_needed(call.data), model=b""))
        case ledger.Settle():
            return replace(entry, event=replace(call, sealed=b"", signatures=()))
        case ledger.Post():
            return replace(entry, event=replace(call, sealed=b""))
    return entry


class RegistryState:
    """Folds entries in order. `Registry` adds the rules, and folds only what passes them."""

    def __init__(self, domain: Domain, sheds: Callable[[JobEntry], int] | None = None) -> None:
        """`sheds` says of each new job how many rounds to `shed`. By default all is held.

        With `EVERY_ROUND`, the job is only marked.
        """
        self.domain = domain
        self.sheds = sheds
        self.ledger = domain
        """Where the federation is now."""
        self.moved_at = 0
        """The position of its last move."""
        self.position = 0
        self.removals = 0
        self.governed = False
        """Whether a majority decides who is a member. Until a job has started, the founder does."""
        self.members: dict[str, Member] = {}
        self.accounts: dict[bytes, str] = {}
        """The current members, by the address that each signs with."""
        self.nonces: dict[bytes, int] = {}
        """How many calls the present ledger has taken from each address."""
        self.invitations: dict[bytes, ledger.Invite] = {}
        """Carried and not yet used, by address. See `invitation_fault` for which still hold."""
        self.motions: dict[Motion, set[str]] = {}
        """Undecided, with their voters."""
        self.jobs: dict[bytes, JobEntry] = {}
        self._address_owners: dict[bytes, str] = {}
        self._certificate_owners: dict[bytes, object] = {}
        """A member's name, an invitation's address, or `Grant` for every auditor."""
        self._used_invitations: set[bytes] = set()
        self._lapsed_invitations: set[bytes] = set()
        self._carried: set[Motion] = set()

    @property
    def founder(self) -> str:
        return next(iter(self.members), "")

    def is_member(self, name: str) -> bool:
        return name in self.members and self.members[name].removed_at is None

    def is_removed(self, name: str) -> bool:
        return name in self.members and not self.is_member(name)

    def is_used(self, invitation: bytes) -> bool:
        """Whether that one-time key has admitted a site, or been withdrawn."""
        return invitation in self._used_invitations

    def profiles(self) -> dict[str, Profile]:
        """The current members', in the order in which they joined."""
        return {name: m.profile for name, m in self.members.items() if m.removed_at is None}

    def _fold(self, entry: Entry, signers: tuple[str, ...] = ()) -> None:
        self.position += 1
        if not isinstance(entry.event, ledger.Carried | ledger.Started):
            self.nonces[entry.sender] = self.nonces.get(entry.sender, 0) + 1
        if self._is_shed(entry.event):
            entry = _bare(entry)
        match entry.event:
            case ledger.Join(name, profile):
                self.members[name] = Member(name, profile)
                if self.invitations.pop(entry.sender, None):
                    self._used_invitations.add(entry.sender)
                self._bind(name, profile)
            case ledger.Change(profile):
                member = self.members[entry.author]
                del self.accounts[member.profile.address]
                member.retired[member.profile.address] = self.position
                member.former.append((member.profile, self.position))
                member.profile = profile
                self._bind(entry.author, profile)
            case ledger.Vote(motion):
                self.motions.setdefault(motion, set()).add(entry.author)
            case ledger.Carried(motion):
                self._carry(motion)
            case ledger.Submit(job) as submit:
                self.jobs[job] = JobEntry(entry, submit, {entry.author}, submitted_at=self.position)
                if self.sheds and (rounds := self.sheds(self.jobs[job])) < EVERY_ROUND:
                    self.jobs[job].shed(rounds)
                elif self.sheds:
                    self.jobs[job].mark_only()
            case ledger.Approve(job):
                self.jobs[job].approvals.add(entry.author)
            case ledger.Started(job):
                self._start(self.jobs[job])
            case ledger.Provenance() as provenance:
                self._enter(entry, provenance)
            case ledger.Post(job, topic, sealed):
                self.jobs[job].posts[entry.author, topic] = sealed
            case ledger.Settle(job, round, stage, last) as settle:
                certificate = QuorumCertificate(entry, settle, signers, self.position)
                self.jobs[job].quorum_certificates[round, stage] = certificate
                if round % (BLOCK_ROUNDS // 2) == 0 and stage == "record":
                    self.jobs[job].pack()
                if last and stage == "record":
                    self.jobs[job].state = "finished"
            case ledger.Leave():
                self._remove(entry.author)
            case ledger.Withdraw(job):
                self.jobs[job].departed[entry.author] = self.position
                if not self.jobs[job].started_at:
                    self.jobs[job].state = "cancelled"
            case ledger.Revoke(address):
                self.invitations.pop(address, None)
                self._used_invitations.add(address)
            case ledger.Dismiss(job, auditor):
                audited = self.jobs[job]
                audited.dismissed.add(auditor)
                audited.grants = [g for g in audited.grants if not audited.is_dismissed(g)]
            case ledger.Moved(successor):
                self.ledger, self.moved_at, self.nonces = successor, self.position, {}
                self._govern()

    def _enter(self, entry: Entry, call: ledger.Provenance) -> None:
        job, trainer = self.jobs[call.job], entry.author
        job.provenance[trainer, call.round] = entry
        if job.is_marked:
            return
        job.provenance_order.setdefault(call.round, {})[trainer] = self.position
        # An honest trainer has one key, and one more for each removal or key change.
        keys, key = job.provenance_keys.setdefault(trainer, []), key_needed(call.data)
        if key not in keys and len(keys) <= self.removals + len(self.members[trainer].retired):
            keys.append(key)

    def _is_shed(self, event: ledger.Event) -> bool:
        if self.sheds and isinstance(event, ledger.Post):
            return event.topic >= TOPICS or self.jobs[event.job].shed_rounds == EVERY_ROUND
        if isinstance(event, ledger.Provenance | ledger.Settle):
            return event.round <= self.jobs[event.job].shed_rounds
        return False

    def _remove(self, member: str) -> None:
        self.members[member].removed_at = self.position
        del self.accounts[self.members[member].profile.address]
        self.removals += 1
        for job in self.jobs.values():
            if member in job.roles:
                job.departed.setdefault(member, self.position)

    def _bind(self, name: str, profile: Profile) -> None:
        self.accounts[profile.address] = self._address_owners[profile.address] = name
        self._certificate_owners[profile.certificate] = name

    def _start(self, job: JobEntry) -> None:
        job.state, job.started_at = "running", self.position
        self._govern()

    def _govern(self) -> None:
        if not self.governed:
            # Or the founder could keep invitations in hand and pack the jury later.
            self._lapsed_invitations = set(self.invitations)
            self._carried = {
                motion for motion in self._carried if not isinstance(motion, ledger.Invite)
            }
            self.governed = True

    def _carry(self, motion: Motion) -> None:
        del self.motions[motion]
        self._carried.add(motion)
        match motion:
            case ledger.Invite(address, certificate):
                self.invitations[address] = motion
                self._lapsed_invitations.discard(address)
                self._certificate_owners[certificate] = address
            case ledger.Remove(member):
                self._remove(member)
            case ledger.Cancel(job):
                self.jobs[job].state = "cancelled"
            case ledger.Grant(job, _, certificate):
                if not self.jobs[job].is_dismissed(motion):
                    self.jobs[job].grants.append(motion)
                self._certificate_owners[certificate] = ledger.Grant
