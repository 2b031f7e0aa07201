"""Run jobs through seeded schedules of faults, each with a dishonest aggregator."""

import argparse
import asyncio
import logging
import statistics
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path
from typing import get_args

import torch

from fedjury.node.harness import digit_sites
from fedjury.node.harness.schedules import TINY, BrokenPromiseError, run_schedule
from fedjury.protocol.job import Privacy

MODES = get_args(Privacy)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--verbose", action="store_true", help="print each run's fingerprint")
    parser.add_argument("--panels", action="store_true", help="eleven sites in panels, not four")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    runs = []
    with tempfile.TemporaryDirectory() as folder:
        sites = digit_sites(Path(folder), 11 if options.panels else 4)
        modes = [mode for mode in MODES if not (options.panels and mode == "summed")]
        for seed in range(options.first, options.first + options.count):
            try:
                mode = modes[seed % len(modes)]
                runs.append(asyncio.run(run_schedule(sites, TINY, seed, mode, options.panels)))
                if options.verbose:
                    print(f"seed {seed}: {runs[-1].fingerprint}", flush=True)
            except (BrokenPromiseError, TimeoutError) as error:
                print(f"seed {seed}: {error}", flush=True)
            except Exception:
                print(f"seed {seed}: {traceback.format_exc()}", flush=True)
    recoveries = [run.recovery_seconds for run in runs] or [0]
    print(f"{len(runs)} of {options.count} schedules kept every promise")
    print(f"aggregators: {dict(Counter(run.cheat for run in runs))}")
    print(f"updates in committed models: {sum(run.updates for run in runs)}")
    print(f"rounds with panels: {sum(run.rounds_with_panels for run in runs)}")
    faults = sum((run.faults for run in runs), Counter[str]())
    print(f"faults that struck a running job: {faults.total()}, {dict(sorted(faults.items()))}")
    print(
        f"virtual seconds from the last fault to the job's end: "
        f"median {statistics.median(recoveries):.0f}, most {max(recoveries):.0f}"
    )
    sys.exit(len(runs) != options.count)


if __name__ == "__main__":
    main()
