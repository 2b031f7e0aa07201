"""A site's privacy account, and the checks that hold each job to the site's policy.

The account is worked out from the ledger, which lists every job that the site has approved. So a
home that is restored from a backup cannot forget what it has spent.

A job is checked when the site consents, against all else that it has consented to. A home that is
behind the ledger could then miss some, so the job is checked again before its first release,
against the jobs that started earlier. Whoever sees a job start has seen all of those.
"""

import asyncio
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from fedjury.node.config.settings import Policy
from fedjury.node.store.database import Store
from fedjury.protocol.codec import Value
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.protocol.privacy import budget
from fedjury.protocol.privacy.accounting import DELTA, cost_of, epsilon_of
from fedjury.protocol.registry import JobEntry, Registry

ROUNDING = 1e-9


class Charge(Value, frozen=True, omit_defaults=False):
    job: bytes
    name: str
    data: str
    state: str
    privacy: str
    cost: float
    epsilon: float | None
    """Of this job alone; None if it gives no guarantee."""


class Balance(Value, frozen=True, omit_defaults=False):
    """For the patient on whom most is spent."""

    epsilon: float
    """Of the private jobs together, spent or reserved."""
    epsilon_left: float
    """The largest ε that one more job may have."""
    guaranteed: bool
    """False once the site has consented to a job that is not private."""


class Statement(Balance, frozen=True):
    limit: float
    delta: float
    disjoint: dict[str, Balance]
    charges: tuple[Charge, ...]


class Terms(Value, frozen=True, omit_defaults=False):
    """What one job means for this site."""

    uses_data: bool
    submits: bool
    epsilon: float | None
    """Of this site's part; None if the job gives no guarantee."""
    balance: Balance | None
    """With this job; None while the account is incomplete."""
    refusal: str
    """Why the policy does not allow the job; empty if it does."""
    beyond_policy: bool
    """Whether the operator has approved it all the same."""

    @property
    def allowed(self) -> bool:
        return self.beyond_policy or not self.refusal

    def check(self, submitted: bytes | None) -> None:
        """Raises FedjuryError."""
        if not self.allowed:
            command = f"approve DIR --job {submitted.hex()}" if submitted else "submit DIR JOB.toml"
            raise FedjuryError(
                f"{self.refusal}; change [policy] in node.toml and restart, or make an exception "
                f"with `fedjury {command} --beyond-policy`"
            )


