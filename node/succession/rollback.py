"""What a site takes back when the members move on from a history that lacks some of its own."""

from collections.abc import Sequence

from msgspec.structs import replace

from fedjury.node.store.account import Charge
from fedjury.node.store.database import Store
from fedjury.protocol import messages
from fedjury.protocol.codec import digest
from fedjury.protocol.job import Job
from fedjury.protocol.ledger import Domain, Entry
from fedjury.protocol.privacy.accounting import epsilon_of
from fedjury.protocol.privacy.budget import site_cost
from fedjury.protocol.registry import JobEntry
from fedjury.protocol.succession import registry_of, shared

RELEASES = (
    *(messages.Update, messages.UpdateCommitment, messages.Unmasking),
    *(messages.Report, messages.Commitment),
)
"""A site's own stay in the round that both histories have begun, so none is made a second time."""


def roll_back(
    store: Store, member: str, first: Domain, own: Sequence[Entry], inherited: Sequence[Entry]
) -> None:
    """Doing it twice does no harm."""
    common = shared(own, inherited)
    if common == len(own):
        return
    kept, seen = registry_of(first, own[:common]), registry_of(first, own)
    for job_entry in seen.jobs.values():
        job, before = store.job(job_entry.id), kept.jobs.get(job_entry.id)
        done = before.committed_rounds if before else 0
        if job is None or (before and _progress(before, done) == _progress(job_entry, done)):
            continue
        if charge := _charge(job, job_entry, before, member):
            store.save_item(digest("abandoned", job.id, seen.ledger), "abandoned", charge)
        envelopes = (e for e in store.messages(job.id, done + 1) if e.author == member)
        signed = (messages.read(first, envelope) for envelope in envelopes)
        store.forget_rounds(job.id, done, [s for s in signed if isinstance(s.message, RELEASES)])
    store.flush()


def _progress(job_entry: JobEntry, done: int) -> object:
    entered = [site for site in job_entry.roles if (site, done + 1) in job_entry.provenance]
    return job_entry.started_at, len(job_entry.quorum_certificates), entered


def _charge(job: Job, seen: JobEntry, before: JobEntry | None, member: str) -> Charge | None:
    """What the site may have released for the lost history, and may now release again."""
    done = before.committed_rounds if before else 0
    started = bool(before and before.started_at)
    settled = len(before.quorum_certificates) if before else 0
    if started and settled == len(seen.quorum_certificates):
        return None  # No report was revealed, and its one update is kept.
    cost = site_cost(job, member, seen.current_round) - site_cost(job, member, done)
    cost += job.settings_cost * (before is None and seen.submitter == member)
    charge = Charge(job.id, job.name, job.workload.data, "abandoned", job.privacy, cost, None)
    if job.privacy == "private":
        return replace(charge, epsilon=epsilon_of(cost)) if cost > 0 else None
    return charge if seen.started_at and not started else None
