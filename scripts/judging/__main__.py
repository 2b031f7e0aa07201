"""Measure the judging rules on real data, and print the tables of docs/judging-results.md."""

import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, TypeVar, cast

import numpy as np
import typer

from fedjury.scripts.judging import corpus, tables
from fedjury.scripts.judging.federation import Setting
from fedjury.scripts.judging.network import Perceptron
from fedjury.scripts.judging.replay import Recording, record

T = TypeVar("T")

PARTS = ("blatant", "honest", "coverage", "attacks", "less-data", "trainers", "long")
ROUNDS = {"digits": 20, "two classes": 20, "Fashion-MNIST": 10}


def kept(path: Path, compute: Callable[[], T]) -> T:
    if not path.exists():
        path.with_suffix(".partial").write_bytes(pickle.dumps(compute()))
        path.with_suffix(".partial").replace(path)
    return cast(T, pickle.loads(path.read_bytes()))


def settings(folder: Path, fashion: Path, cifar: Path | None) -> Iterator[Setting]:
    yield Setting(
        "digits", kept(folder / "digits.pickle", corpus.digits), Perceptron(64, 10), 5, 5, 0.2
    )
    small = kept(
        folder / "fashion.pickle", lambda: corpus.reduced(corpus.fashion_mnist(fashion), 48)
    )
    yield Setting("Fashion-MNIST", small, Perceptron(48, 10), 10, 2, 0.1)
    yield Setting("two classes", corpus.two_classes(small, 0, 6), Perceptron(48, 2), 5, 2, 0.1)
    if cifar:
        images = kept(folder / "cifar.pickle", lambda: corpus.cifar_100(cifar))
        yield Setting("CIFAR-100", images, Perceptron(64, 100), 18, 2, 0.2)


def record_lenet(fashion: Path, skew: float, seed: int) -> Recording:
    from fedjury.scripts.judging.lenet import LeNet

    images = corpus.fashion_mnist(fashion)
    images = replace(images, test=images.test[:3000], test_labels=images.test_labels[:3000])
    return record(Setting("Fashion-MNIST, CNN", images, LeNet(10), 10, 2, 0.05, 0.5), skew, seed, 3)


def main(
    folder: Annotated[Path, typer.Argument(help="Your own folder for recorded training runs.")],
    cifar: Annotated[Path | None, typer.Option(help="CIFAR-100 as train/ and test/.")] = None,
    fashion: Path = Path("/usr/share/datasets/fashion-mnist"),
    seed: Annotated[int, typer.Option(help="The rules were tuned on seeds under 400.")] = 400,
    part: Annotated[list[str] | None, typer.Option(help=f"Only: {', '.join(PARTS)}.")] = None,
) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    every = list(settings(folder, fashion, cifar))

    @cache
    def recordings(layout: str | None) -> list[Recording]:
        makers: dict[str, Callable[[], Recording]] = {}
        for offset, skew in enumerate(tables.SKEWS):
            for setting in every:
                rounds = ROUNDS.get(setting.name, 3)
                makers[f"{setting.name} {offset}"] = partial(
                    record, setting, skew, seed + offset, rounds
                )
            makers[f"lenet {offset}"] = partial(record_lenet, fashion, skew, seed + offset)
        found = (kept(folder / f"{name} {seed}.pickle", make) for name, make in makers.items())
        return [recording.laid_out(layout) if layout else recording for recording in found]

    def trainers() -> Iterator[str]:
        yield from tables.harmful_trainers(every[0], range(seed, seed + 5))
        yield from tables.harmful_trainers(every[1], range(seed, seed + 2))

    def long() -> Iterator[str]:
        jobs = [replace(every[0], trainers=count) for count in (3, 5, 10)]
        yield from tables.long_jobs([*jobs, *every[1:3]], range(seed, seed + 3))

    def rng() -> np.random.Generator:
        return np.random.default_rng(seed)

    parts: dict[str, Callable[[], Iterator[str]]] = {
        "blatant": lambda: tables.blatant_liars(recordings("jury"), rng()),
        "honest": lambda: tables.nobody_lies(recordings("jury"), rng()),
        "coverage": lambda: tables.coverage(recordings("jury"), rng()),
        "attacks": lambda: tables.every_attack(recordings("jury"), rng()),
        "less-data": lambda: tables.other_systems(recordings(None), rng()),
        "trainers": trainers,
        "long": long,
    }
    if unknown := set(part or ()) - set(parts):
        raise typer.BadParameter(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)}")
    # Plain averaging lets an attack overflow the model, which then counts as wrong throughout.
    with np.errstate(all="ignore"):
        for name in part or PARTS:
            for line in parts[name]():
                print(line, flush=True)


if __name__ == "__main__":
    typer.run(main)
