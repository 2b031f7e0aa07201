"""The released manual's Python names, and its users' code."""

import asyncio
import importlib
import inspect
import json
import runpy
import tomllib
from pathlib import Path

import numpy as np
import pytest
import tomli_w
import torch

from fedjury.node.harness import Site, in_memory, over_sockets
from fedjury.node.simulation.replay import replay, without_lies
from fedjury.node.simulation.summary import summarise
from fedjury.node.simulation.trace import read_trace
from fedjury.roles.adversary import Adversary, Coalition
from tests.released.records import OUTPUTS, USER_CODE, assert_agrees, read

# By module, each name and the call that the manual shows. `name=` is passed by keyword.
NAMES = {
    "fedjury.node.harness": {
        "DIGITS": None,
        "Site": "data adversary= listens= consents= workloads= name=",
        "digit_sites": "folder count",
        "in_memory": "sites seed=",
        "over_sockets": "sites folder=",
    },
    "fedjury.node.score": {
        "Result": "round tester task kind examples correct loss=",
        "score": "reports",
    },
    "fedjury.node.simulation.replay": {"replay": "trace rule", "without_lies": "trace"},
    "fedjury.node.simulation.run": {"simulate": "scenario"},
    "fedjury.node.simulation.summary": {"summarise": "trace"},
    "fedjury.node.simulation.trace": {"read_trace": "path"},
    "fedjury.protocol.codec": {"Value": None},
    "fedjury.protocol.judging.published": {"NoJudge.judge": "self standing evidence"},
    "fedjury.protocol.rules": {"register": "kind name"},
    "fedjury.roles.adversary": {
        "Coalition": "",
        "Adversary.training_labels": "self turn labels classes",
        "Adversary.test_subset": "self turn examples",
        "Adversary.update": "self turn base trained",
        "Adversary.claimed_size": "self turn examples",
        "Adversary.report": "self turn testing tallies",
        "Adversary.record": "self turn record",
        "Adversary.heeds": "self turn message",
        "Adversary.message": "self turn peer message",
        "Adversary.delay": "self turn peer message",
    },
    "fedjury.roles.attacks.reports": {"Attack.means": "self scene rng"},
    "fedjury.roles.workload": {
        "Example": "x y group= where=",
        "Metric": "name= ceiling= scale= higher_is_better=",
        "Problem": "where= text=",
        "Settings": "",
        "Workload.Settings": "",
        "Workload.classes": None,
        "Workload.model": "self",
        "Workload.read": "self path",
        "Workload.loss": "self outputs y",
        "Workload.measure": "self outputs y",
        "Workload.inputs": "self x",
        "Workload.backward": "self model inputs y",
        "Workload.optimizer": "self parameters",
        "Workload.complete": "self path",
        "Workload.sampling": "self y",
        "Workload.unlabelled": "self path",
        "Workload.answers": "self outputs",
        "Workload.preprocessing": "self",
        "Workload.notes": "self path x",
    },
}
HOOKS = {name.partition(".")[2] for name in NAMES["fedjury.roles.adversary"]} - {""}
VERDICT = (
    *("excluded_testers", "capped_testers", "capped_trainers", "quality", "site_quality"),
    *("contributions", "leave_one_out", "shapley"),
)
TABLE = {"label": "finding", "patient": "case", "hidden": [4], "epochs": 1}


@pytest.mark.parametrize(("module", "name"), [(m, name) for m in NAMES for name in NAMES[m]])
def test_a_name_is_there_and_takes_its_arguments(module, name):
    found = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    if (call := NAMES[module][name]) is not None:
        positional = [word for word in call.split() if not word.endswith("=")]
        keywords = {word[:-1]: None for word in call.split() if word.endswith("=")}
        inspect.signature(found).bind(*positional, **keywords)


async def test_the_harness_snippet(tmp_path):
    await runpy.run_path(str(USER_CODE / "partition.py"))["test_a_partition_heals"](tmp_path)


