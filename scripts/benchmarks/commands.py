"""How soon the everyday commands answer."""

import asyncio
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path

from fedjury.node.config.home import Home
from fedjury.node.launcher.processes import FEDJURY, daemon_command
from fedjury.protocol.errors import FedjuryError
from fedjury.scripts.benchmarks.context import BenchContext
from fedjury.scripts.benchmarks.federation import run_fedjury
from fedjury.scripts.benchmarks.meter import Meter, environment
from fedjury.scripts.benchmarks.results import AbsentError, Figure, Measure, Target, short
from fedjury.scripts.benchmarks.runs import MB, Case

ROUNDS = 10


def commands(bench: BenchContext) -> Iterator[Measure]:
    repeats, target = bench.sizes.repeats, Target("under", 0.5)
    status = cache(lambda: asyncio.run(_time_status(bench)))
    yield Measure("`fedjury --help`", "s", target, lambda: _time(repeats, "--help"))
    yield Measure("`fedjury status`, daemon stopped", "s", target, lambda: status()[0])
    yield Measure("`fedjury status`, daemon running", "s", target, lambda: status()[1])


def demo(bench: BenchContext) -> Iterator[Measure]:
    def seconds(python: str) -> float:
        with bench.folder() as name:
            return _once((python, *FEDJURY[1:]), "demo", "--out", f"{name}/demo")

    def take() -> Figure:
        if not (earlier := bench.pythons["earlier"]):
            raise AbsentError("name a Python with an earlier fedjury by --earlier-python")
        runs = [(seconds(sys.executable), seconds(earlier)) for _ in range(1 if bench.quick else 3)]
        now, before = map(statistics.median, zip(*runs, strict=True))
        return Figure(now / before, f"{short(now)} against {short(before)} s")

    yield Measure("the demo, against an earlier release's", "×", Target("at most", 1), take)


async def _time_status(bench: BenchContext) -> tuple[Figure, Figure]:
    with bench.folder() as name:
        await run_fedjury(Case(2, ROUNDS, dummy_bytes=MB // 4), Path(name), [])
        home = Home(Path(name) / "site-0")
        stopped = _time(bench.sizes.repeats, "status", str(home.folder))
        home.control_file.unlink(missing_ok=True)  # A daemon that was killed leaves it behind.
        with closing(Meter(Path(name), environment(1))) as meter:
            meter.start("again", *daemon_command(home))
            await meter.until(home.control_file.exists)
            await meter.until_idle()
            return stopped, _time(bench.sizes.repeats, "status", str(home.folder))


def _time(repeats: int, *arguments: str) -> Figure:
    times = [_once(FEDJURY, *arguments) for _ in range(1 + repeats)]
    return Figure(statistics.median(times[1:]), f"median of {repeats}")


def _once(program: Sequence[str], *arguments: str) -> float:
    start = time.perf_counter()
    done = subprocess.run(
        [*program, *arguments], capture_output=True, text=True, env=environment(1)
    )
    if done.returncode:
        raise FedjuryError(f"`fedjury {arguments[0]}` says: {done.stderr[-600:]}")
    return time.perf_counter() - start
