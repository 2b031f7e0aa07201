"""What a site receives in a round of a job with many sites, all in this process."""

import asyncio
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from fedjury.node.harness import Site, in_memory
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.work import Train
from fedjury.scripts.benchmarks.context import BenchContext
from fedjury.scripts.benchmarks.results import Figure, Measure, Target, short
from fedjury.scripts.benchmarks.runs import MB
from fedjury.scripts.benchmarks.workload import WORKLOADS

MODEL_BYTES = MB


def traffic(bench: BenchContext) -> Iterator[Measure]:
    def take(sites: int) -> Figure:
        with bench.folder() as name:
            found = asyncio.run(received(sites, MODEL_BYTES, Path(name)))
        return Figure(max(found), f"the most at any site; the mean is {short(sum(found) / sites)}")

    for sites, most in ((20, 8), (50, 12)):
        case = f"{MODEL_BYTES / MB:g} MB, {sites} sites, default settings"
        name, target = f"what a site receives in a round: {case}", Target("at most", most)
        yield Measure(name, "× the model", target, partial(take, sites))


async def received(sites: int, size: int, folder: Path) -> list[float]:
    """By site, in models: the frames of the second of a job's ten rounds.

    Raises FedjuryError.
    """
    site, counts = Site(Path(__file__), workloads=WORKLOADS), Counter[str]()
    async with in_memory([site] * sites, folder=folder) as federation:
        settings = {"size": size, "epochs": 0}
        # Training takes a while, so that every site is in a round before any has an update.
        federation.work_seconds = lambda _, request: 10 * isinstance(request, Train)
        job = await federation.submit(rounds=10, workload="idle", settings=settings)

        def all_are_in(round: int) -> bool:
            drivers = (node.jobs.get(job.id) for node in federation.nodes.values())
            return all(d and d.round and d.rounds_done == round - 1 for d in drivers)

        await federation.until(partial(all_are_in, 2))
        federation.network.tap = lambda _, to, frame: counts.update({to: len(frame)})
        await federation.until(partial(all_are_in, 3))
        if len(federation.history("site-0", job).rounds[1].record.sources) != sites:
            raise FedjuryError("the round did not take every site's update")
        return [counts[name] / job.model_bytes for name in federation.names]
