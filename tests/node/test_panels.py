"""Whole rounds in which panels share out the updates."""

import asyncio
import dataclasses
from collections import Counter, defaultdict

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from safetensors.numpy import load_file

from fedjury.node.audit.jobs import audit
from fedjury.node.audit.trace import trace
from fedjury.node.dashboard.report import write_report
from fedjury.node.harness import digit_sites, in_memory, over_sockets
from fedjury.node.harness.schedules import TINY
from fedjury.node.simulation.replay import judge_named, replay
from fedjury.node.simulation.run import simulate
from fedjury.node.simulation.scenario import Scenario
from fedjury.node.simulation.trace import read_trace
from fedjury.node.transport.wire import Ask, GetChunk, read_frame
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import SCORE_SCALE
from fedjury.protocol.messages import Assignment, Attestation, Proposal, Update
from fedjury.protocol.work import Train
from fedjury.roles.adversary import Adversary
from fedjury.roles.attacks.aggregators import FalseAttester, Staller, Tamperer
from tests.node.audit.runs import OFFLINE, model_file, named, run_to_the_end
from tests.node.sites import altered, phase

JOB = {"rounds": 1, "privacy": "open", "settings": TINY, "panels": True, "figures": False}
ALL = {f"site-{n}" for n in range(10)}


@pytest.fixture(scope="module")
def ten_sites(tmp_path_factory):
    return tuple(digit_sites(tmp_path_factory.mktemp("ten"), 10))


def panels_of(record):
    panels = defaultdict(set)
    for trainer, source in record.sources.items():
        panels[source.panel].add(trainer)
    return dict(panels)


def watch_downloads(federation):
    asked = defaultdict(set)

    def tap(source, target, data):
        frame = read_frame(data)
        if isinstance(frame, Ask) and isinstance(frame.request, GetChunk):
            asked[source].add(frame.request.model)

    federation.network.tap = tap
    return asked


