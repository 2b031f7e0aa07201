"""Survival in TCGA's breast cancer patients over six regions, on FLamby's split, with no code.

python -m fedjury.scripts.reproductions.tcga FOLDER, which has FLamby's brca.csv and
train_test_split.csv.
"""

import asyncio
import sys
import tempfile
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl

from fedjury.node.harness import Site, in_memory
from fedjury.protocol.tensors import Array
from fedjury.roles.deployment.predict import predict
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.workloads import catalogue

SETTINGS = {"time": "T", "event": "E", "patient": "pid"}


def harrell(risks: Array, times: Array, events: Array) -> float:
    first = (events[:, None] > 0) & (times[:, None] < times)
    return float(((1 + np.sign(risks[:, None] - risks)) / 2)[first].mean())


async def run(table: pl.DataFrame, folder: Path, seed: int, **job: Any) -> float:
    """The concordance on all regions' test patients, whom no site of the job holds."""
    paths, test = [], table.filter(pl.col("fold") == "test")
    for (name,), part in (
        table.filter(pl.col("fold") == "train")
        .sort("fold2", maintain_order=True)
        .group_by("fold2", maintain_order=True)
    ):
        paths.append(folder / f"{name}.csv")
        part.drop("fold", "fold2").write_csv(paths[-1])
    test.write_csv(folder / "test.csv")
    # As `fedjury draft` would at the largest region: it is too small for a private census.
    drafted = catalogue.configure(catalogue.BUILT_IN["survival"], SETTINGS).complete(paths[0])
    kept = ("dictionary", "label_center", "label_spread")
    settings = SETTINGS | msgspec.to_builtins({name: getattr(drafted, name) for name in kept})
    async with in_memory(
        list(map(Site, paths)), seed=seed, share=True, folder=folder
    ) as federation:
        history = await federation.run(workload="survival", settings=settings, seed=seed, **job)
        models = federation.nodes["site-0"].compute.models.path(history.model).parent
    config = WorkerConfig(member="", models=str(models), state=str(folder), data={}, salt=b"")
    spec = history.job.workload
    rows = predict(config, history.job.id, spec, history.model, [folder / "test.csv"])
    risks = np.array([row["risk"] for row in rows])
    return harrell(risks, test["T"].to_numpy(), test["E"].to_numpy())


def main(source: Path, seeds: int = 3) -> None:
    split = pl.read_csv(source / "train_test_split.csv")
    table = pl.read_csv(source / "brca.csv").join(split, "pid", maintain_order="left")
    for privacy in ("open", "private"):
        found = []
        for seed in range(seeds):
            with tempfile.TemporaryDirectory() as folder:
                found.append(
                    asyncio.run(run(table, Path(folder), seed, rounds=10, privacy=privacy))
                )
        print(f"{privacy}: {np.mean(found):.3f} ({min(found):.3f} to {max(found):.3f})", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
