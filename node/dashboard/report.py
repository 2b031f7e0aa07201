"""The dashboard's views of one job, as a single file that needs nothing else."""

from pathlib import Path

from fedjury.node.dashboard.pages import Pages
from fedjury.node.dashboard.snapshot import JobSnapshot, Snapshot
from fedjury.node.history import open_records
from fedjury.node.home import Home
from fedjury.node.operator.selection import jobs_of, select_job
from fedjury.node.store import Store
from fedjury.protocol.registry import Listing, Registry
from fedjury.roles import files


def write_report(home: Home, path: Path, job: str = "") -> JobSnapshot:
    """`job` is a name or the start of an id; by default the latest.

    The daemon may be running or not. Raises FedjuryError.
    """
    with open_records(home) as (store, registry):
        member = home.membership().name
        chosen = _read_job(store, select_job(registry, store, member, job))
        snapshot = read_snapshot(member, store, registry)
        files.write(path, [Pages(home, store).report(snapshot, chosen).encode()])
    return chosen


def read_snapshot(member: str, store: Store, registry: Registry) -> Snapshot:
    return Snapshot(
        member,
        tuple(filter(registry.is_member, registry.members)),
        tuple(_read_job(store, listing) for listing in jobs_of(registry, member)),
        registry.position,
    )


def _read_job(store: Store, listing: Listing) -> JobSnapshot:
    last = store.last_outcome(listing.id)
    done = min(last.verdict.round if last else 0, listing.committed_rounds)
    state = listing.state if done == listing.committed_rounds else "running"
    waiting_for = tuple(name for name in listing.roles if name not in listing.approvals)
    return JobSnapshot(listing, store.job(listing.id), state, done, waiting_for=waiting_for)