def assert_is_the_mean(federation, record):
    stores = [node.compute.models for node in federation.nodes.values()]

    def tensors(model):
        return load_file(next(store.path(model) for store in stores if store.has(model)))

    used = [source for source in record.sources.values() if source.weight]
    for name, values in tensors(record.model).items():
        parts = [tensors(source.model)[name] for source in used]
        expected = np.average(parts, axis=0, weights=[source.weight for source in used])
        np.testing.assert_allclose(values, expected, rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("privacy", ["open", "private"])
async def test_a_site_fetches_only_its_panels_updates_and_all_get_the_mean(ten_sites, privacy):
    async with in_memory(ten_sites) as federation:
        asked = watch_downloads(federation)
        history = await federation.run(**JOB | {"rounds": 2, "privacy": privacy})
        assert federation.clock.now() < 5
        for round in history.rounds[:2]:
            record = round.record
            assert_is_the_mean(federation, record)
            assert [len(panel) for panel in panels_of(record).values()] == [5, 5]
            assert set(record.reports) == ALL
            for site, own in record.sources.items():
                fetched = {t for t, s in record.sources.items() if s.model in asked[site]}
                assert fetched == panels_of(record)[own.panel] - {site}
                assert fetched == set(record.keepers_of(site))
        for store in federation.stores.values():
            assert "slice" not in {kind for _, kind, _ in store.holdings(history.job.id)}
    first, second = (panels_of(round.record) for round in history.rounds[:2])
    assert first[1] not in second.values(), "each round has a draw of its own"
    assert not history.faults
    assert set(history.rounds[1].verdict.agreement) == ALL


@pytest.mark.parametrize("step", ["inspection", "average", "merge"])
async def test_a_false_attestation_is_proof_and_changes_nothing(ten_sites, step):
    async with in_memory(ten_sites) as federation:
        honest = await federation.run(**JOB)
    async with in_memory(altered(ten_sites, 3, adversary=FalseAttester(step=step))) as federation:
        job = await federation.submit(**JOB)
        await federation.finish(job)
        histories = [federation.history(site, job) for site in ALL - {"site-3"}]
        assert federation.clock.now() < 5, "a disagreement spares the timeout"
    assert {history.model for history in histories} == {honest.model}
    assert {fault.member for history in histories for fault in history.faults} == {"site-3"}


async def test_a_member_that_attests_nothing_costs_only_time(ten_sites):
    mute = Staller(kinds=(Attestation,))
    async with in_memory(altered(ten_sites, 3, adversary=mute)) as federation:
        history = await federation.run(**JOB)
        assert_is_the_mean(federation, history.rounds[0].record)
        assert 10 < federation.clock.now() < 40
    assert set(history.rounds[0].record.sources) == ALL and not history.faults


class LateAttester(Adversary):
    def delay(self, turn, peer, message):
        return 60 * (isinstance(message, Attestation) and bool(message.slices))


@pytest.mark.parametrize(
    ("cheat", "reason"),
    [
        (Staller(kinds=(Attestation,)), "it has not attested its panel's work"),
        (LateAttester(), "it has not attested its panel's work"),
        (Staller(kinds=(Update, Assignment)), "its update has not arrived"),
    ],
)
async def test_the_status_names_the_member_that_holds_the_panels_up(ten_sites, cheat, reason):
    async with in_memory(altered(ten_sites, 3, adversary=cheat)) as federation:
        await federation.submit(**JOB)
        await federation.clock.sleep(5)
        said = [federation.status(site).jobs[0].reasons for site in ALL - {"site-3"}]
    assert said.count({"site-3": reason}) >= 5, "the other panel names it, and nobody else"


class Undeliverable(Adversary):
    def announcement(self, turn, update):
        return replace(update, model=b"1" * 32)


@pytest.mark.parametrize("cheat", [Staller(kinds=(Update, Assignment)), Undeliverable()])
async def test_an_update_that_is_kept_back_buys_no_other_draw(ten_sites, cheat):
    async with in_memory(altered(ten_sites, 3, adversary=cheat)) as federation:
        job = await federation.submit(**JOB | {"grace": 3})
        history = await federation.finish(job, ALL - {"site-3"})
        assert_is_the_mean(federation, history.rounds[0].record)
    assert panels_of(history.rounds[0].record) == {0: ALL - {"site-3"}}


async def test_a_tampered_model_gets_no_quorum_from_sites_that_lack_most_updates(ten_sites):
    async with in_memory(altered(ten_sites, 0, adversary=Tamperer())) as federation:
        history = await federation.finish(await federation.submit(**JOB), ["site-1"])
        assert_is_the_mean(federation, history.rounds[0].record)
    assert [fault.member for fault in history.faults] == ["site-0"]


@pytest.mark.parametrize("when", ["testing", "judging"])
async def test_a_round_outlasts_four_sites_that_stop_in_the_middle_of_it(ten_sites, when):
    async with in_memory(ten_sites) as federation:
        federation.network.delay = (0.1, 0.2)
        federation.work_seconds = lambda site, request: 1
        job = await federation.submit(**JOB | {"grace": 3})
        await federation.until(lambda: phase(federation, "site-9", job) == (1, when))
        await federation.stop("site-6", "site-7", "site-8", "site-9")
        history = await federation.finish(job)
        assert_is_the_mean(federation, history.rounds[0].record)
    assert len(panels_of(history.rounds[0].record)) == 2


async def test_gross_harm_calls_the_whole_jury_for_as_long_as_it_lasts(ten_sites):
    class Once(Adversary):
        def report(self, turn, testing, tallies):
            harm = SCORE_SCALE * (turn.round <= 2)
            pairs = zip(testing.tasks, tallies, strict=True)
            return tuple(x.with_details(score=harm) if t.kind == "loo" else x for t, x in pairs)

    async with in_memory(altered(ten_sites, 3, adversary=Once())) as federation:
        history = await federation.run(**JOB | {"rounds": 4})
    assert [len(panels_of(round.record)) for round in history.rounds[:4]] == [2, 1, 1, 2]


async def test_a_keeper_that_was_away_fetches_its_panels_refused_updates_too(ten_sites):
    class Diverged(Adversary):
        def update(self, turn, base, trained):
            return trained | {"head.bias": trained["head.bias"] * np.nan}

    class Deaf(Adversary):
        def heeds(self, turn, signed):
            return not isinstance(signed.message, Update | Assignment | Proposal)

    sites = [dataclasses.replace(site, adversary=Diverged()) for site in ten_sites]
    async with in_memory(altered(sites, 5, adversary=Deaf())) as federation:
        job = await federation.submit(**JOB)
        await federation.until(lambda: phase(federation, "site-0", job)[0])
        await federation.clock.sleep(2)
        await federation.stop("site-5")
        record = (await federation.finish(job)).rounds[0].record
        await federation.start("site-5")
        await federation.finish(job)
        has = federation.nodes["site-5"].compute.models.has
        mates = record.keepers_of("site-5")
        assert [has(record.sources[mate].model) for mate in mates] == [True] * 4


async def test_a_simulation_with_liars_leaves_a_trace_that_opens(tmp_path):
    attacks = [{"name": "noise", "count": 1}, {"name": "replay", "count": 1}]
    job = {name: JOB[name] for name in ("privacy", "settings", "panels")} | {"rounds": 2}
    scenario = {"sites": {"count": 10, "aggregators": 10}, "job": job, "attacks": attacks}
    await simulate(msgspec.convert(scenario, Scenario), tmp_path / "trace")
    opened = read_trace(tmp_path / "trace")
    [replayer], (first, second, _) = opened.header.planted[1].sites, opened.rounds
    assert len(second.measured) == 2
    places = [
        {t.subject: n for n, t in enumerate(r.evidence.tasks) if t.kind == "solo"}
        for r in (first, second)
    ]
    for trainer in second.evidence.tasks[places[1][replayer]].testers:
        told = second.evidence.reports[replayer][places[1][trainer]]
        pooled = first.verdict.task_quality["accuracy"][places[0][trainer]]
        assert told.sums[0] == pytest.approx(pooled * told.examples, abs=1)
    assert replay(opened, judge_named("jury")).rounds == opened.rounds
    with pytest.raises(FedjuryError, match="panels = false"):
        replay(opened, judge_named("published"))


def test_a_scenario_that_compares_judges_has_no_panels():
    scenario = {"sites": {"count": 10}, "job": {"rounds": 1}, "compare": ["published"]}
    assert msgspec.convert(scenario, Scenario).draft().panels is False
    scenario["job"]["panels"] = True
    with pytest.raises(FedjuryError, match="drop `compare` or `panels`"):
        msgspec.convert(scenario, Scenario).check()


async def test_the_report_names_the_panel_that_keeps_a_refused_update(ten_sites, tmp_path):
    class Headless(Adversary):
        def update(self, turn, base, trained):
            return {name: values for name, values in trained.items() if name != "head.bias"}

    sites = altered(ten_sites, 7, adversary=Headless())
    async with over_sockets(sites, folder=tmp_path) as federation:
        record = (await run_to_the_end(federation, **JOB)).rounds[0].record
        write_report(federation.homes["site-1"], tmp_path / "report.html")
    _, found, rest = (tmp_path / "report.html").read_text().partition("Kept as evidence by")
    assert found and record.keepers_of("site-7")[0] in rest.partition("</td>")[0]


async def test_a_site_that_missed_the_cut_off_follows_on_the_panels_word(tmp_path):
    async with in_memory(digit_sites(tmp_path, 11)) as federation:
        federation.work_seconds = lambda s, request: (
            200 * (s == "site-4" and type(request) is Train)
        )
        asked = watch_downloads(federation)
        history = await federation.finish(await federation.submit(**JOB), ["site-4"])
    record = history.rounds[0].record
    assert Counter(source.panel for source in record.sources.values()) == {1: 5, 2: 5}
    assert not asked["site-4"] & {source.model for source in record.sources.values()}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"sites": {name: {} for name in ALL - {"site-9"}}}, "10 sites or more"),
        ({"sites": {n: {} for n in ALL} | {"site-9": {"roles": ["trainer"]}}}, "every role"),
        ({"privacy": "summed"}, "does not show"),
        ({"rules": {"average": "median"}}, "all the updates at once"),
        ({"rules": {"judge": "published"}}, "only the jury"),
        ({"rules": {"plan": {"permutations": 1}}}, "Shapley"),
    ],
)
async def test_a_job_that_cannot_have_panels_says_why(ten_sites, change, reason):
    async with in_memory(ten_sites) as federation:
        with pytest.raises(FedjuryError, match=reason):
            await federation.submit(**JOB | change)


