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
    def take(sites: int, jurors: int) -> Figure:
        with bench.folder() as name:
            found = asyncio.run(received(sites, jurors, MODEL_BYTES, Path(name)))
        note = f"the mean; from {short(min(found))} to {short(max(found))}"
        return Figure(sum(found) / sites, note)

    for sites, jurors, most in ((20, 20, 8), (20, 7, None), (50, 50, 12), (50, 11, None)):
        roles = "default settings" if most else f"of which {jurors} test and witness"
        name = f"what a site receives in a round: {MODEL_BYTES / MB:g} MB, {sites} sites, {roles}"
        target = Target("at most", most) if most else None
        yield Measure(name, "× the model", target, partial(take, sites, jurors))


async def received(sites: int, jurors: int, size: int, folder: Path) -> list[float]:
    """By site, in models: the frames of a job's first round. The first `jurors` have every role.

    Raises FedjuryError.
    """
    site, counts = Site(Path(__file__), workloads=WORKLOADS), Counter[str]()
    async with in_memory([site] * sites, folder=folder) as federation:
        roles = {
            name: {} if number < jurors else {"roles": ["trainer"]}
            for number, name in enumerate(federation.names)
        }
        settings = {"size": size, "epochs": 0}
        # Training takes a while, so that every site is in a round before any has an update.
        federation.work_seconds = lambda _, request: 10 * isinstance(request, Train)
        job = await federation.submit(rounds=2, workload="idle", settings=settings, sites=roles)

        def all_are_in(round: int) -> bool:
            drivers = (node.jobs.get(job.id) for node in federation.nodes.values())
            return all(d and d.round and d.rounds_done == round - 1 for d in drivers)

        await federation.until(partial(all_are_in, 1))
        federation.network.tap = lambda _, to, frame: counts.update({to: len(frame)})
        await federation.until(partial(all_are_in, 2))
        if len(federation.history("site-0", job).rounds[0].record.sources) != sites:
            raise FedjuryError("the round did not take every site's update")
        return [counts[name] / job.model_bytes for name in federation.names]
