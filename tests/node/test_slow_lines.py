"""Rounds over slow lines, under the virtual clock."""

import pytest

from fedjury.node.harness import digit_sites, in_memory
from tests.node.sites import QUICK

MEGABIT = 125_000
SCALE = 4
LARGE = QUICK | {"hidden": [4096], "epochs": 1}
"""1.2 MB, which on a line SCALE times slower takes as long as 5 MB."""


async def run(sites, rates, **job):
    async with in_memory(sites) as federation:
        federation.network.delay = (0.075, 0.075)
        federation.network.rates = rates
        job = await federation.submit(rounds=1, privacy="open", settings=LARGE, **job)
        assert 4.8e6 < job.model_bytes * SCALE < 5.2e6
        history = await federation.finish(job, ["site-0"], seconds=5000)
        links = [n for node in federation.nodes.values() for n in node.peers.links_made.values()]
        assert max(links) <= 2  # Each side may have dialled.
        return history, federation.clock.now()


@pytest.mark.parametrize(("count", "slow"), [(3, [0, 1, 2]), (5, [4])], ids=["all", "one"])
async def test_slow_lines_cost_time_and_no_turn(five_sites, count, slow):
    history, _ = await run(five_sites[:count], {f"site-{n}": MEGABIT / SCALE for n in slow})
    for round in history.rounds:
        assert len(round.record.sources) == len(round.record.reports) == count


async def test_no_update_is_left_for_last_by_every_site(tmp_path):
    """Its author's line would then carry it to nine sites, with all the others' lines idle."""
    async with in_memory(digit_sites(tmp_path, 10)) as federation:
        federation.work_seconds = lambda site, request: 1
        settings = QUICK | {"hidden": [2048], "epochs": 1}
        job = await federation.submit(rounds=1, privacy="open", testing=False, settings=settings)
        nodes = federation.nodes.values()
        await federation.until(lambda: all(node.compute.models.has(job.model) for node in nodes))
        federation.network.rates = dict.fromkeys(federation.names, 9 * job.model_bytes / 15)
        began = federation.clock.now()
        history = await federation.finish(job)
        assert len(history.rounds[0].record.sources) == 10
        assert 15 < federation.clock.now() - began < 24
