"""Harmful trainers on real nodes: the jury beside plain averaging, the median and Krum.

python -m fedjury.scripts.reproductions.trainers --out trainers
"""

import asyncio
import logging
from collections import defaultdict
from itertools import product
from pathlib import Path
from statistics import mean
from typing import Annotated

import numpy as np
import typer

from fedjury.node.cli.output import say, show_table
from fedjury.node.simulation.replay import replay
from fedjury.node.simulation.run import simulate
from fedjury.node.simulation.scenario import Scenario
from fedjury.node.simulation.summary import Summary, summarise, turns_out
from fedjury.node.simulation.trace import read_trace
from fedjury.protocol.codec import digest
from fedjury.scripts import fashion_mnist
from fedjury.scripts.reproductions import trainer_runs as runs
from fedjury.scripts.reproductions.trainer_runs import Case

FASHION_EXAMPLES = 6000

Outcomes = dict[Case, list[Summary]]
"""One for each seed."""


def convert_fashion_mnist(folder: Path, out: Path) -> runs.DataSet:
    for part in ("train", "t10k"):
        x, y = fashion_mnist.read(folder, part)
        np.savez(out / f"{part}.npz", x=x[:FASHION_EXAMPLES], y=y[:FASHION_EXAMPLES])
    return runs.fashion_mnist(str(out / "train.npz"), str(out / "t10k.npz"))


def outcome(scenario: Scenario, out: Path, name: str) -> Summary:
    """A run whose trace is in the folder is not played again, unless the judge has changed."""
    path = out / f"{name}-{digest('scenario', scenario).hex()[:8]}.trace".replace(" ", "-")
    trace = read_trace(path) if path.exists() else None
    if trace is None or replay(trace, trace.header.job.rules.judge) != trace:
        trace = asyncio.run(simulate(scenario, path.with_suffix(".unfinished")))
        path.with_suffix(".unfinished").replace(path)
    return summarise(trace)


def accuracies(summaries: list[Summary]) -> list[float]:
    return [100 * (summary.final_holdout or 0) for summary in summaries]


def held_out(summaries: list[Summary], planted: bool) -> str:
    out, turns = turns_out(summaries, "trainer", planted)
    return f"{out} of {turns}" if turns else "-"


def show(name: str, outcomes: Outcomes) -> None:
    def gap(threat: str) -> str:
        ideal = Case("honest seven alone" if threat.startswith(runs.ATTACKS) else "none", "mean")
        gaps = np.subtract(accuracies(outcomes[Case(threat, "jury")]), accuracies(outcomes[ideal]))
        return f"{gaps.mean():+.2f} ({gaps.min():+.2f})"

    def accuracy(threat: str, defence: str) -> str:
        found = outcomes.get(Case(threat, defence))
        return f"{mean(accuracies(found)):.1f}" if found else "-"

    threats = list(dict.fromkeys(case.threat for case in outcomes))
    compared = [threat for threat in threats if threat.startswith((*runs.ATTACKS, "none", "frame"))]
    show_table(
        f"{name}: final hold-out accuracy in %. The gap is the jury's to plain averaging of the "
        "honest trainers, as a mean (and at the worst seed)",
        ("threat", "jury", *runs.BASELINES, "gap"),
        (
            (
                threat,
                *(accuracy(threat, defence) for defence in ("jury", *runs.BASELINES)),
                gap(threat) if threat in compared else "-",
            )
            for threat in threats
        ),
    )
    show_table(
        f"{name}: updates that the jury did not use",
        ("threat", "harmful", "honest", f"{runs.SPECIALIST}'s"),
        (
            (
                case.threat,
                held_out(summaries, planted=True),
                held_out(summaries, planted=False),
                sum(
                    runs.SPECIALIST in r.held_out_trainers | r.unused_updates
                    for s in summaries
                    for r in s.rounds[:-1]
                ),
            )
            for case, summaries in outcomes.items()
            if case.defence == "jury"
        ),
    )


def main(
    out: Annotated[Path, typer.Option(help="For the traces. Those already there are reused.")],
    fashion: Annotated[Path, typer.Option(help="Fashion-MNIST's folder.")] = fashion_mnist.FOLDER,
    first_seed: int = 100,
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    rounds: Annotated[int, typer.Option(min=1)] = 10,
    skew: Annotated[float, typer.Option(min=0.001, help="The labels' concentration.")] = 0.7,
    first_round: Annotated[int, typer.Option(min=1, help="When the attacks begin.")] = 1,
) -> None:
    logging.getLogger("fedjury").setLevel(logging.ERROR)
    out.mkdir(parents=True, exist_ok=True)
    data_sets = {"digits": runs.digits(), "Fashion-MNIST": convert_fashion_mnist(fashion, out)}
    outcomes: dict[str, Outcomes] = {name: defaultdict(list) for name in data_sets}
    for seed, name, case in product(range(first_seed, first_seed + seeds), data_sets, runs.cases()):
        label = f"{name} {seed} {case.threat} {case.defence}"
        scenario = runs.scenario(case, data_sets[name], seed, rounds, skew, first_round)
        summary = outcome(scenario, out, label)
        outcomes[name][case].append(summary)
        say(f"{label}: {summary.final_holdout:.1%}", stderr=True)
    for name in data_sets:
        show(name, outcomes[name])


if __name__ == "__main__":
    typer.run(main)
