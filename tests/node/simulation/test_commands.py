import json
import re
import subprocess
import sys

import pytest
from PIL import Image

from tests.node.simulation.scenarios import EXAMPLES


def fedjury(*arguments):
    command = [sys.executable, "-m", "fedjury.node", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    out = tmp_path_factory.mktemp("own") / "out"
    ran = fedjury("simulate", EXAMPLES / "own.toml", "--json", "--out", out)
    assert ran.returncode == 0, ran.stderr
    assert "round 5 of 5" in ran.stderr
    return out, json.loads(ran.stdout)


def test_a_rule_and_attacks_from_ones_own_file_run(own):
    out, result = own
    [pessimist], [poisoner] = (injected["sites"] for injected in result["planted"])
    assert result["rounds"][-1]["excluded_testers"][pessimist] == "far from the median"
    assert not any(round["held_out_trainers"] for round in result["rounds"])
    [jury] = result["compared"]
    assert poisoner in jury["rounds"][-2]["unused_updates"]
    assert json.loads((out / "result.json").read_text()) | {"out": str(out)} == result
    for attackers in ("quality.png", "verdicts.png"):
        assert len(Image.open(out / attackers).getcolors(1 << 24)) > 10


def test_replay_gives_the_verdicts_of_the_run_and_takes_parameters(own):
    out, result = own
    wide = '{name = "near-median", width = 1}'
    plugin = EXAMPLES / "own.py"
    ran = fedjury("replay", out, "--plugin", plugin, "--judge", "jury", "--judge", wide, "--json")
    replayed = json.loads(ran.stdout)
    assert replayed["rounds"] == result["compared"][0]["rounds"]
    assert not any(round["excluded_testers"] for round in replayed["compared"][0]["rounds"])


def test_replay_prints_tables_and_says_where_the_models_would_part(own):
    shown = fedjury("replay", own[0] / "trace", "--judge", "jury").stdout
    assert "Planted against caught" in shown
    assert "would have averaged other updates in round" in shown


def test_a_used_folder_is_left_alone(own):
    before = (own[0] / "trace").read_bytes()
    ran = fedjury("simulate", EXAMPLES / "digits.toml", "--out", own[0])
    assert (ran.returncode, ran.stdout, ran.stderr.count("\n")) == (1, "", 1)
    assert (own[0] / "trace").read_bytes() == before


def test_the_manual_quotes_the_examples_that_run():
    manual = (EXAMPLES.parents[1] / "docs" / "simulation.md").read_text()
    examples = "".join(path.read_text() for path in sorted(EXAMPLES.glob("*.*")))
    quotes = re.findall(r"```(?:toml|python)\n(.*?)```", manual, re.DOTALL)
    assert len(quotes) >= 3
    assert [quote for quote in quotes if quote not in examples] == []
