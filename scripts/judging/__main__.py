"""Measure the jury on the simulator's nodes, and print the tables of docs/judging-results.md."""

import logging
from collections.abc import Callable, Iterator
from itertools import islice, product
from pathlib import Path
from typing import Annotated

import typer
from msgspec.structs import replace

from fedjury.scripts import fashion_mnist
from fedjury.scripts.judging import grid, search, tables
from fedjury.scripts.judging.cases import Case, Runs
from fedjury.scripts.judging.data import Sources

PARTS = (
    "honest",
    "attacks",
    "hardest",
    "baselines",
    "credit",
    "coverage",
    "backdoor",
    "search",
    "panels",
)
MODES = ("private", "open")


def parts(
    runs: Runs, names: list[str], seed: int, jobs: int
) -> dict[str, Callable[[], Iterator[str]]]:
    named = list(islice(grid.attacked(names, seed + 10**4), jobs))
    some = [pair for pair in named if 3 < pair[1].sites < 10][: max(jobs // 5, 1)]

    def attacks() -> Iterator[str]:
        yield from tables.attacks(runs, named)
        yield from tables.accusations(runs, [case for _, case in named])

    def worst() -> Iterator[str]:
        """Each play is found on some seeds, and measured on others."""
        rows = []
        targets = [("heart", 4, 0.0)] * ("heart" in names) + [("digits", 4, 0.7)]
        for target, mode in product(targets, MODES):
            cases = [Case(*target, mode, seed + number) for number in range(2 + max(jobs // 25, 1))]
            play = search.worst_play(runs, cases[:2], max(jobs // 8, 2))
            tried = [search.played(case, play) for case in cases[2:]]
            plain = [replace(case, defence="mean") for case in tried]
            words = ", ".join(f"{name} {value}" for name, value in play.items())
            rows.append(
                (f"{target[0]}, {mode}", words, tables.gaps(runs, tried), tables.gaps(runs, plain))
            )
        yield from tables.table(("", "the worst play", "jury", "plain mean"), rows)

    def panels() -> Iterator[str]:
        many, count = [name for name in names if name != "heart"], max(jobs // 5, 1)
        honest = islice(grid.honest(many, seed + 2 * 10**4, grid.PANEL_SITES), count)
        cheated = islice(grid.attacked(many, seed + 3 * 10**4, grid.PANEL_SITES), 2 * count)
        return tables.panels(runs, [*honest], [case for _, case in cheated])

    like = [
        Case("plenty", 4, 1e6, MODES[number % 2], seed + number)
        for number in range(max(jobs // 4, 2))
    ]
    planted = [
        Case("digits", 5, 5.0, mode, seed + number, attacks=(("scale", {"factor": factor}),))
        for mode, factor, number in product(MODES, (1, 5), range(max(jobs // 100, 1)))
    ]
    return {
        "honest": lambda: tables.honest(runs, list(islice(grid.honest(names, seed), jobs))),
        "attacks": attacks,
        "hardest": lambda: tables.attacks(
            runs, list(islice(grid.hardest(names, seed + 4 * 10**4), jobs))
        ),
        "baselines": lambda: tables.baselines(runs, [case for _, case in some]),
        "credit": lambda: tables.credit(runs, some),
        "coverage": lambda: tables.coverage(runs, like),
        "backdoor": lambda: tables.backdoor(runs, planted),
        "search": worst,
        "panels": panels,
    }


def main(
    folder: Annotated[Path, typer.Argument(help="For the jobs' outcomes, which are reused.")],
    heart: Annotated[Path | None, typer.Option(help="The UCI heart hospitals' tables.")] = None,
    dialysis: Annotated[Path | None, typer.Option(help="SurvSet's Dialysis, as CSV.")] = None,
    cifar: Annotated[Path | None, typer.Option(help="CIFAR-100 as train/ and test/.")] = None,
    fashion: Path = fashion_mnist.FOLDER,
    seed: Annotated[int, typer.Option(help="The rules were set on other seeds.")] = 2000,
    jobs: Annotated[int, typer.Option(min=1, help="To draw, honest and attacked each.")] = 200,
    part: Annotated[list[str] | None, typer.Option(help=f"Only: {', '.join(PARTS)}.")] = None,
) -> None:
    if unknown := set(part or ()) - set(PARTS):
        raise typer.BadParameter(f"there is no part {min(unknown)}; choose from {', '.join(PARTS)}")
    logging.getLogger("fedjury").setLevel(logging.ERROR)
    sources = Sources(heart, dialysis, fashion, cifar)
    every = parts(Runs(sources, folder), sources.names, seed, jobs)
    for name in part or PARTS:
        print(f"## {name}\n")
        for line in every[name]():
            print(line, flush=True)


if __name__ == "__main__":
    typer.run(main)
