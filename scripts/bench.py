"""Measure fedjury against its targets and its peers. docs/performance.md gives the method."""

import argparse
import json
import logging
import os
import shutil
import signal
import sys
import time
from pathlib import Path

from fedjury.scripts import fashion_mnist
from fedjury.scripts.benchmarks.context import BenchContext
from fedjury.scripts.benchmarks.suite import GROUPS, report, take_all

ANVIL = shutil.which("anvil") or str(
    Path(__file__).resolve().parents[1] / "node_modules/.bin/anvil"
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--quick", action="store_true", help="fewer rounds, examples, sites and tries")
    add("--json", action="store_true", help="print JSON; the Markdown goes to standard error")
    add("--only", nargs="+", default=[], choices=GROUPS, metavar="NAME", help=", ".join(GROUPS))
    add("--flower-python", default=sys.executable, help="a Python that has flwr and torch")
    add("--flare-python", default=sys.executable, help="a Python that has nvflare and torch")
    add("--earlier-python", default="", help="a Python that has an earlier fedjury")
    add("--fashion", type=Path, default=fashion_mnist.FOLDER, help="its .gz files")
    add("--anvil", default=ANVIL, help="the program")
    add("--scratch", type=Path, help="a folder on a real disk, for the nodes' homes")
    options = parser.parse_args()
    if options.scratch and not options.scratch.is_dir():
        parser.error(f"there is no folder {options.scratch}; make it, or leave --scratch out")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that no node is left running.
    logging.getLogger("fedjury").setLevel(logging.ERROR)

    pythons = {
        "Flower": options.flower_python,
        "FLARE": options.flare_python,
        "earlier": options.earlier_python,
    }
    bench = BenchContext(options.quick, pythons, options.fashion, options.anvil, options.scratch)
    load, start = os.getloadavg()[0], time.monotonic()
    rows = take_all(bench, options.only)
    tables = report(bench, rows, load, time.monotonic() - start)
    print(tables, file=sys.stderr if options.json else sys.stdout)
    if options.json:
        print(json.dumps([row.document() for row in rows], indent=2, allow_nan=False))
    sys.exit(any(row.failed for row in rows))


if __name__ == "__main__":
    main()
