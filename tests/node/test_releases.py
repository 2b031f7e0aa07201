"""An update is seen only after the cut-off, and one charge never buys two releases."""

import asyncio
import shutil
from dataclasses import replace

import pytest

from fedjury.node.audit.jobs import audit
from fedjury.node.cli.audit_output import show_audit
from fedjury.node.driver.round import RoundDriver
from fedjury.node.harness import digit_sites, in_memory, over_sockets
from fedjury.node.harness.schedules import BrokenPromiseError, Releases
from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.transport.wire import GetChunk, GetMessages
from fedjury.protocol.codec import encode
from fedjury.protocol.messages import Assignment, Proposal, Report, Update, UpdateCommitment
from fedjury.protocol.privacy.budget import site_cost
from fedjury.protocol.round.state import RoundState
from fedjury.protocol.work import Evaluate, Train
from fedjury.roles.adversary import Adversary
from fedjury.roles.attacks.aggregators import Staller
from tests.node.audit.runs import OFFLINE, run_to_the_end
from tests.node.sites import altered
from tests.node.test_schedules import TINY

PRIVATE = {"rounds": 1, "privacy": "private", "settings": TINY, "grace": 1}


def state_of(federation, site, job):
    driver = federation.nodes[site].jobs.get(job.id)
    return driver and driver.round and driver.round.state


def has_signed(federation, site, job, kind):
    state = state_of(federation, site, job)
    return state and state.own(kind)


async def test_before_the_cutoff_no_witness_can_get_an_update(five_sites):
    async with in_memory(five_sites[:4]) as federation:
        federation.work_seconds = lambda site, request: 2 * (site == "site-3")
        job = await federation.submit(**PRIVATE)
        await federation.until(lambda: has_signed(federation, "site-1", job, UpdateCommitment))
        await federation.clock.sleep(1)
        [update] = has_signed(federation, "site-1", job, Update)
        spy, chunk = federation.nodes["site-3"], GetChunk(job.id, update.message.model, 0, 8)
        [commitment] = state_of(federation, "site-3", job).all(UpdateCommitment)["site-1"]
        asked = GetMessages(job.id, (commitment.message.update,))
        assert await spy.peers.ask("site-1", asked) == encode([])
        with pytest.raises(PeerError, match="no such model"):
            await spy.peers.ask("site-1", chunk)
        assert not state_of(federation, "site-3", job).all(Update)
        history = await federation.finish(job)
        assert len(await spy.peers.ask("site-1", chunk)) == 8
    assert len(history.rounds[0].record.sources) == 4


class Slow(Adversary):
    """Stretches each phase, so that a test can strike within it."""

    def delay(self, turn, peer, message):
        return 0.2


async def restore_after(sites, kind, tmp_path):
    """site-1 is restored, with other data, once it has signed this kind of message."""
    data = shutil.copy(sites[1].data, tmp_path / "data.npz")
    sites = altered([replace(site, adversary=Slow()) for site in sites[:4]], 1, data=data)
    async with in_memory(sites) as federation:
        releases, requests = Releases(federation), []
        seconds = dict.fromkeys(federation.names, 2.0) | {"site-1": 0.1}
        federation.work_seconds = lambda site, work: requests.append((site, work)) or seconds[site]
        job = await federation.submit(**PRIVATE)
        await federation.until(lambda: state_of(federation, "site-1", job))
        backup = federation.back_up("site-1")
        await federation.until(lambda: has_signed(federation, "site-1", job, kind))
        await federation.clock.sleep(0.25)
        shutil.copy(sites[2].data, data)
        await federation.restore(backup)
        await federation.finish(job, seconds=60)
    releases.check()
    return [type(r) for site, r in requests if site == "site-1" and getattr(r, "round", 0) == 1]


@pytest.mark.parametrize(("kind", "again"), [(Update, Train), (Report, Evaluate)])
async def test_a_restored_home_with_other_data_computes_again_and_releases_once(
    five_sites, tmp_path, kind, again
):
    assert (await restore_after(five_sites, kind, tmp_path)).count(again) == 2


async def test_a_restored_home_does_not_take_a_lagging_peers_word_for_the_others(five_sites):
    async with in_memory(five_sites[:4]) as federation:
        federation.work_seconds = lambda site, work: 0.1 if site == "site-3" else 2
        job = await federation.submit(rounds=2, privacy="summed", settings=TINY, grace=3)
        await federation.until(lambda: state_of(federation, "site-3", job))
        backup = federation.back_up("site-3")
        await federation.stop("site-1")
        await federation.until(lambda: federation.nodes["site-3"].jobs[job.id].rounds_done)
        await federation.until(lambda: has_signed(federation, "site-3", job, Update))
        await federation.clock.sleep(0.25)
        federation.network.partition(["site-1", "site-3"])
        await federation.start("site-1")
        await federation.restore(backup)
        await federation.clock.sleep(2)
        federation.network.heal()
        await federation.finish(job, seconds=120)
        assert not [f for site in federation.names for f in federation.history(site, job).faults]


async def test_a_second_release_would_be_noticed(five_sites, tmp_path, monkeypatch):
    monkeypatch.setattr(RoundDriver, "recover", lambda *_: asyncio.sleep(0))
    monkeypatch.setattr(
        RoundState,
        "publish",
        lambda state, message, peers, publish=RoundState.publish: [
            *publish(state, message, peers),
            *(send for update in state.own(Update) for send in state.send(update, peers)),
        ],
    )
    with pytest.raises(BrokenPromiseError, match="site-1 released a second Update"):
        await restore_after(five_sites, Update, tmp_path)


async def test_a_tester_that_tests_for_two_aggregators_reveals_one_report(five_sites):
    class Narrow(Staller):
        def message(self, turn, peer, message):
            return Assignment(message.updates[:3]) if isinstance(message, Assignment) else message

    async with in_memory(altered(five_sites, 0, adversary=Narrow(kinds=(Proposal,)))) as federation:
        releases, requests = Releases(federation), []
        federation.work_seconds = lambda site, request: requests.append((site, request)) or 0
        await federation.finish(await federation.submit(**PRIVATE), ["site-2"])
    tests = [r for site, r in requests if site == "site-2" and isinstance(r, Evaluate)]
    assert [request.round for request in tests].count(1) == 2
    releases.check()


async def test_the_audit_adds_up_each_sites_releases(tmp_path, capsys):
    roles = {"site-0": {}, "site-1": {}, "site-2": {"roles": ["trainer"]}}
    async with over_sockets(digit_sites(tmp_path / "data", 3), folder=tmp_path) as federation:
        draft = PRIVATE | {"rounds": 2, "epsilon": 3, "grace": 30}
        history = await run_to_the_end(federation, **draft, sites=roles)
    result = await audit(tmp_path / "site-0", OFFLINE, data=False)
    assert result.passed
    both, trainer = (result.jobs[0].released[site] for site in ("site-1", "site-2"))
    assert (both.updates, both.reports, trainer.updates, trainer.reports) == (2, 3, 2, 0)
    job = history.job
    assert trainer.cost == pytest.approx(site_cost(job, "site-2"))
    assert trainer.epsilon < both.epsilon <= result.jobs[0].released["site-0"].epsilon
    show_audit(result)
    assert "site-0 spent ε = 3 at δ = 1e-05 (updates: 2, reports: 3)" in capsys.readouterr().out
