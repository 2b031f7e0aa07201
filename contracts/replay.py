"""The registry's rules of authority, restated so that a member need not take the ledger's word.

An embedded chain's host could log a vote as carried, or a stranger as a member, without the
contract agreeing. Running the EVM at every member would catch that at many times the cost of
this. Limits on sizes are left to the contract: breaking them gives nobody a right.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from fedjury.protocol.codec import digest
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
    Event,
    Grant,
    Invite,
    Join,
    Motion,
    Post,
    Profile,
    Provenance,
    Remove,
    Settle,
    Started,
    Submit,
    Vote,
    endorsement_digest,
    quorum,
)


def _require(holds: object, breach: str) -> None:
    if not holds:
        raise InvalidError(breach)


def by_call(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """Each call with its outcome. On an external network, one transaction can make several."""
    group: list[Entry] = []
    for entry in entries:
        if group and not isinstance(entry.event, Carried | Started):
            yield group
            group = []
        group.append(entry)
    if group:
        yield group


@dataclass
class _Job:
    submitter: str
    participants: dict[str, tuple[Role, ...]]
    awaited: set[str]
    round: int = 0
    closed: bool = False
    over: bool = False
    posted: set[tuple[str, int]] = field(default_factory=set)
    recorded: dict[str, int] = field(default_factory=dict)
    """For each trainer, a bit for each round."""


class Replay:
    """The standing of members and jobs after the entries taken so far."""

    def __init__(self, domain: Domain) -> None:
        self._domain = domain
        self._founder = ""
        self._governed = False
        self._names: set[str] = set()
        self._holders: dict[bytes, str] = {}
        self._certificates: dict[bytes, object] = {}
        self._invitations: dict[bytes, tuple[Invite, bool]] = {}
        self._used: set[bytes] = set()
        self._votes: dict[bytes, set[str]] = {}
        self._carried: set[bytes] = set()
        self._jobs: dict[bytes, _Job] = {}
        self.profiles: dict[str, Profile] = {}
        """The current members."""
        self.acting: dict[bytes, str] = {}
        self.sent: dict[bytes, int] = {}
        """How many calls the registry has taken from each address."""

    def take(self, entries: Sequence[Entry], *, checked_before: bool = False) -> None:
        """Take one call's entries. After InvalidError this object is of no further use."""
        first = entries[0]
        call = first.event
        if isinstance(call, Join):
            author = call.name
        else:
            _require(first.sender in self.acting, "its sender is not a member")
            author = self.acting[first.sender]
        outcome: Event | None = None
        match call:
            case Join():
                self._join(call, first.sender, first.time)
            case Change(profile):
                del self.acting[first.sender]
                self._bind(author, profile)
            case Vote(motion):
                outcome = self._vote(author, motion)
            case Submit():
                outcome = self._submit(author, call)
            case Approve(job):
                outcome = self._approve(author, job)
            case Provenance():
                self._record(author, call)
            case Post():
                self._post(author, call)
            case Settle():
                if not checked_before:
                    self._check_quorum(author, call)
                self._settle(author, call)
            case _:
                raise InvalidError("it has an outcome without a call")
        expected = [
            Entry(author, event, first.sender, first.block, first.time, first.transaction)
            for event in (call, outcome)
            if event is not None
        ]
        _require(list(entries) == expected, "its author or outcome is not what the rules give")
        self.sent[first.sender] = self.sent.get(first.sender, 0) + 1

    def _join(self, call: Join, sender: bytes, time: int) -> None:
        if self._founder:
            _require(sender in self._invitations, "it admits a site that nobody invited")
            invite, by_majority = self._invitations[sender]
            _require(
                sender not in self._used
                and time < invite.expires
                and invite.name in ("", call.name)
                and by_majority == self._governed,
                "it admits a site on an invitation that does not hold",
            )
            self._used.add(sender)
        _require(call.name not in self._names, "it gives a name away twice")
        _require(1 <= len(call.name) <= 64, "it has a name of the wrong length")
        self._founder = self._founder or call.name
        self._names.add(call.name)
        self._bind(call.name, call.profile)

    def _bind(self, member: str, profile: Profile) -> None:
        _require(
            self._holders.setdefault(profile.address, member) == member
            and profile.address not in self._invitations,
            "it gives an address away twice",
        )
        self._claim(profile.certificate, member)
        self.acting[profile.address] = member
        self.profiles[member] = profile

    def _claim(self, certificate: bytes, holder: object) -> None:
        _require(
            self._certificates.setdefault(digest("certificate", certificate), holder) == holder,
            "it gives a certificate away twice",
        )

    def _vote(self, voter: str, motion: Motion) -> Carried | None:
        voters = set(self.profiles)
        if isinstance(motion, Cancel | Grant):
            job = self._job(motion.job, unfinished=isinstance(motion, Cancel))
            alone = isinstance(motion, Cancel) and voter == job.submitter
            voters = {voter} if alone else voters & job.participants.keys()
        elif not self._governed:
            voters = {self._founder}
        _require(voter in voters, "it has a vote by a site that has none")
        if isinstance(motion, Remove):
            _require(motion.member in self.profiles, "it removes a site that is not a member")
            last = len(self.profiles) == 1 or (not self._governed and motion.member == voter)
            _require(not last, "it leaves nobody to decide")
        if isinstance(motion, Invite):
            used = motion.address in self._holders or motion.address in self._used
            _require(not used, "it invites a key that has been used")
        if isinstance(motion, Grant):
            _require(1 <= len(motion.auditor) <= 64, "it has a name of the wrong length")
        # An invitation that lapsed with the founder's rule can be voted on afresh.
        ballot = digest("ballot", motion, isinstance(motion, Invite) and self._governed)
        _require(ballot not in self._carried, "it has a vote on a motion already carried")
        votes = self._votes.setdefault(ballot, set())
        votes.add(voter)
        if len(votes & voters) <= len(voters) // 2:
            return None
        del self._votes[ballot]
        self._carried.add(ballot)
        self._carry(motion)
        return Carried(motion)

    def _carry(self, motion: Motion) -> None:
        match motion:
            case Invite(address, certificate):
                self._claim(certificate, address)
                self._invitations[address] = (motion, self._governed)
            case Remove(member):
                del self.acting[self.profiles.pop(member).address]
            case Cancel(job):
                self._jobs[job].over = True
            case Grant(certificate=certificate):
                self._claim(certificate, Grant)

    def _job(self, job: bytes, *, unfinished: bool) -> _Job:
        _require(job in self._jobs, "it names no known job")
        _require(not (unfinished and self._jobs[job].over), "it adds to a job that is over")
        return self._jobs[job]

    def _submit(self, author: str, call: Submit) -> Started | None:
        participants = dict(call.roster)
        leaders = [member for member, roles in call.roster if "aggregator" in roles]
        _require(call.job not in self._jobs, "it submits a job twice")
        _require(
            len(participants) == len(call.roster)
            and participants.keys() <= self.profiles.keys()
            and any("trainer" in roles for roles in participants.values())
            and leaders
            and all("witness" in participants[leader] for leader in leaders),
            "it has a roster that cannot work",
        )
        _require(self._governed or self._founder in participants, "its job leaves out the founder")
        self._jobs[call.job] = _Job(author, participants, set(participants))
        return self._approve(author, call.job) if author in participants else None

    def _approve(self, author: str, job_id: bytes) -> Started | None:
        job = self._job(job_id, unfinished=True)
        _require(author in job.awaited, "it has an approval that the job does not await")
        job.awaited.remove(author)
        if job.awaited:
            return None
        job.round = 1
        self._governed = True
        return Started(job_id)

    def _record(self, author: str, call: Provenance) -> None:
        job = self._job(call.job, unfinished=False)
        recorded = job.recorded.get(author, 0)
        _require(
            "trainer" in job.participants.get(author, ())
            and 1 <= call.round <= job.round
            and not recorded >> call.round & 1,
            "it has a trainer's record out of place",
        )
        job.recorded[author] = recorded | 1 << call.round

    def _post(self, author: str, call: Post) -> None:
        job = self._job(call.job, unfinished=False)
        _require(
            author in job.participants and job.round and (author, call.topic) not in job.posted,
            "it has a post out of place",
        )
        job.posted.add((author, call.topic))

    def _check_quorum(self, author: str, call: Settle) -> None:
        participants = self._job(call.job, unfinished=True).participants
        named = {member for member, roles in participants.items() if "witness" in roles}
        remaining = named & self.profiles.keys()
        _require(
            quorum(len(named), len(remaining)) <= len(call.signatures) <= len(remaining),
            "it settles a round without a quorum",
        )
        signed = endorsement_digest(
            self._domain, call.job, call.round, call.stage, call.last, author, call.sealed
        )
        signers = {self.acting.get(recover(signed, signature)) for signature in call.signatures}
        _require(
            len(signers & remaining) == len(call.signatures),
            "it settles a round with signatures that do not count",
        )

    def _settle(self, author: str, call: Settle) -> None:
        job = self._job(call.job, unfinished=True)
        _require(
            "aggregator" in job.participants.get(author, ())
            and call.round == job.round > 0
            and job.closed == (call.stage == "record"),
            "it settles a round out of turn",
        )
        job.closed = call.stage == "close"
        if call.stage == "record":
            job.over = call.last
            job.round += not call.last
