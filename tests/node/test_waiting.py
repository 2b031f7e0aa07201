"""Slow, dead and returning sites, under the virtual clock."""

import pytest

from fedjury.node.harness import in_memory
from fedjury.protocol.messages import Update
from fedjury.protocol.work import Evaluate, Train
from fedjury.roles.attacks.aggregators import Staller
from tests.node.sites import QUICK, altered, phase


def training(seconds):
    return lambda site, request: seconds(site) if isinstance(request, Train) else 0


@pytest.mark.parametrize("usual", [2, 200])
async def test_a_site_five_times_slower_than_the_rest_is_waited_for(five_sites, usual):
    async with in_memory(five_sites[:3]) as federation:
        federation.work_seconds = training(lambda site: usual * (5 if site == "site-2" else 1))
        job = await federation.submit(rounds=1, privacy="open", settings=QUICK)
        await federation.clock.sleep(2 * usual)
        assert federation.status("site-0").jobs[0].waiting_for == ("site-2",)
        history = await federation.finish(job, seconds=2000)
    assert len(history.rounds[0].record.sources) == 3


async def test_a_staller_costs_one_long_wait_and_then_short_ones(five_sites):
    sites = altered(five_sites[:3], 2, adversary=Staller(kinds=(Update,)))
    roles = {"site-0": {}, "site-1": {}, "site-2": {"roles": ["trainer", "tester"]}}
    async with in_memory(sites) as federation:
        job = await federation.submit(
            rounds=3, privacy="open", settings=QUICK, sites=roles, grace=6
        )
        history = await federation.finish(job, ["site-0"])
        assert federation.clock.now() == pytest.approx(24 + 2 + 2, abs=1)
    assert all("site-2" not in round.record.sources for round in history.rounds)


async def test_a_dead_site_is_waited_for_once_and_catches_up_later(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        federation.work_seconds = training(lambda site: 1)
        job = await federation.submit(rounds=4, privacy="open", settings=QUICK)
        await federation.until(lambda: phase(federation, "site-2", job) == (2, "training"))
        await federation.stop("site-2")
        history = await federation.finish(job)
        assert 30 < federation.clock.now() < 40
        await federation.start("site-2")
        late = await federation.finish(job, ["site-2"])
        models = federation.nodes["site-2"].compute.models
        assert all(models.has(round.record.model) for round in history.rounds)
    assert [len(round.record.sources) for round in history.rounds] == [3, 2, 2, 2]
    assert [r.verdict for r in late.rounds] == [r.verdict for r in history.rounds]
    assert not history.rounds[-1].verdict.excluded_testers


async def test_a_dead_aggregator_is_replaced_within_seconds(five_sites):
    roles = {f"site-{n}": {} for n in range(4)} | {"site-1": {"roles": ["aggregator"]}}
    async with in_memory(five_sites[:4]) as federation:
        federation.work_seconds = lambda site, request: isinstance(request, Evaluate)
        job = await federation.submit(rounds=2, privacy="open", settings=QUICK, sites=roles)
        await federation.until(lambda: phase(federation, "site-0", job) == (2, "testing"))
        federation.network.partition(["site-1"])
        cut = federation.clock.now()
        await federation.until(lambda: phase(federation, "site-0", job)[0] == 3)
        assert federation.clock.now() - cut < 10
        assert federation.history("site-0", job).rounds[1].aggregator == "site-2"


async def test_a_job_without_a_majority_says_who_it_lacks_and_resumes_by_itself(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        undisturbed = await federation.run(rounds=2, privacy="open", settings=QUICK)
    async with in_memory(five_sites[:3]) as federation:
        federation.work_seconds = training(lambda site: 1)
        job = await federation.submit(rounds=2, privacy="open", settings=QUICK)
        await federation.until(lambda: phase(federation, "site-1", job) == (2, "training"))
        await federation.stop("site-1", "site-2")
        await federation.clock.sleep(300)
        status = federation.status("site-0")
        assert status.jobs[0].waiting_for == tuple(status.offline) == ("site-1", "site-2")
        await federation.start("site-1")
        await federation.start("site-2")
        assert (await federation.finish(job)).model == undisturbed.model


async def test_sites_with_no_open_port_train_test_and_witness(five_sites):
    sites = altered(altered(five_sites[:3], 1, listens=False), 2, listens=False)
    async with in_memory(sites) as federation:
        history = await federation.run(rounds=2, privacy="open", settings=QUICK)
        assert federation.clock.now() < 5
    assert all(len(r.record.sources) == len(r.record.reports) == 3 for r in history.rounds)


async def test_messages_that_a_power_cut_took_are_sent_again(five_sites):
    roles = {"site-0": {}} | {f"site-{n}": {"roles": ["trainer", "tester"]} for n in (1, 2)}
    async with in_memory(five_sites[:3]) as federation:
        federation.work_seconds = training(lambda site: 5 if site == "site-0" else 1)
        job = await federation.submit(rounds=1, privacy="open", settings=QUICK, sites=roles)
        await federation.clock.sleep(0.5)
        store = federation.nodes["site-0"].store
        before = store._writer.serialize()
        await federation.until(lambda: len(store.messages(job.id, 1)) >= 2)
        await federation.stop("site-0")
        store._writer.deserialize(before)
        await federation.start("site-0")
        history = await federation.finish(job, seconds=20)
    assert len(history.rounds[0].record.sources) == 3
