"""The demo, with its real daemon and worker processes."""

import json
import signal
import subprocess
import sys

import psutil
import pytest

from fedjury.node.config.home import Home
from fedjury.node.config.settings import Policy

DEMO = [sys.executable, "-m", "fedjury.node", "demo"]


def test_the_demo_learns_the_digits_and_finds_both_attackers(tmp_path):
    run = subprocess.run(
        [*DEMO, "--privacy", "open", "--json", "--out", tmp_path], capture_output=True, check=True
    )
    result = json.loads(run.stdout)
    assert result["planted"] == {"liars": ["site-3"], "poisoners": ["site-4"]}
    assert result["holdout_accuracy"] >= 0.93
    assert [r["aggregator"] for r in result["rounds"]] == [f"site-{n % 5}" for n in range(8)]
    assert {name for r in result["rounds"] for name in r["excluded_testers"]} == {"site-3"}
    assert {name for r in result["rounds"] for name in r["held_out_trainers"]} == {"site-4"}
    # While the model is near chance, flipped labels do little harm, and are only bounded.
    assert all(
        "site-4" in {*r["held_out_trainers"], *r["unused_updates"]} for r in result["rounds"][3:]
    )
    for site in range(5):
        model = result["rounds"][-1]["model"]
        assert (tmp_path / f"site-{site}" / "models" / f"{model}.safetensors").is_file()


@pytest.mark.parametrize(("how", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_an_interrupted_demo_leaves_no_process_behind(tmp_path, how, status):
    command = [*DEMO, "--privacy", "open", "--nodes", "2", "--rounds", "1000", "--out", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as demo:
        assert any(line.startswith("round 2") for line in demo.stderr)
        family = psutil.Process(demo.pid).children(recursive=True)
        demo.send_signal(how)
        assert "Traceback" not in demo.stderr.read()
    assert demo.returncode == status
    assert len(family) == 4
    _, left = psutil.wait_procs(family, timeout=0 if how == signal.SIGINT else 15)
    assert [process for process in left if process.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--liars", "3", "--poisoners", "2"], "raise --nodes"),
        (["--privacy", "open", "--epsilon", "2"], "adds no noise"),
        (["--out", "."], "not an empty"),
    ],
)
def test_a_mistake_gets_one_sentence_and_nothing_is_lost(tmp_path, options, cause):
    (tmp_path / "thesis.txt").write_text("years of work")
    run = subprocess.run([*DEMO, *options], capture_output=True, text=True, cwd=tmp_path)
    assert (run.returncode, run.stdout, run.stderr.count("\n")) == (1, "", 1)
    assert cause in run.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["thesis.txt"]


def test_the_demo_is_private_unless_it_is_told_otherwise(tmp_path):
    options = ["--nodes", "2", "--rounds", "2", "--epsilon", "8", "--json", "--out", tmp_path]
    result = json.loads(subprocess.run([*DEMO, *options], capture_output=True, check=True).stdout)
    assert (result["privacy"], result["epsilon"]) == ("private", 8)
    assert result["holdout_accuracy"] > 0.8
    assert Home(tmp_path / "site-1").config().policy == Policy()
