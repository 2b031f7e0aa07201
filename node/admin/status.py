"""What a site is doing and waiting for, from its running node or from its disk."""

import time
from collections.abc import Iterable, Mapping
from itertools import takewhile

from msgspec.structs import replace

from fedjury.node.admin.commands import GetStatus, JobStatus, Status
from fedjury.node.admin.control import NotRunningError, command
from fedjury.node.admin.motions import ballot, open_motions
from fedjury.node.config.home import BusyError, Home
from fedjury.node.deployment.deployments import Deployments
from fedjury.node.deployment.fruitless import failure
from fedjury.node.driver.departure import WITHDRAWN, has_left, has_withdrawn
from fedjury.node.runtime.text import listed
from fedjury.node.store.database import Outcome, Store
from fedjury.node.store.history import notices, open_records
from fedjury.protocol.job import Job
from fedjury.protocol.registry import JobEntry, Registry
from fedjury.protocol.round.progress import Progress
from fedjury.protocol.submission import RETIRED

POOLED = "its statistics are pooled"
PURGED = "purged from this home"

# By phase, what is awaited from a peer, and what this site is doing if it is the one.
_AWAITED = {
    "approval": ("it has not approved", "approve it with `fedjury approve`"),
    "reconnecting": ("it has not answered since this site started", ""),
    "training": ("its update has not arrived", "this site is training"),
    "attesting": ("it has not attested its panel's work", ""),
    "assigning": ("it has not assigned the tests", "this site is assigning the tests"),
    "testing": ("its tests have not ended", "this site is testing"),
    "closing": ("it has not closed the round", "this site is closing the round"),
    "revealing": ("it has not revealed its report", "this site is revealing its report"),
    "judging": ("it has not judged the reports", "this site is judging the reports"),
    "recording": ("it has not recorded the round", "this site is recording the round"),
    "witnessing": ("it has not signed", "this site is checking the proposal"),
}


async def read_status(home: Home) -> Status:
    """Raises FedjuryError."""
    name = home.membership().name
    try:
        return await command(home, GetStatus(), Status)
    except NotRunningError:
        troubles: tuple[str, ...] = ()
    try:
        with home.locked():
            pass
    except BusyError:
        troubles = ("a fedjury process holds this home, but is still starting or does not answer",)
    with open_records(home) as (store, registry):
        jobs = (
            job_status(name, registry, store, x, store.job(x.id), store.last_outcome(x.id))
            for x in registry.jobs.values()
            if name in x.roles
        )
        status = stored_status(name, registry, store, with_faults(jobs, store))
        return replace(status, troubles=troubles)


def stored_status(name: str, registry: Registry, store: Store, jobs: Iterable[JobStatus]) -> Status:
    """As of a stopped daemon. A running one adds its links and troubles."""
    current = Deployments(store).current()
    ballots = (ballot(registry, motion) for motion in open_motions(registry, time.time()))
    return Status(
        member=name,
        running=False,
        removed=registry.is_removed(name),
        left=has_left(store),
        newcomers=newcomers(name, registry),
        jobs=tuple(jobs),
        offline={},
        troubles=(),
        deployed=f"model {current.model.hex()[:12]} of job {current.name}{current.tuning.described}"
        if current
        else "",
        motions=tuple(b for b in ballots if name in b.undecided),
    )


def newcomers(name: str, registry: Registry) -> dict[str, str]:
    """Those with whom this site has begun no job. A stranger can start one of its own."""
    shared = (job for job in registry.jobs.values() if job.started_at and name in job.roles)
    seated = {site for job in shared for site in job.roles}
    later = (
        list(takewhile(name.__ne__, reversed(registry.members))) if name in registry.members else []
    )
    members = registry.profiles()
    return {n: members[n].fingerprint for n in reversed(later) if n in members and n not in seated}


