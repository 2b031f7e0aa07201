"""Every measure, by the name that `--only` takes, and the report of those that were taken."""

import os
import platform
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version

import psutil

from fedjury.scripts.benchmarks import (
    commands,
    epochs,
    ledger,
    rounds,
    scaling,
    table,
    tester,
    traffic,
    verdict,
)
from fedjury.scripts.benchmarks.context import BenchContext
from fedjury.scripts.benchmarks.results import Measure, Row, markdown, take
from fedjury.scripts.benchmarks.runs import COLUMNS

GROUPS: dict[str, Callable[[BenchContext], Iterator[Measure]]] = {
    "large": rounds.large,
    "crowd": rounds.crowd,
    "small": rounds.small,
    "lenet": rounds.lenet,
    "modes": rounds.modes,
    "epochs": epochs.epochs,
    "tasks": tester.tasks,
    "anvil": ledger.anvil,
    "embedded": ledger.embedded,
    "verdict": verdict.verdict,
    "scale-sites": scaling.sites,
    "scale-model": scaling.model,
    "scale-rounds": scaling.rounds,
    "scale-examples": scaling.examples,
    "commands": commands.commands,
    "table": table.table,
    "traffic": traffic.traffic,
    "summed": rounds.summed,
    "slow-links": rounds.slow_links,
    "fast-links": rounds.fast_links,
    "demo": commands.demo,
    "huge": rounds.huge,
}
SLOW = ("traffic", "summed", "slow-links", "fast-links", "demo", "huge")
"""A quick run takes these only if they are named."""


def take_all(bench: BenchContext, only: Sequence[str]) -> list[Row]:
    rows = []
    for group in only or [name for name in GROUPS if not (bench.quick and name in SLOW)]:
        for measure in GROUPS[group](bench):
            rows.append(take(measure))
            print(" | ".join(filter(None, rows[-1].cells())), file=sys.stderr, flush=True)
    return rows


def report(bench: BenchContext, rows: Sequence[Row], load: float, seconds: float) -> str:
    """Markdown. `load` is the machine's load average from before the first measure."""
    machine = (
        f"{os.cpu_count()} cores ({platform.machine()}), "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB, {platform.system()}, "
        f"Python {platform.python_version()}, torch {version('torch')}"
    )
    machine += "".join(f", {name} {peer.version}" for name, peer in bench.peers.items())
    kind = "A quick run, at reduced sizes," if bench.quick else "A run"
    parts = [
        f"{kind} of {seconds / 60:.1f} minutes on {machine}; load beforehand {load:.1f}.",
        markdown(("measure", "result", "target", "met", "detail"), map(Row.cells, rows)),
    ]
    timed = [
        (str(case), side, *run.cells()) for (side, case), run in bench.runs.items() if run.times
    ]
    if timed:
        parts.append(markdown(("job", "system", *COLUMNS), timed))
    return "\n\n".join(parts)
