"""A job on its way to and from the ledger, and what makes one fit to run."""

import math

from fedjury.protocol.crypto.sealing import AssociatedData, seal, unseal
from fedjury.protocol.errors import InvalidError, PermanentError
from fedjury.protocol.job import Job
from fedjury.protocol.ledger import Domain, Submit, quorum
from fedjury.protocol.panels import obstacle, panel_count
from fedjury.protocol.privacy.accounting import MIN_EPSILON, cost_of, epsilon_of
from fedjury.protocol.privacy.secure_sum import MAX_VALUES, SMALLEST_COHORT, cohort, update_groups
from fedjury.protocol.registry import JobEntry
from fedjury.protocol.registry.rules import MAX_SEALED
from fedjury.protocol.rules import resolve
from fedjury.protocol.work import MAX_REFUSAL

MAX_MODEL_BYTES = 64 * 2**30
CLEAR_PATIENTS = 250
"""So many at a site outweigh the noise in ten rounds' reports, for a job of cost 1."""
RETIRED = (
    "it is a job of fedjury 0.1.0, so it ends at its last committed round; "
    "to go on from there, submit one with `start` set to its id"
)


def submission(domain: Domain, job: Job, submitter: str, key: bytes) -> Submit:
    roster = tuple((participant.member, participant.roles) for participant in job.roster)
    return Submit(
        job.id, roster, seal(key, AssociatedData(domain, job.id, 0, submitter, "job"), job)
    )


def open_job(domain: Domain, job_entry: JobEntry, key: bytes) -> Job:
    """Raises InvalidError."""
    place = AssociatedData(domain, job_entry.id, 0, job_entry.submitter, "job")
    job = unseal(key, place, Job, job_entry.submit.sealed)
    sealed = [(participant.member, set(participant.roles)) for participant in job.roster]
    if job.id != job_entry.id or sealed != [
        (m, set(roles)) for m, roles in job_entry.roles.items()
    ]:
        raise InvalidError("the sealed job is not the one that the ledger lists")
    return job


def check_job(job: Job) -> None:
    """Raise PermanentError unless this installation can run the job."""
    if not job.is_retired:
        resolve("recruit", job.rules.recruit)
        resolve("plan", job.rules.plan)
        resolve("judge", job.rules.judge)
    resolve("average", job.rules.average)
    _check_privacy(job)
    if job.panels and (why := obstacle(job)):
        raise PermanentError(f"the job cannot have panels: {why}; leave out `panels`")
    if job.workload.statistics:
        if len(cohort(job)) < SMALLEST_COHORT:
            raise PermanentError("statistics are pooled among three or more sites; add sites")
        if job.testing or job.workload.statistics > MAX_VALUES:
            raise PermanentError("a job of statistics tests nothing, and must fit on the ledger")
        return
    if not (job.rounds or job.testing):
        raise PermanentError("a job with rounds = 0 only tests; leave out testing = false")
    if not job.members("trainer"):
        raise PermanentError("the job has no trainer; give a site that role")
    if not job.members("aggregator"):
        raise PermanentError("the job has no aggregator; give that role to a site that listens")
    if job.rounds and job.privacy == "summed":
        _check_groups(job)
    if job.testing and not job.members("tester"):
        raise PermanentError("the job has no tester; give a site that role, or set testing = false")
    if job.testing and not job.workload.metrics:
        raise PermanentError("the job's workload declares no metric to test by")
    if job.patience and not (job.testing and "loss" in (m.name for m in job.workload.metrics)):
        raise PermanentError("`patience` needs testing, and a workload with a metric named loss")
    if job.pools_class_counts and len(cohort(job)) < SMALLEST_COHORT:
        raise PermanentError(
            "a sum over fewer than three sites would give away their class counts; "
            "to balance the classes, write agreed `class_counts` in the job's settings"
        )
    if _largest_record(job) > MAX_SEALED:
        raise PermanentError(
            "with so many trainers and testers a round's record may not fit on the ledger; "
            "give the job fewer"
        )
    if job.model_bytes > MAX_MODEL_BYTES:
        raise PermanentError(f"the job's model is larger than {MAX_MODEL_BYTES >> 30} GiB")


