"""Slow lines, slow data, and a workload that hangs. All with default settings."""

import asyncio
import itertools
import json
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

from msgspec.structs import replace

from fedjury.node.config.endpoints import free_loopback_endpoints
from fedjury.node.launcher.processes import FEDJURY, read_history
from fedjury.roles.storage.models import ModelStore
from fedjury.scripts.drills import moody
from fedjury.scripts.drills.lines import Line
from fedjury.scripts.drills.sites import (
    SMALL,
    DrillSite,
    expect,
    finish,
    make_sites,
    supervised,
    until,
)

NAMES = ("north", "south", "east")
MEGABIT = 125_000
ROUND_TRIP = 0.15
FIVE_MB = SMALL | {"hidden": [16_700]}
RELOAD_SECONDS = 130


@contextmanager
def _slow_lines(sites: Sequence[DrillSite], rate: float) -> Iterator[list[Line]]:
    """Put each site, none of which may be running, behind a line of its own."""
    ports, proxies = iter(free_loopback_endpoints(2 * len(sites))), []
    lines = [Line(rate, ROUND_TRIP / 2) for _ in sites]  # A link crosses two.
    for site, line in zip(sites, lines, strict=True):
        config, inside, door = site.home.config(), next(ports), next(ports)
        site.home.save_config(replace(config, listen=inside, proxy=f"http://{door}"))
        proxies += [line.proxy(config.listen, inside), line.proxy(door)]
    done: Future[None] = Future()

    async def serve() -> None:
        async with AsyncExitStack() as stack:
            for proxy in proxies:
                await stack.enter_async_context(proxy)
            await asyncio.wrap_future(done)

    with ThreadPoolExecutor(1) as thread:
        serving = thread.submit(asyncio.run, serve())
        try:
            yield lines
        finally:
            done.set_result(None)
        serving.result()


def slow_round(folder: Path) -> dict[str, object]:
    """A round of a 5 MB model, as every site's line falls from 10 Mbit/s to 1."""
    sites = make_sites(folder, NAMES)
    with _slow_lines(sites, 10 * MEGABIT) as lines, supervised(sites):
        job = sites[0].submit(rounds=1, settings=FIVE_MB)
        stores = [ModelStore(site.home.models) for site in sites]
        until(lambda: all(store.has(job.model) for store in stores), "the starting model")
        for line in lines:
            line.rate = MEGABIT
        began = time.monotonic()
        finish(sites, job.id, 1)
        seconds = time.monotonic() - began
        drops = sum(site.log.read_text().count("lost the link") for site in sites)
    record = read_history(sites[0].home, job.id).rounds[0].record
    expect(set(record.sources) == set(record.reports) == set(NAMES), "a site missed its turn")
    expect(not drops, f"links were dropped {drops} times")
    least = (len(sites) - 1) * job.model_bytes / MEGABIT
    return {
        "bytes": job.model_bytes,
        "seconds": round(seconds),
        "seconds of transfer": round(least),
    }


def slow_audit(folder: Path) -> dict[str, object]:
    """Audits that must fetch a 5 MB update at 1 Mbit/s: without the daemon, and through it."""
    *others, east = sites = make_sites(folder, NAMES)
    with supervised(sites):
        job = sites[0].submit(rounds=1, settings=FIVE_MB).id
        finish(sites, job, 1)
    record = read_history(east.home, job).rounds[0].record
    spare = next(name for name in NAMES[:2] if east.name not in record.keepers_of(name))
    ModelStore(east.home.models).path(record.sources[spare].model).unlink()

    def audit() -> int:
        began = time.monotonic()
        done = east.run(*FEDJURY, "audit", east.home.folder, "--json", "--skip-data")
        expect(not json.loads(done.stdout)["findings"], done.stdout)
        return round(time.monotonic() - began)

    with _slow_lines(sites, MEGABIT), supervised(others):
        for site in others:
            site.status()
        alone = audit()
        with supervised([east]):
            until(lambda: len(east.status().linked) == len(others), "east's links")
            return {"seconds alone": alone, "seconds through the daemon": audit()}


@contextmanager
def _moody_job(folder: Path) -> Iterator[tuple[Path, Callable[..., dict[str, object]]]]:
    """Yield east's data, and a function that takes it through one spell of trouble."""
    north, _, east = sites = make_sites(folder, NAMES)
    for site in sites:
        workloads = {"moody": f"{moody.__file__}:Moody"}
        site.home.save_config(replace(site.home.config(), workloads=workloads))

    def took_part() -> bool:
        return east.name in read_history(north.home, job).rounds[-1].record.sources

    def spell(sign: str, mend: Callable[[], object], seconds: float) -> dict[str, object]:
        began, times = time.monotonic(), [time.monotonic()]
        while len(times) < 7 or times[-1] < began + seconds:
            north.await_round(job, north.rounds_done(job) + 1)
            times.append(time.monotonic())
        expect(not took_part(), "the trouble did not keep east out")
        until(lambda: sign in "".join(east.status().troubles), f"east to say {sign!r}", 30)
        mend()
        mended = time.monotonic()
        until(took_part, "east to return")
        spans = sorted(later - earlier for earlier, later in itertools.pairwise(times))
        expect(spans[-1] < 45, f"the others waited {spans[-1]:.0f} s")
        return {
            "longest round": round(spans[-1], 1),
            "median round": round(spans[len(spans) // 2], 1),
            "seconds to return": round(time.monotonic() - mended, 1),
        }

    with supervised(sites):
        job = north.submit(rounds=1000, workload="moody", settings={"seconds": 2}).id
        north.await_round(job, 2)
        yield Path(east.home.config().data["main"]), spell


def slow_data(folder: Path) -> dict[str, object]:
    """A site's data changes during rounds of 2 s, and takes longer to read than any timeout."""
    with _moody_job(folder) as (data, spell):
        (flag := data.with_suffix(".reading")).touch()
        data.touch()
        return spell("still reading the data", flag.unlink, RELOAD_SECONDS)


def no_turn(folder: Path) -> dict[str, object]:
    """During rounds of 2 s a site's data is gone for a while, and later its workload hangs."""
    with _moody_job(folder) as (data, spell):
        away = data.rename(data.with_suffix(".away"))
        unmounted = spell("is not at", lambda: away.rename(data), 0)
        (flag := data.with_suffix(".hang")).touch()
        return {"unmounted": unmounted, "hanging": spell("seems to hang", flag.unlink, 30)}
