"""How fast `fedjury check` reads a large table, and in how much memory."""

import asyncio
import re
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import numpy as np
import polars as pl
import psutil

from fedjury.node.admin.founding import found
from fedjury.node.config.home import Home
from fedjury.node.config.settings import Config
from fedjury.node.launcher.processes import FEDJURY
from fedjury.protocol.errors import FedjuryError
from fedjury.scripts.benchmarks.context import BenchContext
from fedjury.scripts.benchmarks.meter import environment
from fedjury.scripts.benchmarks.results import Figure, Measure, Target

ROWS = 1_000_000
BOUND = 256 << 20, 150
"""Bytes, and bytes for each row, as docs/data.md states them."""


def table(bench: BenchContext) -> Iterator[Measure]:
    run = cache(lambda rows: _check(bench, rows))

    def seconds() -> Figure:
        run(1000)  # Compiles the bytecode.
        return Figure(run(ROWS)[0], f"{run(ROWS)[1]:.1f} s of CPU; {run(1000)[0]:.1f} s for 1,000")

    def memory(rows: int) -> Figure:
        return Figure((run(rows)[2] - run(1000)[2]) / 1024)

    yield Measure(
        "`fedjury check`, a million rows of 5 columns", "s", Target("at most", 5), seconds
    )
    for rows in (ROWS,) if bench.quick else (ROWS, 4 * ROWS):
        yield Measure(
            f"its memory for {rows:,} rows, above that for 1,000",
            "MiB",
            Target("at most", round((BOUND[0] + BOUND[1] * rows) / 2**20)),
            partial(memory, rows),
        )


def _write(path: Path, rows: int) -> None:
    random = np.random.default_rng(0)
    columns = {
        "age": random.integers(20, 90, rows),
        "marker": random.normal(5, 1, rows).round(2),
        "pressure": random.normal(130, 15, rows).round(1),
        "sex": random.choice(["f", "m"], rows),
        "label": random.choice(["ill", "well"], rows),
    }
    pl.DataFrame(columns).write_csv(path)


def _check(bench: BenchContext, rows: int) -> tuple[float, float, int]:
    """Seconds, seconds of CPU, and the peak in KiB."""
    with bench.folder() as name:
        folder, address = Path(name), "127.0.0.1:7470"  # No daemon runs, so nothing listens.
        _write(folder / "table.csv", rows)
        (folder / "job.toml").write_text("rounds = 1\nsettings = { patient = false }\n")
        data = {"main": str(folder / "table.csv")}
        config = Config(format=1, listen=address, advertise=(address,), data=data)
        asyncio.run(found(Home(folder / "site"), "site", config, None))
        command, start = [*FEDJURY, "check", "site", "job.toml"], time.perf_counter()
        process = psutil.Popen(command, cwd=folder, env=environment(1), stdout=subprocess.DEVNULL)
        peak, cpu = 0, 0.0
        while process.poll() is None:
            # The usage that `wait` reports would include this process's own peak.
            with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                status = Path(f"/proc/{process.pid}/status").read_text()
                peak = max([peak, *map(int, re.findall(r"VmHWM:\s*(\d+)", status))])
                cpu = sum(process.cpu_times()[:2])
            time.sleep(0.02)
        if process.returncode:
            raise FedjuryError("`fedjury check` failed")
        return time.perf_counter() - start, cpu, peak