@dataclass(eq=False)
class Account:
    member: str
    policy: Policy
    registry: Registry
    store: Store
    reserving: asyncio.Lock = field(default_factory=asyncio.Lock)
    """Held from a job's check until its consent counts, so that no two take the same budget."""

    def statement(self) -> Statement:
        """Raises FedjuryError."""
        charges = self._charges(self.registry.jobs.values())
        whole = self._balance(charges, "")
        disjoint = {alias: self._balance(charges, alias) for alias in self.policy.disjoint}
        return Statement(
            whole.epsilon,
            whole.epsilon_left,
            whole.guaranteed,
            self.policy.epsilon,
            DELTA,
            disjoint,
            tuple(charges),
        )

    def terms(self, job: Job) -> Terms:
        entry, beyond = self.registry.jobs.get(job.id), self._is_beyond_policy(job)
        if not self._uses_data(job, entry):
            return Terms(False, False, 0.0, None, "", beyond)
        submits = self._submits(entry)
        own, refusal = self._charge(job, entry), self._breach(job)
        others = [other for other in self.registry.jobs.values() if other is not entry]
        if entry and entry.started_at:
            others = [other for other in others if self._spends_before(other, entry)]
        try:
            charges = [*self._charges(others), own]
        except FedjuryError as error:
            return Terms(
                True, submits, own.epsilon, None, refusal or str(error) * bool(own.cost), beyond
            )
        balance, limit = self._balance(charges, own.data), self.policy.epsilon
        if own.cost and self._cost(charges, own.data) > cost_of(limit) * (1 + ROUNDING):
            refusal = refusal or (
                f"the job would bring this site's total to ε = {balance.epsilon:.3g}, past its "
                f"`policy.epsilon` of {limit:g}"
            )
        return Terms(True, submits, own.epsilon, balance, refusal, beyond)

    def check(self, job: Job) -> None:
        """Raise FedjuryError unless the job may use this site's data."""
        self.terms(job).check(job.id if job.id in self.registry.jobs else None)

    def consent(self, job: Job, beyond_policy: bool) -> None:
        """It waits for the disk."""
        if beyond_policy:
            self.store.save_item(job.id, "beyond policy", True)
        self.store.consent(job.id)
        self.store.flush()

    def spend_reservations(self) -> None:
        """For a home that is being restored: cancelling its unfinished jobs will free nothing.

        It cannot know what it released since the backup, and the ledger may have lost that too.
        """
        for entry in self.registry.jobs.values():
            if self._has_consented(entry) and not entry.has_ended:
                self.store.save_item(entry.id, "spent", True)

    def _has_consented(self, entry: JobEntry) -> bool:
        return self.member in entry.approvals or self.store.has_consent(entry.id)

    def _is_spent(self, entry: JobEntry) -> bool:
        return bool(self.store.item(entry.id, "spent", bool))

    def _is_beyond_policy(self, job: Job) -> bool:
        return bool(self.store.item(job.id, "beyond policy", bool))

    def _breach(self, job: Job) -> str:
        settings, column = job.workload.settings, self.policy.patient_column
        if job.privacy not in self.policy.privacy:
            return f'this site\'s `policy.privacy` does not accept jobs that are "{job.privacy}"'
        # Not by `label` alone, which some workloads take from another setting.
        chooses = any(map(settings.get, ("label", "columns", "image"))) or "patient" in settings
        if column and chooses and settings.get("patient") != column:
            return f"the job's `patient` is not this site's `policy.patient_column`, {column!r}"
        return ""

    def _uses_data(self, job: Job, entry: JobEntry | None) -> bool:
        """A submitter's data completes the job's settings, whatever its roles."""
        works = self.member in (*job.members("trainer"), *job.members("tester"))
        return works or self._submits(entry)

    def _submits(self, entry: JobEntry | None) -> bool:
        """A job that is not on the ledger is this site's draft."""
        return entry is None or entry.submitter == self.member

    def _spends_before(self, other: JobEntry, started: JobEntry) -> bool:
        if other.started_at:
            return other.started_at < started.started_at
        return other.state == "cancelled"

    def _charges(self, job_entries: Iterable[JobEntry]) -> list[Charge]:
        """Raises FedjuryError."""
        charges = self.store.items("abandoned", Charge)
        for entry in job_entries:
            is_free = costs_nothing(entry, self.member) and not self._is_spent(entry)
            if is_free or not self._has_consented(entry):
                continue
            if (job := self.store.job(entry.id)) is None:
                raise FedjuryError(
                    f"this site's privacy account is incomplete until its daemon has fetched job "
                    f"{entry.id.hex()[:12]} again from the other members"
                )
            if self._uses_data(job, entry):
                charges.append(self._charge(job, entry))
        return charges

    def _charge(self, job: Job, entry: JobEntry | None) -> Charge:
        member = self.member
        if entry and not self._is_spent(entry):
            cost = budget.charged(job, entry, member)
        else:
            cost = budget.site_cost(job, member)
        cost += job.settings_cost * self._submits(entry)
        epsilon = epsilon_of(cost) if job.privacy == "private" else None
        state: str = entry.state if entry else "drafted"
        state = "ended" if job.workload.statistics and state == "cancelled" else state
        return Charge(job.id, job.name, job.workload.data, state, job.privacy, cost, epsilon)

    def _overlap(self, alias: str, other: str) -> bool:
        return alias == other or not {alias, other}.issubset(self.policy.disjoint)

    def _cost(self, charges: Sequence[Charge], alias: str) -> float:
        """A patient is in one of the disjoint aliases at most, and may be in all the others."""
        disjoint = self.policy.disjoint
        return max(
            sum(charge.cost for charge in charges if self._overlap(own, charge.data))
            for own in (disjoint if disjoint and alias not in disjoint else (alias,))
        )

    def _balance(self, charges: Sequence[Charge], alias: str) -> Balance:
        cost = self._cost(charges, alias)
        left = max(0.0, cost_of(self.policy.epsilon) - cost)
        exposed = any(c.epsilon is None and self._overlap(alias, c.data) for c in charges)
        return Balance(epsilon_of(cost), epsilon_of(left), not exposed)


def costs_nothing(job_entry: JobEntry, member: str) -> bool:
    """Before a job starts, only its submitter has released anything: its settings."""
    never_ran = job_entry.state == "cancelled" and not job_entry.started_at
    return never_ran and job_entry.submitter != member
