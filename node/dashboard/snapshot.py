"""What a site knows at one moment, in a form that another thread may read."""

from dataclasses import dataclass, field

from fedjury.node.admin.commands import JobStatus, Status
from fedjury.node.admin.motions import Ballot
from fedjury.protocol.job import Job
from fedjury.protocol.registry import JobEntry, Registry


@dataclass(frozen=True)
class JobSnapshot:
    job_entry: JobEntry
    """The daemon goes on adding to its certificates and provenance: look up, never iterate."""
    job: Job | None
    """None until its key has reached this site."""
    state: str
    rounds_done: int
    phase: str = ""
    aggregator: str = ""
    waiting_for: tuple[str, ...] = ()
    halted: str = ""
    failed: str = ""

    @property
    def id(self) -> str:
        return self.job_entry.id.hex()

    @property
    def name(self) -> str:
        return self.job.name if self.job else self.id[:12]

    @property
    def is_over(self) -> bool:
        return self.state in ("finished", "cancelled")


@dataclass(frozen=True)
class Snapshot:
    member: str
    members: tuple[str, ...]
    jobs: tuple[JobSnapshot, ...]
    """Oldest first."""
    entries: int
    """How many the ledger has."""
    offline: dict[str, str] = field(default_factory=dict)
    troubles: tuple[str, ...] = ()
    halted: str = ""
    removed: bool = False
    motions: tuple[Ballot, ...] = ()
    """Those that await this site's vote."""

    @property
    def default_job(self) -> JobSnapshot | None:
        """The job to show first: the newest that runs, else simply the newest."""
        running = [job for job in self.jobs if job.state == "running"]
        return next(reversed(running or self.jobs), None)

    @property
    def to_approve(self) -> list[JobSnapshot]:
        return [j for j in self.jobs if j.state == "proposed" and self.member in j.waiting_for]


def take_snapshot(status: Status, registry: Registry) -> Snapshot:
    return Snapshot(
        status.member,
        tuple(filter(registry.is_member, registry.members)),
        tuple(_job_snapshot(job, registry.jobs[job.id]) for job in status.jobs),
        registry.position,
        status.offline,
        status.troubles,
        status.halted,
        status.removed,
        status.motions,
    )


def _job_snapshot(status: JobStatus, job_entry: JobEntry) -> JobSnapshot:
    return JobSnapshot(
        job_entry,
        status.job,
        status.state,
        # A mirror that was lost, and is being fetched again, is behind the store.
        min(status.rounds_done, job_entry.committed_rounds),
        status.phase,
        status.aggregator,
        status.waiting_for,
        status.halted,
        status.failed,
    )
