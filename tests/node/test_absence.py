"""Sites that cannot take their turn, under the virtual clock."""

import shutil
from dataclasses import replace

import pytest

from fedjury.node.harness import in_memory
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.work import CountClasses, Evaluate, Train
from tests.node.sites import QUICK, phase


def trained(history):
    return ["site-2" in round.record.sources for round in history.rounds]


@pytest.mark.parametrize("privacy", ["open", "private"])
async def test_nobody_waits_for_unmounted_data_or_learns_why(five_sites, tmp_path, privacy):
    mount = tmp_path / "secret-ward"
    mount.mkdir()
    sites = [*five_sites[:2], replace(five_sites[2], data=mount / "data.npz")]
    shutil.copy(five_sites[2].data, sites[2].data)
    async with in_memory(sites) as federation:
        frames = []
        federation.network.tap = lambda source, target, frame: frames.append(frame)
        federation.work_seconds = lambda site, request: (
            0.01 + 2 * (isinstance(request, Train) and site != "site-2")
        )
        job = await federation.submit(rounds=5, privacy=privacy, settings={"classes": 10})
        await federation.until(lambda: phase(federation, "site-0", job) == (1, "training"))
        await federation.clock.sleep(1)
        mount.rename(tmp_path / "away")
        await federation.until(lambda: phase(federation, "site-0", job)[0] == 4)
        await federation.clock.sleep(1)
        assert "secret-ward" in federation.status("site-2").troubles[0]
        await federation.until(lambda: phase(federation, "site-0", job)[0] == 5)
        (tmp_path / "away").rename(mount)
        history = await federation.finish(job)
        assert federation.clock.now() < 5 * 2 + 2
    assert trained(history) == [True, False, False, False, True]
    assert not any(b"secret-ward" in frame for frame in frames)


async def test_nobody_waits_for_a_tester_that_keeps_failing(five_sites):
    def work(site, request):
        if site == "site-2" and isinstance(request, Evaluate):
            raise FedjuryError("out of memory")
        return 0

    async with in_memory(five_sites[:3]) as federation:
        federation.work_seconds = work
        history = await federation.run(rounds=3, privacy="open", settings=QUICK)
        assert federation.clock.now() < 3
    assert all(trained(history))


async def test_one_failure_costs_no_turn(five_sites):
    failures = [FedjuryError("the worker process ended")]

    def work(site, request):
        if site == "site-2" and isinstance(request, Train) and failures:
            raise failures.pop()
        return 5 * (site == "site-2")

    async with in_memory(five_sites[:3]) as federation:
        federation.work_seconds = work
        assert trained(await federation.run(rounds=1, privacy="open", settings=QUICK)) == [True]


@pytest.mark.parametrize(("others", "counts"), [(2, False), (400, True)])
async def test_a_site_that_reloads_is_waited_for_only_once_it_is_back(five_sites, others, counts):
    async with in_memory(five_sites[:3]) as federation:
        clock = federation.clock
        federation.work_seconds = lambda site, request: (
            isinstance(request, Train) * (others + 300 * (site == "site-2"))
        )
        federation.nodes["site-2"].compute.hindrance = lambda grace: (
            "its worker is still reading the data" if grace < clock.now() < 300 else ""
        )
        job = await federation.submit(rounds=1, privacy="open", settings=QUICK)
        history = await federation.finish(job, seconds=1000)
        assert clock.now() == pytest.approx(700 if counts else 31, abs=2)
    assert trained(history) == [counts]


async def test_a_site_that_cannot_count_its_classes_still_joins_the_rounds(five_sites):
    counted = set()

    def work(site, request):
        if isinstance(request, CountClasses):
            counted.add(site)
            if site == "site-2":
                raise FedjuryError("the data is not there")
        return 0

    async with in_memory(five_sites[:4]) as federation:
        federation.work_seconds = work
        history = await federation.run(rounds=2, privacy="open", settings=QUICK | {"balance": True})
    assert "site-2" in counted
    assert trained(history)[-1]
