"""Hold-out accuracy of jobs with default settings, by privacy mode and ε, on real nodes."""

import argparse
import asyncio
import csv
import logging
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tomli_w

from fedjury.node.demo.digits import partition_digits
from fedjury.node.demo.plan import Plan
from fedjury.node.harness import Site, in_memory
from fedjury.protocol.errors import PermanentError
from fedjury.protocol.tensors import Array
from fedjury.protocol.work import Assess, Assessed
from fedjury.roles import plugins
from fedjury.roles.data.partition import Partition
from fedjury.roles.workloads import catalogue
from fedjury.roles.workloads.classifier.workload import Classifier
from fedjury.scripts import fashion_mnist

TABLE = {"label": "label", "patient": False}
MODES = ("open", "summed", "8", "4", "2", "1")
"""A number is a private job's ε."""


def write_tables(folder: Path, header: Sequence[str], parts: Sequence[Array]) -> list[Path]:
    paths = [folder / f"part-{number}.csv" for number in range(len(parts))]
    for path, rows in zip(paths, parts, strict=True):
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header, *rows.tolist()])
    return paths


def heart(folder: Path, seed: int, source: Path) -> Partition:
    """Each table in `source` is a hospital's. A third of each is held out."""
    random, kept, held = np.random.default_rng(seed), [], []
    for path in sorted(source.glob("*.csv")):
        header, *rows = csv.reader(path.read_text(encoding="utf-8").splitlines())
        third, rest = np.split(random.permutation(np.array(rows)), [len(rows) // 3])
        kept.append(rest)
        held.append(third)
    *sites, holdout = write_tables(folder, header, [*kept, np.concatenate(held)])
    return Partition(tuple(sites), holdout, TABLE | {"classes": ["disease", "healthy"]})


def wisconsin(folder: Path, seed: int, source: Path, one_class: bool = False) -> Partition:
    """The breast cancer table of Wolberg, Street and Mangasarian. A fifth is held out."""
    from sklearn.datasets import load_breast_cancer

    data = load_breast_cancer()
    rows = np.random.default_rng(seed).permutation(np.column_stack([data.data, data.target]))
    held, rest = np.split(rows, [len(rows) // 5])
    parts = [rest[site::3] for site in range(3)]
    if one_class:
        benign, malignant = rest[rest[:, -1] == 1], rest[rest[:, -1] == 0]
        parts = [benign[::2], benign[1::2], malignant]
    *sites, holdout = write_tables(folder, [*data.feature_names, "label"], [*parts, held])
    if one_class:
        # Tumours differ so much in size that the sites must confirm that their units are the same.
        units = {"columns": {str(name): {"factor": 1} for name in data.feature_names}}
        for path in (*sites, holdout):
            path.with_suffix(".mapping.toml").write_text(tomli_w.dumps(units), encoding="utf-8")
    return Partition(tuple(sites), holdout, TABLE | {"classes": 2})


def fashion(folder: Path, seed: int, source: Path) -> Partition:
    x, y = fashion_mnist.read(source, "train")
    paths = [folder / f"site-{site}.npz" for site in range(3)]
    parts = np.array_split(np.random.default_rng(seed).permutation(len(y)), len(paths))
    for path, rows in zip(paths, parts, strict=True):
        np.savez(path, x=x[rows], y=y[rows])
    x, y = fashion_mnist.read(source, "t10k")
    np.savez(folder / "holdout.npz", x=x, y=y)
    return Partition(tuple(paths), folder / "holdout.npz", {"classes": 10})


@dataclass(frozen=True)
class Study:
    partition: Callable[[Path, int, Path], Partition]
    rounds: int = 10
    cheats: int = 0
    """So many sites lie, and as many others poison, as in the demo."""


STUDIES = {
    "heart": Study(heart),
    "demo": Study(lambda folder, seed, _: partition_digits(folder, 5, seed, images=True), 8, 1),
    "wisconsin": Study(wisconsin),
    "one-class": Study(partial(wisconsin, one_class=True)),
    "fashion": Study(fashion),
}


def privacy_of(mode: str) -> dict[str, Any]:
    return {"privacy": mode} if mode.isalpha() else {"privacy": "private", "epsilon": float(mode)}


async def accuracy(study: Study, mode: str, seed: int, source: Path = Path()) -> float:
    with tempfile.TemporaryDirectory(prefix="fedjury-") as temporary:
        folder = Path(temporary)
        data = study.partition(folder, seed, source)
        plan = Plan(len(data.sites), study.rounds, study.cheats, study.cheats, seed, folder)
        adversaries = (plugins.adversary(plan.adversary(name)) for name in plan.names)
        async with in_memory(list(map(Site, data.sites, adversaries)), seed=seed) as federation:
            draft = {"rounds": study.rounds, "seed": seed, **privacy_of(mode)}
            try:
                history = await federation.run(**draft, settings=data.settings)
            except PermanentError as refusal:
                print(f"{mode}, seed {seed}, with drafted settings: {refusal}", file=sys.stderr)
                drafted = catalogue.configure(Classifier, data.settings).complete(data.sites[0])
                history = await federation.run(**draft, settings=msgspec.to_builtins(drafted))
            job, holdout = history.job, str(data.holdout)
            request = Assess(job.id, job.workload, (history.model,), holdout)
            [found] = (await federation.nodes["site-0"].compute.ask(request, Assessed)).measurements
    return found.sums[0] / found.examples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("folder", type=Path, nargs="?", help="of the heart tables or Fashion-MNIST")
    parser.add_argument("--modes", nargs="+", default=MODES)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    if options.study == "heart" and not (options.folder and any(options.folder.glob("*.csv"))):
        parser.error("give the folder that holds the hospitals' tables")
    logging.disable(logging.WARNING)  # The sites' notices of unused updates.
    study, source = STUDIES[options.study], options.folder or fashion_mnist.FOLDER
    for mode in options.modes:
        seeds = range(options.first_seed, options.first_seed + options.seeds)
        found = 100 * np.array([asyncio.run(accuracy(study, mode, seed, source)) for seed in seeds])
        print(f"{mode}: {found.mean():.1f}% ({found.min():.1f} to {found.max():.1f})", flush=True)


if __name__ == "__main__":
    main()
