"""Run an example's job on three sites inside this process: python examples/run.py table"""

import asyncio
import runpy
import sys
import tempfile
import tomllib
from pathlib import Path

from fedjury.node.deployment.deployments import Deployments
from fedjury.node.harness import Site, in_memory

HERE = Path(__file__).resolve().parent
NAMES = ("images", "table", "regression")
WORKLOADS = {"progression": f"{HERE / 'regression' / 'workload.py'}:Progression"}


async def run(name: str, folder: Path, seed: int = 0) -> dict[str, float]:
    """Print how the job went, and return the final model's metrics on the held-out examples."""
    paths = runpy.run_path(str(HERE / name / "make_data.py"))["make_data"](folder)
    job = tomllib.loads((HERE / name / "job.toml").read_text(encoding="utf-8"))
    sites = [Site(path, workloads=WORKLOADS) for path in paths]
    async with in_memory(sites, seed=seed) as federation:
        history = await federation.conclude(await federation.submit(**job))
        deployed = [Deployments(node.store).current() for node in federation.nodes.values()]
    for number, past in enumerate(history.rounds, 1):
        if figures := {metric: estimate.value for metric, estimate in past.quality.items()}:
            show(f"round {number}, as reported with noise", figures)
    # Real sites keep these exact results to themselves.
    own = [deployment.reference for deployment in deployed if deployment and deployment.reference]
    examples = sum(result.examples for result in own)
    exact = {
        metric.name: sum(result.sums[place] for result in own) / metric.scale / examples
        for place, metric in enumerate(history.job.workload.metrics)
    }
    show(f"the final model on {examples} held-out examples", exact)
    return exact


def show(what: str, figures: dict[str, float]) -> None:
    print(f"{what}:", ", ".join(f"{name} {value:.3f}" for name, value in figures.items()))


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in NAMES:
        sys.exit(f"name one example: {', '.join(NAMES)}")
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(run(sys.argv[1], Path(temporary)))
