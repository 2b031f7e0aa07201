"""A site's privacy account, and the policy that it enforces whatever a job says.

The account is worked out from the ledger, which lists every job that the site has approved. So a
home that is restored from a backup cannot forget what it has spent.
"""

from collections.abc import Iterable

from fedjury.node.config.settings import Policy
from fedjury.node.store.database import Store
from fedjury.protocol.codec import Value
from fedjury.protocol.errors import FedjuryError, PermanentError
from fedjury.protocol.job import Job
from fedjury.protocol.privacy import budget
from fedjury.protocol.privacy.accounting import DELTA, cost_of, epsilon_of
from fedjury.protocol.registry import JobEntry, Registry


class Charge(Value, frozen=True, omit_defaults=False):
    job: bytes
    name: str
    state: str
    privacy: str
    cost: float
    epsilon: float | None
    """Of this job alone; None if it gives no guarantee."""


class Account(Value, frozen=True, omit_defaults=False):
    charges: tuple[Charge, ...]
    epsilon: float
    """Of all the private jobs together."""
    delta: float
    limit: float
    epsilon_left: float
    """The largest ε that one more job may have."""
    guaranteed: bool
    """False once an open job has started on this site's data."""


def read_account(member: str, policy: Policy, registry: Registry, store: Store) -> Account:
    """Raises FedjuryError."""
    charges = _charges(member, registry.jobs.values(), store)
    cost = sum(charge.cost for charge in charges)
    left = max(0.0, cost_of(policy.epsilon) - cost)
    exposed = any(c.epsilon is None and registry.jobs[c.job].started_at for c in charges)
    return Account(charges, epsilon_of(cost), DELTA, policy.epsilon, epsilon_of(left), not exposed)


def check_policy(member: str, policy: Policy, job: Job, registry: Registry, store: Store) -> None:
    """Raise FedjuryError unless the site's policy lets this job use its data.

    Once the job has started, only those that started before it count. Every node has the same
    order of starts, so of two jobs that were approved at once, just the later is stopped.
    """
    if not _uses_data(job, member):
        return
    if job.privacy not in policy.privacy:
        raise PermanentError(
            f'the job has privacy = "{job.privacy}", which this site does not accept; have it '
            "submitted otherwise, or add that to `policy.privacy` in node.toml and restart"
        )
    most = job.workload.settings.get("max_test_examples")
    if isinstance(most, int) and 0 < most < policy.min_patients:
        raise PermanentError(
            f"the job's max_test_examples of {most} would expose single patients, and this site's "
            f"`policy.min_patients` is {policy.min_patients}; have it submitted with at least that"
        )
    if job.privacy == "open":
        return
    own = registry.jobs.get(job.id)
    others = [entry for entry in registry.jobs.values() if entry is not own]
    if own and own.started_at:
        others = [entry for entry in others if 0 < entry.started_at < own.started_at]
    earlier = sum(charge.cost for charge in _charges(member, others, store))
    total = earlier + budget.site_cost(job, member)
    if total > cost_of(policy.epsilon) * (1 + 1e-9):
        raise FedjuryError(
            f"the job would bring this site's total to ε = {epsilon_of(total):.3g}, past its "
            f"`policy.epsilon` of {policy.epsilon:g}; `fedjury privacy` shows what is left"
        )


def _uses_data(job: Job, member: str) -> bool:
    return member in (*job.members("trainer"), *job.members("tester"))


def _charges(member: str, job_entries: Iterable[JobEntry], store: Store) -> tuple[Charge, ...]:
    charges = []
    for entry in job_entries:
        if member not in entry.approvals or (entry.state == "cancelled" and not entry.started_at):
            continue
        if (job := store.job(entry.id)) is None:
            raise FedjuryError(
                f"this site has approved job {entry.id.hex()[:12]} and has yet to read it again, "
                "so its privacy account is incomplete; let its daemon reach the other members"
            )
        if _uses_data(job, member):
            cost = budget.charged(job, entry, member)
            epsilon = None if job.privacy == "open" else epsilon_of(cost)
            charges.append(Charge(entry.id, job.name, entry.state, job.privacy, cost, epsilon))
    return tuple(charges)