@pytest.mark.parametrize(("hidden", "panels"), [([8], False), ([4000], True)])
async def test_by_default_only_large_updates_are_shared_out(ten_sites, hidden, panels):
    async with in_memory(ten_sites) as federation:
        job = await federation.submit(rounds=1, privacy="open", settings=TINY | {"hidden": hidden})
    assert job.panels == panels


def test_an_audit_rebuilds_the_model_and_names_the_panel_that_must_keep_an_update(
    ten_sites, tmp_path
):
    async def run():
        async with over_sockets(ten_sites, folder=tmp_path) as federation:
            return await run_to_the_end(federation, **JOB | {"rules": {"average": "adam"}})

    record = asyncio.run(run()).rounds[0].record
    home, mates = tmp_path / "site-1", record.keepers_of("site-1")
    for trainer, source in record.sources.items():
        content = model_file(tmp_path / trainer, source.model).read_bytes()
        model_file(home, source.model).write_bytes(content)
    result = asyncio.run(audit(home, OFFLINE))
    assert named(result) == []
    assert result.jobs[0].global_models == 2

    found = asyncio.run(trace(home, OFFLINE, record.sources["site-1"].model.hex()))
    [own] = (update for update in found.updates if update.trainer == "site-1")
    assert {result.tester for result in own.tester_results} == {"site-1", *mates}

    model_file(home, record.sources[mates[0]].model).unlink()
    assert ("missing", "update", 1, mates[0]) in named(asyncio.run(audit(home, OFFLINE)))
