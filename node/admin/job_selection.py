"""Which job an operator means."""

from collections.abc import Callable

from fedjury.node.runtime.text import listed
from fedjury.node.store.database import Store
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.protocol.registry import JobEntry, Registry

SHORTEST_PREFIX = 4


def short(job: bytes) -> str:
    return job.hex()[:12]


def jobs_of(registry: Registry, member: str) -> list[JobEntry]:
    """Those that the member takes part in or has submitted, oldest first."""
    return [x for x in registry.jobs.values() if member in x.roles or member == x.submitter]


def matching(
    job_entries: list[JobEntry], read_job: Callable[[bytes], Job | None], selector: str
) -> list[JobEntry]:
    """The jobs with that name, or the one whose id starts so. Raises FedjuryError."""
    if not selector:
        return job_entries
    named = [x for x in job_entries if (job := read_job(x.id)) and job.name == selector]
    prefix = selector.strip().lower()
    begun = [x for x in job_entries if x.id.hex().startswith(prefix)]
    if len(prefix) < SHORTEST_PREFIX or not begun:
        return named
    # A job can be named like another's id, so a name never wins silently. A whole id does.
    candidates = {x.id: x for x in (*begun, *(named if len(prefix) < 64 else ()))}
    if len(candidates) > 1:
        raise FedjuryError(
            f"{selector!r} could mean {listed(job.hex() for job in candidates)}; give the whole id"
        )
    return begun


def select_job(registry: Registry, store: Store, member: str, selector: str = "") -> JobEntry:
    """The latest of the member's jobs that the selector fits. Raises FedjuryError."""
    job_entries = jobs_of(registry, member)
    if not job_entries:
        raise FedjuryError("this site has no job yet; start one with `fedjury submit`")
    if found := matching(job_entries, store.job, selector):
        return found[-1]
    raise FedjuryError(f"this site has no job {selector!r}; `fedjury status` lists its jobs")