def needs_consent(name: str, store: Store, job_entry: JobEntry) -> bool:
    """A site that has lost its store consents again, also to fetch a job that has ended."""
    matters = not job_entry.has_ended or job_entry.committed_rounds > 0
    has_consented = name in job_entry.approvals and store.has_consent(job_entry.id)
    stays = job_entry.takes_part(name) and not store.item(job_entry.id, "withdrawn", bool)
    return matters and stays and name in job_entry.roles and not has_consented


def job_status(
    name: str,
    registry: Registry,
    store: Store,
    job_entry: JobEntry,
    job: Job | None,
    last: Outcome | None,
) -> JobStatus:
    """What the disk alone can tell."""
    done, retired = last.round if last else 0, job is not None and job.is_retired
    purged = store.removed(job_entry.id).purged
    is_level = retired or purged or done >= job_entry.committed_rounds
    state = job_entry.state if is_level else "running"
    unapproved = tuple(site for site in job_entry.roles if site not in job_entry.approvals)
    if state == "running" and needs_consent(name, store, job_entry):
        unapproved = (name,)
    cut_short = not job_entry.has_ended or (state == "cancelled" and done)
    pooled = job and job.workload.statistics and store.item(job.id, "statistics", tuple[int, ...])
    ended, deployment = state in ("finished", "cancelled"), Deployments(store).of(job_entry.id)
    status = JobStatus(
        id=job_entry.id,
        job=job,
        submitter=job_entry.submitter,
        state=state,
        rounds_done=done,
        phase=POOLED if pooled else PURGED * purged,
        model=last.record.model if last else None,
        notices=notices(name, last.verdict) if last else (),
        halted=RETIRED if retired and cut_short else why_stuck(registry, job_entry),
        failed=failure(store, job, last, state == "finished")
        if ended and job and job.rounds and last
        else "",
        declined=deployment.reason if deployment and deployment.state == "declined" else "",
    )
    if state in ("proposed", "running") and has_withdrawn(name, registry, store, job_entry):
        return replace(status, state=job_entry.state, halted=WITHDRAWN)
    if unapproved and state != "cancelled" and not retired:
        return with_progress(status, name, Progress("approval", "", unapproved), {})
    return status


def with_faults(jobs: Iterable[JobStatus], store: Store) -> tuple[JobStatus, ...]:
    """Apart from the rest, as proofs can be large and the dashboard asks for the status often."""

    def faults(job: bytes) -> tuple[str, ...]:
        return tuple(f"round {f.round}: {f.member}: {f.reason}" for f in store.faults(job))

    return tuple(replace(status, faults=faults(status.id)) for status in jobs)


def with_progress(
    status: JobStatus, name: str, progress: Progress, offline: Mapping[str, str]
) -> JobStatus:
    """`offline` says why each peer that has no link has none."""
    theirs, own = _AWAITED.get(progress.phase, ("it has not finished", "this site is at work"))

    def reason(member: str) -> str:
        if member in offline:
            return f"{theirs}, and there is no link to it ({offline[member]})"
        return own if member == name else theirs

    return replace(
        status,
        phase=progress.phase,
        aggregator=progress.aggregator,
        waiting_for=progress.waiting_for,
        reasons={member: reason(member) for member in progress.waiting_for},
    )


def why_stuck(registry: Registry, job_entry: JobEntry) -> str:
    """Why removals keep the job from ever going on."""
    gone = [site for site in job_entry.roles if not job_entry.takes_part(site)]
    if not gone or job_entry.has_ended:
        return ""
    left = [role for site, roles in job_entry.roles.items() if site not in gone for role in roles]
    if not job_entry.approvals.issuperset(gone):
        lack = "it can never be approved"
    elif left.count("witness") < registry.quorum(job_entry):
        lack = "it has too few witnesses"
    elif "aggregator" not in left:
        lack = "it has no aggregator"
    else:
        return ""
    why = "whom the members removed" if all(map(registry.is_removed, gone)) else "who withdrew"
    return f"without {listed(gone)}, {why}, {lack}; cancel it and submit again"
