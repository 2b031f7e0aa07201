"""Run an example's job on three sites inside this process: python examples/run.py table"""

import asyncio
import runpy
import sys
import tempfile
import tomllib
from pathlib import Path

from fedjury.node.harness import Site, over_sockets

HERE = Path(__file__).resolve().parent
NAMES = ("images", "table", "regression")
WORKLOADS = {"progression": f"{HERE / 'regression' / 'workload.py'}:Progression"}


async def run(name: str, folder: Path) -> dict[str, float]:
    """Print how the job went, and return the final model's pooled metrics."""
    paths = runpy.run_path(str(HERE / name / "make_data.py"))["make_data"](folder)
    job = tomllib.loads((HERE / name / "job.toml").read_text(encoding="utf-8"))
    async with over_sockets([Site(path, workloads=WORKLOADS) for path in paths]) as federation:
        history = await federation.run(**job)
    for number, past in enumerate(history.rounds, 1):
        figures = {metric: estimate.value for metric, estimate in past.quality.items()}
        print(f"round {number}:", ", ".join(f"{k} {v:.3f}" for k, v in figures.items()))
    return figures


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in NAMES:
        sys.exit(f"name one example: {', '.join(NAMES)}")
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(run(sys.argv[1], Path(temporary)))
