"""Whether `fedjury compare` advises well: python -m fedjury.scripts.benefit LABEL SITE.csv...

Each split keeps a third of every site's rows from the job and from the comparison. The advised
model is tested on them, beside scikit-learn's logistic regression on the site's data alone.
All columns but the label must hold numbers.
"""

import asyncio
import csv
import logging
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import polars as pl
import typer
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from fedjury.node.harness import Site, in_memory
from fedjury.node.store.history import JobHistory
from fedjury.protocol.tuning import Tuning
from fedjury.roles.deployment.compare import compare
from fedjury.roles.deployment.predict import predict
from fedjury.roles.runtime.config import WorkerConfig


def _split(table: Path, folder: Path, seed: int) -> tuple[Path, Path]:
    header, *rows = table.read_text("utf-8").splitlines()
    np.random.default_rng(seed).shuffle(rows)
    kept, tested = folder / f"kept-{table.name}", folder / f"tested-{table.name}"
    kept.write_text("\n".join([header, *rows[len(rows) // 3 :]]), "utf-8")
    tested.write_text("\n".join([header, *rows[: len(rows) // 3]]), "utf-8")
    return kept, tested


def _accuracy(
    setup: WorkerConfig, done: JobHistory, tuning: Tuning, tested: Path, label: str
) -> float:
    job, truth = done.job, csv.DictReader(tested.read_text("utf-8").splitlines())
    rows = predict(setup, job.id, job.workload, done.model, [tested], tuning)
    return float(np.mean([a["prediction"] == b[label] for a, b in zip(rows, truth, strict=True)]))


def _own_accuracy(kept: Path, tested: Path, label: str) -> float:
    train, test = (pl.read_csv(path, infer_schema_length=None) for path in (kept, tested))
    model = make_pipeline(StandardScaler(), LogisticRegression())
    model = model if train[label].n_unique() > 1 else DummyClassifier()
    model.fit(train.drop(label).to_numpy(), train[label].to_numpy())
    return float(model.score(test.drop(label).to_numpy(), test[label].to_numpy()))


async def _trial(
    label: str, parts: list[tuple[Path, Path]], privacy: str, seed: int
) -> list[list[float]]:
    """For each site: own, shared and advised accuracy, and whether sharing is said to help."""
    results = []
    async with in_memory([Site(kept) for kept, _ in parts], seed=seed, share=True) as federation:
        settings = {"label": label, "patient": False}
        job = await federation.submit(rounds=10, privacy=privacy, settings=settings)
        shared = await federation.conclude(job)
        for name, (kept, tested) in zip(federation.names, parts, strict=True):
            models, state = federation.nodes[name].compute.models.folder, kept.with_suffix("")
            setup = WorkerConfig(
                member=name,
                models=str(models),
                state=str(state),
                data={"main": str(kept)},
                salt=b"",
            )
            found = compare(setup, job, shared.model)
            tunings = {"shared": Tuning(), "adapted": Tuning(found.adaptation), "own": found.own}
            plain, advised = (
                _accuracy(setup, shared, tunings[choice], tested, label)
                for choice in ("shared", found.advice)
            )
            helps = any(gain.low > 0 for gain in found.gains.values())
            results.append([_own_accuracy(kept, tested, label), plain, advised, helps])
    return results


def main(
    label: str,
    tables: list[Path],
    splits: Annotated[int, typer.Option(min=1)] = 10,
    privacy: str = "private",
) -> None:
    logging.disable(logging.WARNING)
    trials = []
    for seed in range(splits):
        with tempfile.TemporaryDirectory() as folder:
            parts = [_split(table, Path(folder), seed) for table in tables]
            trials.append(asyncio.run(_trial(label, parts, privacy, seed)))
    print("| site | own | shared | advised | said to help |\n| --- | --- | --- | --- | --- |")
    for table, means in zip(tables, np.mean(trials, axis=0), strict=True):
        print(f"| {table.stem} | {' | '.join(f'{mean:.1%}' for mean in means)} |")


if __name__ == "__main__":
    typer.run(main)
