"""What a site knows at one moment, in a form that another thread may read."""

from dataclasses import dataclass, field

from fedjury.protocol.job import Job
from fedjury.protocol.registry import Listing


@dataclass(frozen=True)
class JobSnapshot:
    listing: Listing
    """The daemon goes on adding to its settlements and provenance: look up, never iterate."""
    job: Job | None
    """None until its key has reached this site."""
    state: str
    rounds_done: int
    phase: str = ""
    aggregator: str = ""
    waiting_for: tuple[str, ...] = ()
    halted: str = ""

    @property
    def id(self) -> str:
        return self.listing.id.hex()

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

    @property
    def foremost(self) -> JobSnapshot | None:
        """The job to show first: the newest that runs, else simply the newest."""
        running = [job for job in self.jobs if job.state == "running"]
        return next(reversed(running or self.jobs), None)
