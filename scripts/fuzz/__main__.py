"""Feed damaged inputs to fedjury's parsers, and report each crash or hang."""

import argparse
import asyncio
import faulthandler
import itertools
import logging
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from fedjury.scripts.fuzz.run import HANG_SECONDS, run
from fedjury.scripts.fuzz.targets import TARGETS


def numbers(first: int, seconds: float) -> Iterator[int]:
    end = time.process_time() + seconds
    for number in itertools.count(first):
        faulthandler.dump_traceback_later(2 * HANG_SECONDS, exit=True)  # A loop that never yields.
        yield number
        if time.process_time() > end:
            break
    faulthandler.cancel_dump_traceback_later()


async def fuzz(folder: Path, name: str, first: int, seconds: float) -> bool:
    result = await run(await TARGETS[name](folder), numbers(first, seconds))
    for crash in result.crashes.values():
        print(f"{name}, {crash}")
    endings = ", ".join(f"{count} {ending}" for ending, count in sorted(result.endings.items()))
    print(f"{name}: {endings}; the slowest took {result.slowest:.2f} s", flush=True)
    return not result.crashes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the sound inputs; a case repeats in it")
    parser.add_argument("targets", nargs="*", help=f"of {', '.join(TARGETS)}; by default all")
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time, for each target")
    parser.add_argument("--first", type=int, default=0, help="the first case's seed")
    options = parser.parse_args()
    if unknown := set(options.targets) - TARGETS.keys():
        parser.error(f"there is no target {unknown.pop()}")
    logging.disable(logging.WARNING)
    passed = [
        asyncio.run(fuzz(options.folder, name, options.first, options.seconds))
        for name in options.targets or TARGETS
    ]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
