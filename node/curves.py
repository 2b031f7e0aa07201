"""Each job's published figures, round by round, for TensorBoard or MLflow."""

import importlib
import os
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from fedjury.node.driver.node import Node
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Verdict

Points = list[tuple[str, float, int]]
"""Each has its curve's name, its value and its round."""
Writer = Callable[[str, Points], None]
"""It is given the job's id alone, since the job's name is a peer's text."""


def _library(name: str, extra: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise FedjuryError(
            f"`{extra}` is set in node.toml; in fedjury's folder, run: pip install '.[{extra}]'"
        ) from error


def tensorboard(folder: Path) -> Writer:
    """Raises FedjuryError."""
    summary = _library("tensorboard.summary", "tensorboard")

    def write(job: str, points: Points) -> None:
        writer = summary.Writer(str(folder / job))
        for point in points:
            writer.add_scalar(*point)
        writer.close()

    return write


def mlflow(address: str, site: str) -> Writer:
    """A run for each job and site, in the experiment "fedjury". Raises FedjuryError."""
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    # The daemon tries again by itself, and must not wait minutes to stop.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "10")
    library = _library("mlflow", "mlflow")

    def write(job: str, points: Points) -> None:
        try:
            client, name = library.MlflowClient(address), f"{job} at {site}"
            found = client.get_experiment_by_name("fedjury")
            experiment = found.experiment_id if found else client.create_experiment("fedjury")
            runs = client.search_runs([experiment], f"run_name = '{name}'")
            run = (runs[0] if runs else client.create_run(experiment, run_name=name)).info.run_id
            for tag, value, step in points:
                client.log_metric(run, tag, value, step=step)
            client.set_terminated(run)
        except library.MlflowException as error:
            raise FedjuryError(f"MLflow takes no curves: {error}") from error

    return write


def _points(site: str, verdict: Verdict) -> Points:
    figures = {f"pooled/{name}": found.value for name, found in verdict.quality.items()}
    figures |= {f"site/{name}": own for name, own in verdict.site_quality.get(site, {}).items()}
    # A round tests the last one's model.
    return [(tag, value, verdict.round - 1) for tag, value in figures.items()]


def curves(node: Node, write: Writer) -> Coroutine[Any, Any, None]:
    """What writes the rounds that are committed from now on."""
    written = {job: driver.rounds_done for job, driver in node.jobs.items()}

    def behind() -> list[bytes]:
        return [job for job, own in node.jobs.items() if own.rounds_done > written.get(job, 0)]

    async def catch_up() -> None:
        for job in behind():
            rounds = range(written.get(job, 0) + 1, node.jobs[job].rounds_done + 1)
            outcomes = (node.store.outcome(job, round) for round in rounds)
            points = [point for o in outcomes if o for point in _points(node.name, o.verdict)]
            await node.clock.offload(write, job.hex()[:12], points)
            written[job] = rounds[-1]

    async def follow() -> None:
        while True:
            await node.changed.until(behind)
            await node.diagnostics.retry("write the curves", catch_up)

    return follow()
