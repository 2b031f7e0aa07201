"""The monitor: it follows a deployed model on newly labelled examples."""

from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path

from fedjury.node.deployment.choice import Choice
from fedjury.node.deployment.retraining import under_way
from fedjury.node.history import open_records
from fedjury.node.home import Home
from fedjury.node.operator.commands import Retrain
from fedjury.node.operator.reach import carry_out
from fedjury.node.store import Store
from fedjury.protocol.codec import Digest, Value
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.protocol.work import Assess, Assessed
from fedjury.roles.data import additions
from fedjury.roles.monitor import MIN_EXAMPLES, Comparison, compare

WINDOW_EXAMPLES = 200
"""Until so many have come, new examples join the last ones: a few at a time would show nothing."""


class Watch(Value, frozen=True):
    seen: tuple[Digest, ...] = ()
    """Data versions whose examples earlier windows have used."""
    paths: tuple[str, ...] = ()


class Look(Value, frozen=True, omit_defaults=False):
    job: Digest
    model: Digest
    metric: str
    examples: int
    comparison: Comparison | None
    """None while there are too few new examples."""
    retraining: Digest | None
    """The job that has been asked for, now or earlier."""


async def look(
    home: Home,
    choice: Choice,
    assess: Callable[[Assess], Awaitable[object]],
    data: Path,
    threshold: float,
) -> Look:
    """Test the model on what is new at a path, and ask for retraining if it has degraded.

    Raises FedjuryError.
    """
    job, deployment = choice.job, choice.deployment
    if deployment is None:
        raise FedjuryError("that job's model is not deployed yet; let the daemon finish the job")
    if deployment.reference is None or deployment.reference.examples < MIN_EXAMPLES:
        raise FedjuryError(
            f"this site had fewer than {MIN_EXAMPLES} test examples when the model was deployed, "
            "so there is nothing to compare with; monitor it at another site, or use --retrain"
        )
    with closing(Store(home.store)) as store:
        watch = store.item(job.id, "watch", Watch) or Watch()
    path = str(data.absolute())
    seen = (*deployment.known, *watch.seen)
    assessed = await assess(Assess(job.id, job.workload, (choice.model,), path, seen))
    assert isinstance(assessed, Assessed)
    window, metric = assessed.measurements[0], job.workload.metrics[0].name
    comparison = compare(job.workload.metrics, deployment.reference, window, threshold)
    paths, retraining = tuple(dict.fromkeys((*watch.paths, path))), None
    if comparison and comparison.degraded:
        reason = (
            f"its {metric} went from {comparison.before:.2g} to {comparison.now:.2g} "
            "on newly labelled examples"
        )
        retraining = await ask_for_retraining(home, job, paths, reason)
    used_up = retraining or window.examples >= WINDOW_EXAMPLES
    with closing(Store(home.store)) as store:
        seen = (*watch.seen, assessed.version) if used_up else watch.seen
        store.save_item(job.id, "watch", Watch(seen, paths))
    return Look(job.id, choice.model, metric, window.examples, comparison, retraining)


async def ask_for_retraining(home: Home, job: Job, paths: tuple[str, ...], reason: str) -> bytes:
    """Return the id of the job that will learn from these paths too. Raises FedjuryError."""
    for path in paths:
        additions.add(Path(home.worker_setup().state), job.workload, Path(path))
    with open_records(home) as (store, registry):
        if listing := under_way(store, registry, job.name):
            return listing.id
    return (await carry_out(home, Retrain(job.id, reason), Job)).id
