"""Models on their way between nodes."""

import asyncio
import random
from functools import partial
from types import SimpleNamespace

import pytest
from blake3 import blake3

from fedjury.node.driver.download import Download
from fedjury.node.harness import in_memory
from fedjury.node.runtime.clock import Clock
from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.transport.wire import Frame, GetChunk, Reply
from fedjury.protocol.codec import decode
from fedjury.protocol.crypto.sealing import fingerprint
from fedjury.roles.storage.models import ModelStore
from tests.node.sites import QUICK

CONTENT = random.Random(0).randbytes(12 * 2**20)
NAME = blake3(CONTENT).digest()


def plant(federation, site, job, content):
    node = federation.nodes[site]
    node.compute.models.path(NAME).write_bytes(content)
    node.store.hold(job.id, NAME, "global", 1)


def download_at(node, job):
    return Download(job.id, NAME, len(CONTENT), node.compute.models, node.peers, node.clock)


async def test_a_download_resumes_from_another_holder_after_a_restart(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        job = (await federation.run(rounds=1, privacy="open", settings=QUICK)).job
        received = {"site-0": 0, "site-1": 0}
        for site in received:
            plant(federation, site, job, CONTENT)

        def tap(source, target, data):
            if target == "site-2" and isinstance(frame := decode(Frame, data), Reply):
                received[source] += len(frame.body)
                if received["site-0"] > len(CONTENT) * 0.8:
                    federation.network.partition(["site-0"])

        federation.network.tap = tap
        node = federation.nodes["site-2"]
        with pytest.raises(PeerError):
            await download_at(node, job).pull(["site-0"])
        assert not node.compute.models.has(NAME)
        await download_at(node, job).pull(["site-0", "site-1"])
        assert node.compute.models.path(NAME).read_bytes() == CONTENT
    assert 0 < received["site-1"] < len(CONTENT) / 2


@pytest.mark.parametrize("false", [CONTENT[::-1], CONTENT[:-1]], ids=["altered", "cut short"])
async def test_false_bytes_are_never_stored_and_an_honest_holder_makes_up(five_sites, false):
    async with in_memory(five_sites[:3]) as federation:
        job = (await federation.run(rounds=1, privacy="open", settings=QUICK)).job
        plant(federation, "site-0", job, false)
        plant(federation, "site-1", job, CONTENT)
        node = federation.nodes["site-2"]
        download = download_at(node, job)
        with pytest.raises(PeerError, match="site-0"):
            await download.pull(["site-0"])
        assert not node.compute.models.has(NAME)
        await download.pull(["site-0", "site-1"])
        assert node.compute.models.path(NAME).read_bytes() == CONTENT


@pytest.mark.parametrize("ticks", range(8))
async def test_a_cancellation_is_not_lost_beside_a_failing_chunk(tmp_path, ticks):
    asked = asyncio.Event()

    async def refuse(*_):
        asked.set()
        await asyncio.sleep(0)
        raise PeerError("it holds no such model")

    peers = SimpleNamespace(ask=refuse)
    download = Download(bytes(32), NAME, 100, ModelStore(tmp_path), peers, Clock())
    task = asyncio.create_task(download.pull(["site-0"]))
    await asked.wait()
    for _ in range(ticks):
        await asyncio.sleep(0)
    in_time = task.cancel()
    with pytest.raises(asyncio.CancelledError if in_time else PeerError):
        await task


async def seconds_to_fetch(sites, rates, hook=None):
    """At the last site, from all the others."""
    async with in_memory(sites) as federation:
        job = (await federation.run(rounds=1, privacy="open", settings=QUICK)).job
        *holders, last = federation.names
        for site in holders:
            plant(federation, site, job, CONTENT)
        federation.network.delay, federation.network.rates = (0.075, 0.075), rates
        if hook:
            hook(federation, job)
        node, began = federation.nodes[last], federation.clock.now()
        links = dict(node.peers.links_made)
        await node.jobs[job.id].fetcher.model(NAME, len(CONTENT), "global", 1, holders[0])
        assert node.compute.models.path(NAME).read_bytes() == CONTENT
        assert node.peers.links_made == links
        return federation.clock.now() - began


MEGABIT = 125_000
AT_A_MEGABIT = len(CONTENT) / MEGABIT


async def test_a_slow_line_is_filled_and_never_dropped(five_sites):
    assert await seconds_to_fetch(five_sites[:3], {"site-2": MEGABIT}) < 1.1 * AT_A_MEGABIT


async def test_holders_on_slow_lines_share_the_work(five_sites):
    rates = {f"site-{n}": MEGABIT for n in range(3)}
    assert await seconds_to_fetch(five_sites[:4], rates) < 1.2 * AT_A_MEGABIT / 3


@pytest.mark.parametrize("trickler", ["site-0", "site-1"])
async def test_a_holder_that_trickles_holds_nothing_up(five_sites, trickler):
    rates = {"site-0": MEGABIT, "site-1": MEGABIT, trickler: 3000}
    assert await seconds_to_fetch(five_sites[:3], rates) < 1.1 * AT_A_MEGABIT


async def test_a_helper_that_sends_false_bytes_costs_one_download(five_sites):
    def falsify(federation, job):
        plant(federation, "site-1", job, CONTENT[::-1])

    assert await seconds_to_fetch(five_sites[:3], {"site-2": MEGABIT}, falsify) < 2.2 * AT_A_MEGABIT


async def test_a_holder_that_sits_on_a_request_for_a_key_is_not_waited_for(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        job = (await federation.run(rounds=1, privacy="open", settings=QUICK)).job
        fetchers = [node.jobs[job.id].fetcher for node in federation.nodes.values()]
        key = bytes(64)
        fetchers[1].keys[fingerprint(key)] = key
        federation.nodes["site-0"].peers.filter_request = lambda *_: asyncio.Event().wait()
        began = federation.clock.now()
        assert await fetchers[2].key(fingerprint(key), "site-0") == key
        assert federation.clock.now() - began < 5


@pytest.mark.parametrize("stalls", [False, True])
async def test_a_download_near_its_end_asks_another_holder_only_if_it_stalls(five_sites, stalls):
    asked = set()

    def watch(federation, job):
        async def serve(site, caller, request):
            if isinstance(request, GetChunk):
                asked.add(site)
                if stalls and site == "site-0" and request.offset + request.length == len(CONTENT):
                    await asyncio.Event().wait()

        federation.network.delay = (0.02, 0.02)
        for site in ("site-0", "site-1"):
            federation.nodes[site].peers.filter_request = partial(serve, site)

    assert await seconds_to_fetch(five_sites[:3], {"site-2": 100 * MEGABIT}, watch) < 5
    assert ("site-1" in asked) == stalls
