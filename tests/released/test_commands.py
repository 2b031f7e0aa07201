"""The released commands, scripts and options are all still there."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest

from tests.released.records import read

ROOT = Path(__file__).parents[2]
COMMANDS = read("commands.json")

SCRIPTS = {
    "fedjury.node": " ".join(COMMANDS),
    "fedjury.scripts.drills": "manual crashes failover partition full-disk clocks endurance",
    "fedjury.scripts.judging": "--cifar --part",
    "fedjury.scripts.reproductions.fairness": (
        "--out --daemons --no-baseline --seeds --epochs --model --per-site --rounds"
    ),
    "fedjury.scripts.reproductions.paper": "--out --seed --rounds",
    "fedjury.scripts.reproductions.plain_loop": "--folder",
    "fedjury.scripts.reproductions.trainers": "--out --seeds --first-seed --skew --first-round",
    "scripts/audit_benchmark.py": "--help",
    "scripts/bench.py": "--quick --json --only --flower-python --fashion --anvil --scratch",
    "scripts/compile_contract.py": "--check",
    "scripts/schedules.py": "--help",
}


def words(text):
    return set(re.findall(r"[\w-]+", text))


def run_script(monkeypatch, name, *arguments):
    """Return what it exits with."""
    monkeypatch.setenv("COLUMNS", "1000")
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    with pytest.raises(SystemExit) as stop:
        if name.endswith(".py"):
            runpy.run_path(str(ROOT / name), run_name="__main__")
        else:
            runpy.run_module(name, run_name="__main__")
    return stop.value.code


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_takes_its_arguments_and_options(command, name):
    result = command(f"{name} --help")
    assert result.status == 0, result
    listed = re.findall(r"(?m)^  (-[\w-]+(?:(?:, | / )-[\w-]+)*)", result.out)
    assert set(COMMANDS[name]["options"]) - words(" ".join(listed)) == set()
    usage = result.out.split("\n\n")[0].partition("[OPTIONS]")[2].split()
    required = [not word.startswith("[") for word in usage]
    released = COMMANDS[name]["arguments"]
    assert len(required) >= len(released)
    assert sum(required) <= sum(released)


def test_init_reads_its_proxy_from_the_environment(fedjury, files, proxy, monkeypatch):
    address = f"127.0.0.1:{proxy.getsockname()[1]}"
    monkeypatch.setenv("FEDJURY_PROXY", f"http://{address}")
    assert fedjury(f"init east --address {address} --data new.csv")["member"] == "east"
    assert f'"http://{address}"' in (files / "east/node.toml").read_text()


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_takes_its_options(monkeypatch, capsys, name):
    assert not run_script(monkeypatch, name, "--help")
    assert set(SCRIPTS[name].split()) - words(capsys.readouterr().out) == set()


@pytest.mark.parametrize(
    ("name", "choices"),
    [("scripts/bootstrap.py", "demo test bench"), ("examples/run.py", "images table regression")],
)
def test_a_script_without_options_names_its_choices(monkeypatch, capsys, name, choices):
    said = f"{run_script(monkeypatch, name)} {' '.join(capsys.readouterr())}"
    assert set(choices.split()) - words(said) == set()


def test_the_registry_has_the_documented_functions():
    abi = json.loads((ROOT / "contracts/Registry.json").read_text())["abi"]
    inputs = {entry["name"]: len(entry["inputs"]) for entry in abi if entry["type"] == "function"}
    calls = "invite remove join change submit approve cancel grant provenance post settle"
    assert set(calls.split()) - inputs.keys() == set()
    reads = {"provenanceCount": 1, "provenanceAt": 2, "settlement": 3, "memberOf": 1}
    assert reads.items() <= inputs.items()
