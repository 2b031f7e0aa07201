"""Jobs that train nothing: telling so beforehand, and giving them up."""

from fedjury.node.store.database import Outcome, Store
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.protocol.work import DataChecked

FRUITLESS_ROUNDS = 5
"""A job that has taken no update in so many is given up."""


def failure(store: Store, job: Job, last: Outcome, finished: bool) -> str:
    """Why a job has trained nothing, once it has finished or is to be given up; else empty."""
    if last.record.model != job.model or not (finished or last.round >= FRUITLESS_ROUNDS):
        return ""
    first = store.outcome(job.id, 1) or last
    reasons = first.verdict.unused_updates | first.verdict.held_out_trainers
    causes = "; ".join(f"{site}: {why}" for site, why in list(reasons.items())[:3])
    return f"the job took no update ({causes or 'none arrived that changed the model'})"


def is_fruitless(store: Store, job: Job, last: Outcome) -> bool:
    """Whether to give a running job up. One of no epochs is a dry run, and meant to take none."""
    trains = job.workload.settings.get("epochs") != 0
    return trains and last.round < job.rounds and bool(failure(store, job, last, finished=False))


def check_learnable(job: Job, member: str, data: DataChecked, min_patients: int) -> None:
    """Raise FedjuryError if this site can already tell that the job will train nothing."""
    trainers, settings = job.members("trainer"), job.workload.settings
    if member not in trainers or job.workload.statistics or not job.rounds:
        return
    if not data.patients and settings["test_fraction"] + settings["final_fraction"] >= 1:
        raise FedjuryError("the job leaves no patient to train on; lower its `test_fraction`")
    least = 1 if job.privacy == "private" else min_patients
    if len(trainers) == 1 and data.patients < least:
        raise FedjuryError(
            f"this site is the job's only trainer, and has {data.patients} patients to train on "
            f"where its policy needs {least}; add sites or data"
        )
