"""Time `fedjury audit` on a long job of the small CNN, and measure what each site stores.

The sites run in this process over real sockets, on a few random images each: an audit never
trains or tests, so its cost does not depend on the data. A folder that already holds the job is
only audited again.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from fedjury.node.harness import Site, over_sockets

EXAMPLES = 40
SETTINGS = {
    "model": "cnn",
    "classes": 10,
    "epochs": 1,
    "test_fraction": 0.5,
    "max_test_examples": 10,
}


def deal(folder: Path, count: int) -> list[Site]:
    """32 x 32 colour images whose class is the place of a bright stripe."""
    random, sites = np.random.default_rng(0), []
    folder.mkdir(parents=True)
    for number in range(count):
        y = np.arange(EXAMPLES) % 10
        x = random.integers(0, 128, (EXAMPLES, 3, 32, 32), np.uint8)
        for image, label in zip(x, y, strict=True):
            image[:, 3 * label : 3 * label + 3] += 127
        np.savez(folder / f"{number}.npz", x=x, y=y)
        sites.append(Site(folder / f"{number}.npz"))
    return sites


async def run_job(folder: Path, sites: int, rounds: int) -> None:
    async with over_sockets(deal(folder / "data", sites), folder=folder) as federation:
        # Without a long grace, a crowded machine would leave sites out and so shorten the audit.
        job = await federation.submit(rounds=rounds, settings=SETTINGS, grace=600, figures=False)
        await federation.finish(job, seconds=24 * 3600)


def time_audit(home: Path) -> None:
    command = [sys.executable, "-m", "fedjury.node", "audit", str(home), "--offline", "--json"]
    began, before = time.perf_counter(), os.times()
    ran = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    seconds, after = time.perf_counter() - began, os.times()
    cpu = (
        after.children_user + after.children_system - before.children_user - before.children_system
    )
    (job,) = json.loads(ran.stdout)["jobs"]
    print(
        f"{job['verdicts']} verdicts, {job['global_models']} global models and {job['updates']} "
        f"updates passed in {seconds:.1f} s ({cpu:.1f} s of CPU)"
    )


def show_sizes(home: Path) -> None:
    models = [path.stat().st_size for path in home.glob("models/*.safetensors")]
    print(f"models: {len(models)} files, {sum(models) / 2**20:.1f} MiB")
    for name in ("store", "ledger"):
        size = sum(path.stat().st_size for path in home.glob(f"{name}.sqlite*"))
        print(f"{name}: {size / 2**20:.1f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the sites' homes")
    parser.add_argument("--sites", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    home = options.folder / "site-1"
    if not home.exists():
        asyncio.run(run_job(options.folder, options.sites, options.rounds))
    for _ in range(options.repeats):
        time_audit(home)
    show_sizes(home)


if __name__ == "__main__":
    main()
