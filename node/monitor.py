"""The monitor: it follows a deployed model on newly labelled examples."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import closing
from operator import add
from pathlib import Path

from msgspec.structs import replace

from fedjury.node.admin.commands import Retrain
from fedjury.node.admin.model_selection import SelectedModel
from fedjury.node.config.home import Home
from fedjury.node.deployment.retraining import carries_on, under_way
from fedjury.node.dispatch import execute_in
from fedjury.node.store.database import Store
from fedjury.node.store.history import open_records
from fedjury.protocol.codec import Digest, Value
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.protocol.tuning import PLAIN, Tuning
from fedjury.protocol.work import Assess, Assessed, Measurement
from fedjury.roles.data import additions
from fedjury.roles.deployment.monitor import MIN_EXAMPLES, Comparison, compare

WINDOW_EXAMPLES = 200
"""Until so many have come, new examples join the last ones: a few at a time would show nothing."""


class MonitorState(Value, frozen=True):
    seen: tuple[Digest, ...] = ()
    """Data versions whose examples have been tested."""
    paths: tuple[str, ...] = ()
    window: Measurement | None = None
    """The results so far on a window that is still open."""
    tuning: Tuning = PLAIN
    reference: Measurement | None = None
    """Under that tuning, in place of the deployment's."""

    def extended(self, path: str, assessed: Assessed) -> "MonitorState":
        window = assessed.measurements[0]
        if self.window:
            window = Measurement(
                self.window.examples + window.examples,
                tuple(map(add, self.window.sums, window.sums)),
                tuple(map(add, self.window.squares, window.squares)),
                self.window.independent + window.independent,
                tuple(map(add, self.window.classes, window.classes)),
                tuple(map(add, self.window.right, window.right)),
            )
        seen, paths = {*self.seen, assessed.version}, {*self.paths, path}
        return replace(self, seen=tuple(sorted(seen)), paths=tuple(sorted(paths)), window=window)


class MonitorResult(Value, frozen=True, omit_defaults=False):
    job: Digest
    model: Digest
    metric: str
    examples: int
    comparison: Comparison | None
    """None while there are too few new examples."""
    retraining: Digest | None
    """The job that has been asked for, now or earlier."""
    added: tuple[str, ...]
    """The monitored data that it learns from at this site."""


async def check_model(
    home: Home,
    selected: SelectedModel,
    assess: Callable[[Assess], Awaitable[object]],
    data: Path | None,
    threshold: float,
    force: bool = False,
) -> MonitorResult:
    """Test the model on what is new at a path, and ask for retraining if it has degraded.

    With `force`, ask in any case. Raises FedjuryError.
    """
    job, deployment = selected.job, selected.deployment
    if deployment is None:
        raise FedjuryError("that job's model is not deployed yet; let the daemon finish the job")
    reference = deployment.reference
    if not (force or (reference and reference.examples >= MIN_EXAMPLES)):
        raise FedjuryError(
            f"this site had fewer than {MIN_EXAMPLES} test examples when the model was deployed, "
            "so there is nothing to compare with; monitor it at another site, or use --retrain"
        )
    with closing(Store(home.store)) as store:
        state = store.item(job.id, "watch", MonitorState) or MonitorState()

    async def assessed(path: str = "", since: tuple[bytes, ...] = ()) -> Assessed:
        model, tuning = (selected.model,), selected.tuning
        found = await assess(Assess(job.id, job.workload, model, path, since, tuning=tuning))
        assert isinstance(found, Assessed)
        return found

    if data and state.tuning != selected.tuning:
        # What was measured so far is of other answers.
        anew = (await assessed()).measurements[0] if selected.tuning.changes_answers else None
        state = MonitorState((), state.paths, None, selected.tuning, anew)
    if data:
        path = str(data.absolute())
        state = state.extended(path, await assessed(path, (*deployment.known, *state.seen)))
    reference = state.reference or reference
    metrics, window = job.workload.metrics, state.window
    comparison = compare(metrics, reference, window, threshold) if reference and window else None
    reason = "an operator asks for it" * force
    if comparison and comparison.degraded:
        # Every site reads the reason, so it holds no figure.
        reason = f"its {metrics[0].name} has got worse on newly labelled examples"
    retraining = await _ask_for_retraining(home, job, state.paths, reason) if reason else None
    examples = window.examples if window else 0
    if retraining or examples >= WINDOW_EXAMPLES:
        state = replace(state, window=None)
    with closing(Store(home.store)) as store:
        await asyncio.to_thread(store.save_item, job.id, "watch", state)
    metric = metrics[0].name if metrics else ""
    metric = "balanced accuracy" if comparison and comparison.is_balanced else metric
    added = _learnt_from(home, job, state.paths) if retraining else ()
    return MonitorResult(job.id, selected.model, metric, examples, comparison, retraining, added)


def _learnt_from(home: Home, job: Job, paths: tuple[str, ...]) -> tuple[str, ...]:
    """By a retraining of the job: these paths, and those that the job has learnt from itself."""
    inherited = additions.listed(Path(home.worker_setup().state), job.workload, job.id)
    return tuple(map(str, additions.remaining([*dict.fromkeys([*inherited, *map(Path, paths)])])))


async def _ask_for_retraining(home: Home, job: Job, paths: tuple[str, ...], reason: str) -> bytes:
    """Return the id of the job that will learn from these paths too. Raises FedjuryError."""
    with open_records(home) as (store, registry):
        job_entry = under_way(store, registry, job.name)
        other = store.job(job_entry.id) if job_entry else None
    if other and carries_on(other, job):
        additions.add(Path(home.worker_setup().state), job.workload, other.id, map(Path, paths))
        return other.id
    return (await execute_in(home, Retrain(job.id, reason, paths), Job)).id