def _check_privacy(job: Job) -> None:
    private, rules = job.privacy == "private", job.rules
    if private != (job.privacy_cost > 0):
        raise PermanentError('`epsilon` is for jobs with privacy = "private"; set both or neither')
    # Else a release's share could round to 0, which means no noise. Half allows for libm.
    if private and job.privacy_cost < cost_of(MIN_EPSILON) / 2:
        raise PermanentError(f"a private job's `epsilon` must be at least {MIN_EPSILON:g}")
    if job.settings_cost > 0.75 * job.privacy_cost:
        raise PermanentError("the job's settings leave too little of its `epsilon`; raise that")
    if private and "published" in (rules.plan.name, rules.judge.name):
        raise PermanentError(
            "the published rules compare exact accuracies, which a private job does not release; "
            'choose others, or set privacy = "open"'
        )


def _check_groups(job: Job) -> None:
    groups = update_groups(job)
    if len(groups[0].members) < groups[0].least:
        remedy = "lower `colluders`" if groups[0].least > SMALLEST_COHORT else "choose another mode"
        raise PermanentError(
            f"a sum over fewer than {groups[0].least} trainers would give away their updates; "
            f"add trainers, or {remedy}"
        )
    sizes = {site.member: site.train_size for site in job.roster}
    if any(len({sizes[member] for member in group.members}) > 1 for group in groups):
        raise PermanentError(
            "a sum in which some sites are made to weigh little would give away another's update; "
            "give all the trainers of a summed job one `train_size`, or none"
        )
    if taken := {group.name for group in groups} & {site.member for site in job.roster}:
        raise PermanentError(f"a summed job cannot have a site that is named {min(taken)!r}")


def _largest_record(job: Job) -> int:
    """A bound on a close or a record, with a third of the updates refused at full length."""
    beside_name = {
        "trainer": (300 if job.privacy == "summed" else 190) + 4 * MAX_REFUSAL // 3,
        "tester": 40,
        "witness": 4,
    }
    return 1024 + sum(
        len(participant.member.encode()) + beside_name[role]
        for participant in job.roster
        for role in participant.roles
        if role in beside_name
    )


def mode_of(job: Job) -> str:
    """Its privacy, as people are shown it."""
    return job.privacy + f", ε = {epsilon_of(job.privacy_cost):.3g}" * (job.privacy == "private")


def tolerance(job: Job, host: str) -> str:
    """What the job survives, in plain words. `host` has the ledger, unless that is external."""
    witnesses, trainers = len(job.members("witness")), len(job.members("trainer"))
    testers = len(job.members("tester")) if job.testing else 0
    down = min(
        witnesses - quorum(witnesses, witnesses),
        len(job.members("aggregator")) - 1,
        *((count - 1) // 2 for count in (trainers, testers) if count),
    )
    but = f", except for {host}, which hosts the ledger" if host else ""
    pace = (
        f"Rounds go on with any {_sites(down)} down{but}."
        if down
        else "Rounds may pause while any one site is down."
    )
    if not job.rounds:
        return (
            f"{pace} With one model and one round, a false report cannot be told from a true one."
        )
    dishonest = (min(witnesses, trainers, testers or witnesses) - 1) // 3
    if not job.testing:
        return f"{pace} Testing is off, so a harmful update goes unnoticed."
    if job.privacy == "summed":
        return (
            f"{pace} A group's sum needs {update_groups(job)[0].least} of its sites. "
            "A harmful sum goes unused, but nobody can tell which of them spoilt it."
        )
    if testers < 3:
        return f"{pace} With fewer than three testers, no report can be scored."
    if not dishonest:
        few = "A liar is usually caught, but with so few sites there is no guarantee."
        return f"{pace} {few}{_blind_spots(job)}"
    built = f"It is built to withstand cheating by {_sites(dishonest)}."
    return f"{pace} {built}{_panels(job)}{_blind_spots(job)}"


def _panels(job: Job) -> str:
    if (count := panel_count(job, len(job.roster))) < 2:
        return ""
    return (
        f" To save traffic, each round's updates are shared out among {count} panels, "
        "which may take some rounds longer than the whole jury to drop a cheat's bounded updates."
    )


def _blind_spots(job: Job) -> str:
    hardest = " Where the signal is weak or few sites hold a class, cheats can spoil the model."
    if job.privacy != "private":
        return hardest
    patients = math.ceil(CLEAR_PATIENTS * math.sqrt(job.rounds / 10 / job.privacy_cost))
    return (
        f"{hardest} Its reports have noise: among sites of fewer than about {patients} patients, "
        "a cheat's updates are bounded but may be used, and a liar may never be accused."
    )


def _sites(count: int) -> str:
    return "one site" if count == 1 else f"{count} sites"
