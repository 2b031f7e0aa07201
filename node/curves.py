"""Each job's published figures, round by round, as TensorBoard's event files."""

import importlib
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from fedjury.node.driver.node import Node
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Verdict


def curves(node: Node, folder: Path) -> Coroutine[Any, Any, None]:
    """What writes the rounds that are committed from now on. Raises FedjuryError at once."""
    try:
        summary = importlib.import_module("tensorboard.summary")
    except ImportError as error:
        raise FedjuryError(
            "`tensorboard` is set in node.toml; in fedjury's folder, run: pip install '.[curves]'"
        ) from error
    written = {job: driver.rounds_done for job, driver in node.jobs.items()}

    def write(job: bytes, verdicts: list[Verdict]) -> None:
        # By id alone: the job's name is a peer's text.
        writer = summary.Writer(str(folder / job.hex()[:12]))
        for verdict in verdicts:
            own = verdict.site_quality.get(node.name, {})
            figures = {f"pooled/{name}": found.value for name, found in verdict.quality.items()}
            for tag, value in (figures | {f"site/{name}": own[name] for name in own}).items():
                writer.add_scalar(tag, value, verdict.round - 1)  # It tests the last one's model.
        writer.close()

    def behind() -> list[bytes]:
        return [job for job, own in node.jobs.items() if own.rounds_done > written.get(job, 0)]

    async def catch_up() -> None:
        for job in behind():
            rounds = range(written.get(job, 0) + 1, node.jobs[job].rounds_done + 1)
            outcomes = (node.store.outcome(job, round) for round in rounds)
            await node.clock.offload(write, job, [o.verdict for o in outcomes if o])
            written[job] = rounds[-1]

    async def follow() -> None:
        while True:
            await node.changed.until(behind)
            await node.diagnostics.retry("write the curves", catch_up)

    return follow()
