"""The registry's rules, checked by every member so that none takes the ledger's word.

An embedded chain's host could log a vote as carried, or a stranger as a member, without the
contract agreeing. Running the EVM at every member would catch that at many times the cost.
The checks have the order and the words of contracts/Registry.sol, and
tests/contracts/test_differential.py holds the two together. No check changes the state.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Self

from msgspec.structs import replace

from fedjury.protocol import ledger
from fedjury.protocol.crypto.keys import recover
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.job import Role
from fedjury.protocol.ledger import Entry, Event, HistoryError, Motion, Profile
from fedjury.protocol.registry.state import EVERY_ROUND, JobEntry, RegistryState

MAX_SEALED = 256 * 1024
_NOT_ON_ROSTER = "the sender is not on the job's roster"
_NOT_STARTED = "the job has not started"
_REWRITTEN = "a record cannot be rewritten"
_WRONG_OUTCOME = "its author or outcome is not what the rules give"


def _require(holds: object, breach: str) -> None:
    if not holds:
        raise InvalidError(breach)


def _check_sealed(sealed: bytes) -> None:
    _require(len(sealed) <= MAX_SEALED, "the sealed payload is over 256 KiB")


def _check_name(name: str) -> None:
    _require(1 <= len(name) <= 64, "a name must have 1 to 64 characters")


def by_call(entries: Iterable[Entry]) -> Iterator[list[Entry]]:
    """Each call with its outcome. On an external network, one transaction can make several."""
    group: list[Entry] = []
    for entry in entries:
        if group and not isinstance(entry.event, ledger.Carried | ledger.Started):
            yield group
            group = []
        group.append(entry)
    if group:
        yield group


class Registry(RegistryState):
    """The state after the entries so far, each of which has passed the rules."""

    _outcome_due: Entry | None = None

    @classmethod
    def for_rules(cls, domain: ledger.Domain) -> Self:
        """One that holds no sealed value, since the rules need none."""
        return cls(domain, lambda job: EVERY_ROUND)

    def apply(self, entry: Entry) -> None:
        """Add the next entry. Raises HistoryError if the contract cannot have logged it."""
        try:
            if self._outcome_due:
                _require(entry == self._outcome_due, _WRONG_OUTCOME)
                self._outcome_due, signers = None, tuple[str, ...]()
            else:
                self._outcome_due, signers = self._check(entry), self._signers(entry)
        except InvalidError as error:
            raise HistoryError(
                f"the ledger has an entry by {entry.author} in block {entry.block} although "
                f"{error}; it does not run the registry's rules and cannot be trusted"
            ) from None
        self._fold(entry, signers)

    def apply_call(self, entries: Sequence[Entry], *, verify_signatures: bool = True) -> None:
        """Add a call and its outcome, both or neither. Raises InvalidError.

        Without `verify_signatures`, for entries checked before, a certificate names no signers.
        """
        call, *rest = entries
        outcome = self._check(call)
        signers = self._signers(call) if verify_signatures else ()
        _require(rest == ([outcome] if outcome else []), _WRONG_OUTCOME)
        for entry in entries:
            self._fold(entry, signers)

    def quorum(self, job: JobEntry) -> int:
        return ledger.quorum(len(job.witnesses), sum(map(job.takes_part, job.witnesses)))

    def electorate(self, motion: Motion) -> list[str]:
        """Those of whom a majority carries the motion."""
        if isinstance(motion, ledger.Cancel | ledger.Grant):
            return list(filter(self.is_member, self.jobs[motion.job].roles))
        return list(self.profiles()) if self.governed else [self.founder]

    def invitation_fault(self, address: bytes, now: float) -> str:
        """Why the holder of this key cannot join; empty if it can."""
        if address in self._used_invitations:
            return "the invitation has been used or withdrawn"
        if address not in self.invitations:
            return "the members have not passed this invitation"
        if self.invitations[address].expires <= now:
            return "the invitation has expired"
        if address in self._lapsed_invitations:
            return "the invitation lapsed when the first job started"
        return ""

    def _check(self, entry: Entry) -> Entry | None:
        """Return the outcome that must follow this call, if it has one."""
        call = entry.event
        if isinstance(call, ledger.Moved):  # No contract logs it: see `succession.inherited`.
            return None
        _require(not isinstance(call, ledger.Inherit), "only a successor's deployer may load it")
        author = call.name if isinstance(call, ledger.Join) else self.accounts.get(entry.sender)
        if author is None:
            raise InvalidError("the sender is not a member")
        outcome: Event | None = None
        match call:
            case ledger.Join():
                self._check_join(call, entry.sender, entry.time)
            case ledger.Change(profile):
                self._check_profile(author, profile)
                _require(profile != self.members[author].profile, "that would change nothing")
            case ledger.Vote(motion):
                self._check_motion(motion, entry.time)
                outcome = ledger.Carried(motion) if self._carries(author, motion) else None
            case ledger.Submit(job, roster):
                self._check_submit(call)
                outcome = ledger.Started(job) if [name for name, _ in roster] == [author] else None
            case ledger.Approve(job):
                outcome = ledger.Started(job) if self._is_last_approval(author, job) else None
            case ledger.Provenance():
                self._check_provenance(author, call)
            case ledger.Post():
                self._check_post(author, call)
            case ledger.Settle():
                self._check_settle(author, call)
            case ledger.Leave():
                self._check_removable(author)
            case ledger.Withdraw(job):
                _require(author in self._unfinished_job(job).roles, _NOT_ON_ROSTER)
                again = "the sender has withdrawn from this job already"
                _require(self.jobs[job].takes_part(author), again)
            case ledger.Revoke(address):
                self._check_unused(address)
            case ledger.Dismiss(job, auditor):
                _require(author in self._job(job).roles, _NOT_ON_ROSTER)
                again = "that grant has been withdrawn already"
                _require(auditor not in self.jobs[job].dismissed, again)
            case _:
                raise InvalidError("it has an outcome without a call")
        _require(entry.author == author, _WRONG_OUTCOME)
        return replace(entry, event=outcome) if outcome else None

    # Members.

    def _check_join(self, call: ledger.Join, sender: bytes, time: int) -> None:
        if self.members:
            fault = self.invitation_fault(sender, time)
            _require(not fault, fault)
            required = self.invitations[sender].name
            _require(required in ("", call.name), "the invitation is for another name")
        self._check_free_name(call.name)
        _require(len(self.members) < 2**16 - 1, "the federation is full")
        self._check_profile(call.name, call.profile)

    def _check_free_name(self, name: str) -> None:
        _check_name(name)
        _require(name not in self.members, "that name is taken")

    def _check_profile(self, member: str, profile: Profile) -> None:
        address = profile.address
        invited = address in self.invitations or address in self._used_invitations
        owner = self._address_owners.get(address, member)
        _require(any(address) and owner == member and not invited, "that address is taken")
        _require(len(" ".join(profile.endpoints).encode()) <= 2048, "the endpoints are over 2 KiB")
        self._check_certificate(profile.certificate, member)

    def _check_certificate(self, certificate: bytes, owner: object) -> None:
        _require(1 <= len(certificate) <= 4096, "a certificate must have 1 to 4,096 bytes")
        current = self._certificate_owners.get(certificate, owner)
        _require(current == owner, "that certificate is taken")

    def _check_unused(self, invitation: bytes) -> None:
        used = invitation in self._address_owners or invitation in self._used_invitations
        _require(any(invitation) and not used, "that key has been used")

    def _check_removable(self, member: str) -> None:
        _require(len(self.accounts) > 1, "the last member cannot be removed")
        _require(
            self.governed or member != self.founder,
            "the founder stays until the first job has started",
        )

    # Votes.

    def _check_motion(self, motion: Motion, time: int) -> None:
        match motion:
            case ledger.Invite(address, certificate, expires, name):
                _require(expires > time, "the invitation has expired")
                self._check_unused(address)
                if name:
                    self._check_free_name(name)
                self._check_certificate(certificate, address)
            case ledger.Remove(member):
                _require(self.is_member(member), "a named site is not a member")
                self._check_removable(member)
            case ledger.Cancel(job):
                self._unfinished_job(job)
            case ledger.Grant(job, auditor, certificate):
                self._job(job)
                _check_name(auditor)
                self._check_certificate(certificate, ledger.Grant)

    def _carries(self, voter: str, motion: Motion) -> bool:
        """A second vote counts for nothing, but carries what removals have made a majority."""
        if isinstance(motion, ledger.Cancel) and voter == self.jobs[motion.job].submitter:
            return True
        electorate, earlier = self.electorate(motion), self.motions.get(motion, ())
        founder_only = "only the founder decides until the first job has started"
        for_job = isinstance(motion, ledger.Cancel | ledger.Grant)
        _require(voter in electorate, _NOT_ON_ROSTER if for_job else founder_only)
        _require(motion not in self._carried, "the motion has been carried already")
        votes = sum(name == voter or name in earlier for name in electorate)
        carried = votes > len(electorate) // 2
        _require(carried or voter not in earlier, "the sender has voted for this already")
        return carried

    # Jobs.

    def _job(self, job: bytes) -> JobEntry:
        _require(job in self.jobs, "there is no such job")
        return self.jobs[job]

    def _unfinished_job(self, job: bytes) -> JobEntry:
        _require(not self._job(job).has_ended, "the job is over")
        return self.jobs[job]

    def _check_submit(self, call: ledger.Submit) -> None:
        _require(call.job not in self.jobs, "that job has been submitted before")
        _check_sealed(call.sealed)
        packed = sum(6 + len(name.encode()) for name, _ in call.roster)
        _require(packed <= 128 * 1024, "the roster is over 128 KiB")
        _require(len(call.roster) <= 2000, "the roster has over 2,000 seats")
        named: set[str] = set()
        filled: set[Role] = set()
        for name, roles in call.roster:
            _require(self.is_member(name), "a named site is not a member")
            _require(name not in named, "a site is on the roster twice")
            if "aggregator" in roles:
                _require("witness" in roles, "every aggregator must be a witness")
                listens = self.members[name].profile.endpoints
                _require(listens, "every aggregator must have an endpoint")
            named.add(name)
            filled.update(roles)
        _require("trainer" in filled, "a job needs a trainer")
        _require("aggregator" in filled, "a job needs an aggregator")
        # Or a newcomer could end the founder's phase with a job of its own, and gain a veto.
        _require(self.governed or self.founder in named, "the first job must include the founder")

    def _is_last_approval(self, author: str, job_id: bytes) -> bool:
        job = self._unfinished_job(job_id)
        _require(author in job.roles, _NOT_ON_ROSTER)
        _require(author not in job.approvals, "the sender has approved this job already")
        # `approvals` has the submitter, who need not be on the roster.
        return len(job.approvals) + (job.submitter in job.roles) == len(job.roles)

    def _check_post(self, author: str, call: ledger.Post) -> None:
        job = self._job(call.job)
        _require(author in job.roles, _NOT_ON_ROSTER)
        _require(job.started_at, _NOT_STARTED)
        _check_sealed(call.sealed)
        _require(0 <= call.topic < 256, "there is no such topic")
        _require((author, call.topic) not in job.posts, _REWRITTEN)

    # Rounds.

    def _check_provenance(self, author: str, call: ledger.Provenance) -> None:
        job = self._job(call.job)
        roles = job.roles.get(author, ())
        _require("trainer" in roles, "the sender is not one of the job's trainers")
        _require(1 <= call.round <= job.current_round, "that round has not begun")
        _require(len(call.data) <= 16 * 1024, "the sealed data version is over 16 KiB")
        _check_sealed(call.model)
        _require((author, call.round) not in job.provenance, _REWRITTEN)

    def _check_settle(self, author: str, call: ledger.Settle) -> None:
        job = self._unfinished_job(call.job)
        _require(job.started_at, _NOT_STARTED)
        leads = "aggregator" in job.roles.get(author, ()) and job.takes_part(author)
        _require(leads, "the sender is not one of the job's aggregators")
        _require(1 <= call.round <= job.current_round, "that round has not begun")
        _require((call.round, call.stage) not in job.quorum_certificates, _REWRITTEN)
        _require(
            call.stage == "close" or (call.round, "close") in job.quorum_certificates,
            "a round's close must come before its record",
        )
        _check_sealed(call.sealed)

    def _signers(self, entry: Entry) -> tuple[str, ...]:
        """The witnesses who signed a Settle, in the roster's order. They must be a quorum."""
        call = entry.event
        if not isinstance(call, ledger.Settle):
            return ()
        job = self.jobs[call.job]
        _require(len(call.signatures) >= self.quorum(job), "too few witnesses have signed")
        digest = ledger.endorsement_digest(
            self.domain, call.job, call.round, call.stage, call.last, entry.author, call.sealed
        )
        witnesses, signers = set(filter(job.takes_part, job.witnesses)), set()
        for signature in call.signatures:
            signer = self.accounts.get(recover(digest, signature))
            if signer not in witnesses:
                raise InvalidError("a signature is not by one of the job's witnesses")
            if signer in signers:
                raise InvalidError("one witness is counted twice")
            signers.add(signer)
        return tuple(filter(signers.__contains__, job.witnesses))
