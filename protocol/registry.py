"""What the ledger's entries add up to: members, motions, jobs and their settled rounds."""

from dataclasses import dataclass, field
from typing import Literal

from fedjury.protocol.crypto.keys import recover
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.job import Role
from fedjury.protocol.ledger import (
    Approve,
    Cancel,
    Carried,
    Change,
    Domain,
    Entry,
    Grant,
    HistoryError,
    Invite,
    Join,
    Motion,
    Post,
    Profile,
    Provenance,
    Remove,
    Settle,
    Stage,
    Started,
    Submit,
    Vote,
    endorsement_digest,
    quorum,
)

JobState = Literal["proposed", "running", "finished", "cancelled"]


@dataclass
class Member:
    """Positions count the ledger's entries, so every node agrees on them."""

    name: str
    profile: Profile
    retired: dict[bytes, int] = field(default_factory=dict)
    """Former addresses, and the position at which each was replaced."""
    removed_at: int | None = None

    def present_at(self, position: int) -> bool:
        return self.removed_at is None or self.removed_at > position

    def signs_with(self, address: bytes, since: int) -> bool:
        """Whether the address has been this member's at any time after a position."""
        return address == self.profile.address or self.retired.get(address, -1) > since


@dataclass(frozen=True)
class QuorumCertificate:
    entry: Entry
    settle: Settle
    signers: tuple[str, ...]
    position: int


@dataclass
class JobEntry:
    """A job, as far as the ledger shows it to anyone."""

    entry: Entry
    submit: Submit
    approvals: set[str]
    state: JobState = "proposed"
    started_at: int = 0
    quorum_certificates: dict[tuple[int, Stage], QuorumCertificate] = field(default_factory=dict)
    provenance: dict[tuple[str, int], Entry] = field(default_factory=dict)
    """By trainer and round."""
    posts: dict[tuple[str, int], bytes] = field(default_factory=dict)
    """Sealed, by member and topic."""
    grants: list[Grant] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.id = self.submit.job
        self.submitter = self.entry.author
        self.roles: dict[str, tuple[Role, ...]] = dict(self.submit.roster)
        self.witnesses = tuple(name for name, roles in self.roles.items() if "witness" in roles)

    @property
    def committed_rounds(self) -> int:
        return len(self.quorum_certificates) // 2

    def opened_at(self, round: int) -> int:
        return (
            self.quorum_certificates[round - 1, "record"].position if round > 1 else self.started_at
        )


class Registry:
    """Folds entries in order. It counts the witnesses' signatures itself."""

    def __init__(self, domain: Domain) -> None:
        self.domain = domain
        self.position = 0
        self.removals = 0
        self.members: dict[str, Member] = {}
        self.invitations: dict[bytes, Invite] = {}
        """Carried and not yet used, by address."""
        self.motions: dict[Motion, set[str]] = {}
        """Undecided, with their voters."""
        self.jobs: dict[bytes, JobEntry] = {}

    def is_member(self, name: str) -> bool:
        return name in self.members and self.members[name].removed_at is None

    def quorum(self, job_entry: JobEntry) -> int:
        return quorum(len(job_entry.witnesses), sum(map(self.is_member, job_entry.witnesses)))

    def apply(self, entry: Entry) -> None:
        """Raises HistoryError for an entry that the contract cannot have taken."""
        self.position += 1
        if not isinstance(entry.event, Join | Carried | Started) and not (
            self.is_member(entry.author)
        ):
            raise self._forged(entry, "is not a member's")
        try:
            self._fold(entry)
        except KeyError:
            raise self._forged(entry, "names an unknown member or job") from None

    def _fold(self, entry: Entry) -> None:
        match entry.event:
            case Join(name, profile):
                if name in self.members:
                    raise self._forged(entry, "takes a name twice")
                self.members[name] = Member(name, profile)
                self.invitations.pop(entry.sender, None)
            case Change(profile):
                member = self.members[entry.author]
                member.retired[member.profile.address] = self.position
                member.profile = profile
            case Vote(motion):
                self.motions.setdefault(motion, set()).add(entry.author)
            case Carried(motion):
                self.motions.pop(motion, None)
                self._carry(motion)
            case Submit(job) as submit:
                if job in self.jobs:
                    raise self._forged(entry, "rewrites a job")
                self.jobs[job] = JobEntry(entry, submit, {entry.author})
            case Approve(job):
                self.jobs[job].approvals.add(entry.author)
            case Started(job):
                self.jobs[job].state = "running"
                self.jobs[job].started_at = self.position
            case Provenance(job, round):
                self.jobs[job].provenance.setdefault((entry.author, round), entry)
            case Post(job, topic, sealed):
                self.jobs[job].posts.setdefault((entry.author, topic), sealed)
            case Settle() as settle:
                self._settle(entry, settle)

    def _carry(self, motion: Motion) -> None:
        match motion:
            case Invite(address):
                self.invitations[address] = motion
            case Remove(member):
                self.members[member].removed_at = self.position
                self.removals += 1
            case Cancel(job):
                self.jobs[job].state = "cancelled"
            case Grant(job):
                self.jobs[job].grants.append(motion)

    def _settle(self, entry: Entry, settle: Settle) -> None:
        job_entry = self.jobs[settle.job]
        stage = "record" if len(job_entry.quorum_certificates) % 2 else "close"
        due = ("running", job_entry.committed_rounds + 1, stage)
        if (job_entry.state, settle.round, settle.stage) != due:
            raise self._forged(entry, f"settles round {settle.round} out of order")
        signed = endorsement_digest(
            self.domain,
            settle.job,
            settle.round,
            settle.stage,
            settle.last,
            entry.author,
            settle.sealed,
        )
        try:
            addresses = {recover(signed, signature) for signature in settle.signatures}
        except InvalidError:
            raise self._forged(entry, "has a malformed signature") from None
        signers = tuple(
            name
            for name in job_entry.witnesses
            if self.is_member(name) and self.members[name].profile.address in addresses
        )
        if len(signers) < self.quorum(job_entry):
            raise self._forged(entry, f"settles round {settle.round} without a quorum")
        job_entry.quorum_certificates[settle.round, settle.stage] = QuorumCertificate(
            entry, settle, signers, self.position
        )
        if settle.last and settle.stage == "record":
            job_entry.state = "finished"

    def _forged(self, entry: Entry, fault: str) -> HistoryError:
        return HistoryError(
            f"the ledger's entry in block {entry.block}, by {entry.author}, {fault}; "
            "the ledger does not run the registry's rules and cannot be trusted"
        )