async def test_a_federation_in_memory_has_its_controls_and_calls_every_hook(files):
    called, frames, workers = set(), [], set()

    def watching(hook):
        def method(self, turn, *arguments):
            called.add((hook, turn.member, turn.round))
            return getattr(Adversary, hook)(self, turn, *arguments)

        return method

    watcher = type("Watcher", (Adversary,), {hook: watching(hook) for hook in HOOKS})(Coalition())
    sites = [
        Site(files / "north/table.csv", adversary=watcher, name="north"),
        Site(files / "south/table.csv", listens=False, consents=True),
    ]
    async with in_memory(sites, seed=1) as federation:
        network = federation.network
        network.loss = network.duplication = 0.5
        network.heal()
        assert (network.loss, network.duplication) == (0, 0)
        network.tap = lambda sender, recipient, frame: frames.append(frame)
        federation.work_seconds = lambda site, request: workers.add(site) or 1
        job = await federation.submit(rounds=1, privacy="open", settings=TABLE)
        await federation.stop("site-1")
        await federation.start("site-1")
        await federation.until(lambda: frames, 60)
        await federation.conclude(job)
        [past] = federation.history("site-1", job).rounds
    assert {hook for hook, *turn in called if turn == ["north", 1]} == HOOKS
    assert workers == {"north", "site-1"}
    assert past.aggregator == "north"
    assert past.record.model
    assert past.accuracy == past.quality["accuracy"].value
    assert [name for name in VERDICT if not hasattr(past.verdict, name)] == []


async def test_the_regression_example_over_sockets(files, fedjury):
    workloads = {"progression": f"{USER_CODE / 'workload.py'}:Progression"}
    sites = [Site(files / home / "numbers.npz", workloads=workloads) for home in ("north", "south")]
    settings = {"width": 16, "learning_rate": 0.01}
    async with over_sockets(sites, folder=files / "homes") as federation:
        history = await federation.run(rounds=1, workload="progression", settings=settings)
        status = await asyncio.to_thread(fedjury, f"status {federation.homes['site-1'].folder}")
    assert status["running"]
    assert set(history.rounds[-1].quality) == {"loss", "error"}


def test_the_scenario_with_a_rule_and_attacks_of_ones_own(files, fedjury):
    scenario = tomllib.loads((USER_CODE / "own.toml").read_text())
    scenario["job"] |= {"rounds": 1, "privacy": "open"}
    scenario["job"]["settings"]["hidden"] = [16]
    scenario["data"] = {"label_concentration": float("inf")}
    scenario["sites"]["count"] = 5
    Path("own.toml").write_text(tomli_w.dumps(scenario))
    result = fedjury("simulate own.toml --out run --seed 1")
    pessimist, one_label = result["planted"]
    assert list(result["rounds"][-1]["excluded_testers"]) == pessimist["sites"]
    assert result["rounds"][0]["harmful_trainers"] == one_label["sites"]
    assert [other["judge"]["name"] for other in result["compared"]] == ["jury"]
    assert read("simulated.json").keys() - result.keys() == set()
    assert json.loads(Path("run/result.json").read_text())["rounds"] == result["rounds"]
    assert {"trace", "quality.png", "verdicts.png"} <= {path.name for path in Path("run").iterdir()}


def test_a_trace_is_read_and_replayed_in_python(files):
    trace, released = read_trace(files / "trace"), read("simulated.json")
    summary = summarise(trace)
    for key in ("largest_error", "rounds_without_figure", "final_holdout"):
        assert_agrees(getattr(summary, key), released[key], key)
    replayed = summarise(replay(trace, summary.judge))
    assert (summary.judge.version, replayed.judge.version) == (1, 2)
    assert replayed.rounds[0].unused_updates.keys() == summary.rounds[0].held_out_trainers.keys()
    assert summary.rounds[-1].excluded_testers
    assert not summarise(replay(without_lies(trace), summary.judge)).rounds[-1].excluded_testers


def test_the_scoring_snippet(files, capsys):
    [scored] = runpy.run_path(str(USER_CODE / "scoring.py"))["score"]("reports.csv")
    assert "0.80" in capsys.readouterr().out
    [released] = OUTPUTS["score reports.csv"]["output"]["rounds"]
    assert_agrees(scored.verdict.site_quality, released["site_quality"])
    assert min(scored.verdict.agreement, key=scored.verdict.agreement.get) == "e"
    assert_agrees(scored.verdict.quality_range["accuracy"][1], released["accuracy"])


async def test_the_plain_pytorch_snippet_agrees_with_predict(files, fedjury):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=100)
    x = np.float32(rng.normal(3 * np.eye(3)[y]))
    np.savez("arrays.npz", x=x, y=y)
    async with over_sockets([Site(files / "arrays.npz")], folder=files / "homes") as federation:
        await federation.conclude(await federation.submit(rounds=1, privacy="open"))
        home = federation.homes["site-0"].folder
    await asyncio.to_thread(fedjury, f"export {home} -o arrays.safetensors")
    rows = (await asyncio.to_thread(fedjury, f"predict {home} arrays.npz"))["predictions"]
    classify = runpy.run_path(str(USER_CODE / "classify.py"))["classify"]
    answers = classify("arrays.safetensors", torch.from_numpy(x))
    assert answers == [row["prediction"] for row in rows]
    assert set(answers) == {"0", "1", "2"}
