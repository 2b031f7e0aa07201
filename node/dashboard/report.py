"""The dashboard's views of one job, as a single file that needs nothing else."""

from pathlib import Path

from fedjury.node.admin.commands import Status
from fedjury.node.admin.job_selection import select_job
from fedjury.node.admin.status import job_status
from fedjury.node.config.home import Home
from fedjury.node.dashboard.pages import Pages
from fedjury.node.dashboard.snapshot import JobSnapshot, take_snapshot
from fedjury.node.store.history import open_records
from fedjury.roles.storage import files


def write_report(
    home: Home, path: Path, job: str = "", note: str = "", local: bool = False
) -> JobSnapshot:
    """`job` is a name or the start of an id; by default the latest. A `note` follows the headline.

    The daemon may be running or not. Raises FedjuryError.
    """
    member = home.membership().name
    with open_records(home) as (store, registry):
        job_entry = select_job(registry, store, member, job)
        last = store.last_outcome(job_entry.id)
        status = Status(
            member=member,
            removed=registry.is_removed(member),
            jobs=(job_status(member, registry, store, job_entry, store.job(job_entry.id), last),),
            offline={},
            troubles=(),
        )
        snapshot = take_snapshot(status, registry)
        files.write(
            path, [Pages(home, store).report(snapshot, snapshot.jobs[0], note, local).encode()]
        )
    return snapshot.jobs[0]
