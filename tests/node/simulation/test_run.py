import asyncio
import gzip

import msgpack
import msgspec
import numpy as np
import pytest
from msgspec.structs import replace

from fedjury.node.harness import Site, in_memory
from fedjury.node.simulation.attackers import choose_attackers
from fedjury.node.simulation.partition import partition_data
from fedjury.node.simulation.replay import (
    first_divergence,
    judge_named,
    only_tasks,
    replay,
    without_lies,
)
from fedjury.node.simulation.run import simulate
from fedjury.node.simulation.similarity import similarity
from fedjury.node.simulation.summary import summarise
from fedjury.node.simulation.trace import read_trace
from fedjury.protocol.errors import FedjuryError
from fedjury.roles.adversary import Adversary
from tests.node.simulation.scenarios import QUICK, scenario

CHEATS = scenario(
    9,
    rounds=3,
    sites={"trainers": 6, "testers": 8, "aggregators": 2},
    job={"rules": {"recruit": {"least": 7, "explorers": 7, "examples": 1}}},
    attacks=[
        {"name": "random", "sites": ["site-7", "site-8"], "last_round": 3},
        {"name": "scale", "sites": ["site-3"], "params": {"factor": 100}},
    ],
    correlate=True,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("run") / "trace"


@pytest.fixture(scope="module")
def trace(path):
    return asyncio.run(simulate(CHEATS, path))


async def test_nodes_that_share_nothing_reach_the_same_models_and_verdicts(trace, tmp_path):
    partition, adversaries = partition_data(CHEATS, tmp_path), choose_attackers(CHEATS).adversaries
    sites = [
        Site(part, adversaries.get(f"site-{number}", Adversary()))
        for number, part in enumerate(partition.sites)
    ]
    async with in_memory(sites) as federation:
        draft = replace(CHEATS.draft(), settings=partition.settings)
        job = await federation.submit(**msgspec.to_builtins(draft))
        history = await federation.finish(job, ["site-8"])
    plain = [(r.record.model, r.verdict) for r in (*history.rounds, history.final_test)]
    assert plain == [(traced.model, traced.verdict) for traced in trace.rounds]
    assert len({model for model, _ in plain}) == 3


async def test_another_seed_gives_another_run(trace):
    other = await simulate(replace(CHEATS, seed=1, job=replace(CHEATS.job, rounds=1)))
    assert other.rounds[0].model != trace.rounds[0].model


def test_the_file_holds_the_run_and_its_own_judge_replays_it_exactly(trace, path):
    stored = read_trace(path)
    assert stored.rounds == trace.rounds
    assert replay(stored, stored.header.job.rules.judge) == stored


def test_the_summary_says_which_attacks_were_detected(trace):
    summary = summarise(trace)
    liars, scaler, testers, trainers = summary.catches
    assert liars.sites == ("site-7", "site-8") and set() < set(liars.first_out) <= set(liars.sites)
    assert (scaler.first_out, scaler.turns, scaler.turns_unused) == ({}, 3, 3)
    assert testers.turns_out == trainers.turns_out == 0
    assert testers.sites == tuple(f"site-{number}" for number in range(1, 7))
    assert trainers.turns == 5 * 3
    assert summary.rounds[-1].liars == ()
    assert summary.final_holdout == summary.rounds[-1].holdout > 0.7
    assert summary.rounds[0].holdout < 0.3


def test_with_no_judge_the_lies_reach_the_pooled_figure_and_the_scaler_the_model(trace):
    none = judge_named("none")
    naive = replay(trace, none)
    assert summarise(naive).largest_error > 0.03
    assert first_divergence(trace, naive) == 1
    assert summarise(replay(without_lies(trace), none)).largest_error == pytest.approx(0)


def test_the_trace_keeps_what_the_liars_really_measured(trace):
    traced = trace.rounds[2]
    assert traced.measured.keys() == {"site-7", "site-8"} & traced.evidence.reports.keys() != set()
    for base, *_ in traced.measured.values():
        assert base.sums[0] / base.examples > 0.5
    assert trace.rounds[3].measured == {}


def test_similarity_is_over_the_average_and_its_leave_one_outs(trace):
    traced = trace.rounds[0]
    places = [n for n, task in enumerate(traced.evidence.tasks) if task.kind in ("global", "loo")]
    pooled = np.array(traced.verdict.task_quality["loss"])[places]
    true = np.array([traced.holdout[n].sums[1] / traced.holdout[n].examples for n in places]) / 1024
    found = similarity(traced, 1)
    assert found.pearson == pytest.approx(np.corrcoef(pooled, true)[0, 1])
    assert found.distance == pytest.approx(np.hypot.reduce(pooled - true))
    none = judge_named("none")
    whole, narrow = (
        replay(t, none).rounds[0] for t in (trace, only_tasks(trace, ("global", "loo")))
    )
    assert len(narrow.evidence.tasks) == len(places)
    assert similarity(narrow, 1) == similarity(whole, 1)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[: len(data) // 2], "not a whole trace"),
        (lambda data: data[:900] + bytes(50) + data[950:], "not a whole trace"),
        (lambda data: b"", "not a whole trace"),
        (lambda data: b"[sites]\n", "not a whole trace"),
        (lambda data: gzip.compress(msgpack.packb(("fedjury trace", 2))), "newer fedjury"),
    ],
)
def test_a_damaged_or_newer_trace_is_refused(trace, path, tmp_path, spoil, message):
    (tmp_path / "trace").write_bytes(spoil(path.read_bytes()))
    with pytest.raises(FedjuryError, match=message):
        read_trace(tmp_path / "trace")


async def test_an_interrupted_run_leaves_its_finished_rounds(tmp_path):
    plan = scenario(3, rounds=50)

    def cancel_after_a_round(line):
        if line.startswith("round"):
            run.cancel()

    run = asyncio.create_task(simulate(plan, tmp_path / "trace", cancel_after_a_round))
    with pytest.raises(asyncio.CancelledError):
        await run
    assert len(read_trace(tmp_path / "trace").rounds) == 1


async def test_a_site_that_cannot_work_ends_the_run_with_its_reason(tmp_path):
    parts = [str(path) for path in partition_data(scenario(3), tmp_path).sites]
    (tmp_path / "site-2.npz").write_text("not arrays")
    plan = scenario(3, data={"parts": parts}, job={"settings": QUICK | {"classes": 10}})
    with pytest.raises(FedjuryError, match=r"site-2 has stopped the run: .*cannot read"):
        await simulate(plan)


async def test_a_cheating_aggregator_is_outlasted():
    honest = scenario(4, rounds=2, sites={"aggregators": 3})
    attack = {"name": "fedjury.roles.attacks.aggregators:Tamperer", "sites": ["site-1"]}
    cheated = scenario(4, rounds=2, sites={"aggregators": 3}, attacks=[attack])
    assert (await simulate(cheated)).rounds[-1].model == (await simulate(honest)).rounds[-1].model


async def test_a_run_ends_where_the_nodes_give_its_job_up():
    plan = scenario(3, rounds=20, job={"settings": QUICK | {"learning_rate": 100, "epochs": 9}})
    lines = []
    trace = await simulate(plan, progress=lines.append)
    assert 5 <= len(trace.rounds) < 20
    assert "given up" in lines[-1]
