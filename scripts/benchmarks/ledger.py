"""The four ledger tests of Lo et al., on anvil with 5 s blocks and on the embedded chain."""

import asyncio
import re
import shutil
import statistics
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import cache, partial
from pathlib import Path

from fedjury.scripts.benchmarks.context import BenchContext
from fedjury.scripts.benchmarks.meter import Meter, environment
from fedjury.scripts.benchmarks.results import AbsentError, Figure, Measure, Target, short
from fedjury.scripts.benchmarks.uploads import measure

Times = dict[str, list[float]]
PAPER = {"one upload": 2340, "three in series": 5933, "three at once": 3420, "a read": 4.3}
"""Their means, in ms, on a chain with 5 s blocks."""
READ = Target("under", 1)


def embedded(bench: BenchContext) -> Iterator[Measure]:
    run = cache(lambda: asyncio.run(measure(None, bench.sizes.tries)))
    targets = {"one upload": Target("under", 50), "a read": READ}
    yield from _measures("the embedded chain", run, targets)


def anvil(bench: BenchContext) -> Iterator[Measure]:
    targets = {"three at once": Target("at most", 5000), "a read": READ}
    yield from _measures(
        "anvil, 5 s blocks", cache(lambda: asyncio.run(_on_anvils(bench))), targets
    )


def _measures(
    chain: str, run: Callable[[], Times], targets: dict[str, Target]
) -> Iterator[Measure]:
    def mean(test: str) -> Figure:
        times = [1000 * seconds for seconds in run()[test]]
        note = (
            f"mean of {len(times)}; median {short(statistics.median(times))}, "
            f"most {short(max(times))}; the paper's mean {PAPER[test]:,} ms"
        )
        return Figure(statistics.mean(times), note)

    for test in PAPER:
        yield Measure(f"ledger, {chain}: {test}", "ms", targets.get(test), partial(mean, test))


async def _on_anvils(bench: BenchContext) -> Times:
    """A try mostly waits for a block, so the tries are shared out over chains that run at once."""
    if not (program := shutil.which(bench.anvil)):
        raise AbsentError("anvil is absent; run `npm ci`, or name it with --anvil")
    names = [f"anvil-{number}" for number in range(bench.sizes.anvils)]
    with bench.folder() as folder, closing(Meter(Path(folder), environment(1))) as meter:
        for name in names:
            options = ("--host=127.0.0.1", "--port=0", "--hardfork=london", f"--cache-path={name}")
            meter.start(name, Path(program).absolute(), *options)

        def urls() -> list[str]:
            logs = "".join(meter.log(name).read_text() for name in names)
            return [f"http://{found}" for found in re.findall(r"Listening on (\S+)\n", logs)]

        await meter.until(lambda: len(urls()) == len(names))
        tries = bench.sizes.tries // len(names)
        shares = await asyncio.gather(*(measure(url, tries) for url in urls()))
    return {test: [seconds for share in shares for seconds in share[test]] for test in PAPER}
