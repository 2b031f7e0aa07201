"""The dashboard's views of one job, as a single file that needs nothing else."""

from pathlib import Path

from fedjury.node.dashboard.pages import Pages
from fedjury.node.dashboard.snapshot import JobSnapshot, take_snapshot
from fedjury.node.history import open_records
from fedjury.node.home import Home
from fedjury.node.operator.commands import Status
from fedjury.node.operator.selection import select_job
from fedjury.node.operator.status import is_removed, job_status
from fedjury.roles import files


def write_report(home: Home, path: Path, job: str = "") -> JobSnapshot:
    """`job` is a name or the start of an id; by default the latest.

    The daemon may be running or not. Raises FedjuryError.
    """
    member = home.membership().name
    with open_records(home) as (store, registry):
        listing = select_job(registry, store, member, job)
        last = store.last_outcome(listing.id)
        status = Status(
            member=member,
            removed=is_removed(registry, member),
            jobs=(job_status(member, registry, store, listing, store.job(listing.id), last),),
            offline={},
            troubles=(),
        )
        snapshot = take_snapshot(status, registry)
        files.write(path, [Pages(home, store).report(snapshot, snapshot.jobs[0]).encode()])
    return snapshot.jobs[0]
