"""Made `data/`. It runs only against fedjury 0.1.0 (commit b9a592d), and is kept as a record.

    python tests/released/make_data.py

Never run it to mend a test: later code must read what that release wrote. All the data is
synthetic, and the keys in the archive protect nothing.
"""

import csv
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import numpy as np
import typer

from fedjury.node import cli

HERE = Path(__file__).resolve().parent
FEDJURY = [sys.executable, "-P", "-m", "fedjury.node"]
SITES = ("north", "south", "west")
KEPT = (
    *("north", "south", "bundle", "office", "tokens.json", "model.safetensors", "proof.json"),
    *("example.csv", "new.csv", "reports.csv", "scenario.toml", "trace"),
)

CHEAT = """
from fedjury.roles.attacks.aggregators import Tamperer

class Cheat(Tamperer):
    def update(self, turn, base, trained):
        factor = {1: float("nan"), 2: -30}.get(turn.round, 1)
        return {name: base[name] + factor * (trained[name] - base[name]) for name in trained}
"""
JOBS = (
    """
    name = "progression"
    rounds = 1
    workload = "progression"
    data = "numbers"
    settings = { width = 4, epochs = 1 }
    rules = { average = "adam" }
    """,
    """
    name = "screening"
    rounds = 3
    [settings]
    label = "finding"
    patient = "case"
    hidden = [8]
    epochs = 2
    learning_rate = 0.03
    test_fraction = 0.3
    balance = true
    """,
)
SCENARIO = """\
seed = 1
compare = ["none"]
data = { limit = 900 }
sites = { count = 5 }
attacks = [{ name = "inverted", count = 1 }, { name = "scale", count = 1 }]

[job]
rounds = 2
settings = { hidden = [16], optimizer = "sgd", learning_rate = 0.1, test_fraction = 0.3 }
"""
RECORDED = (
    *(
        f"{command} {home}"
        for command in ("status", "members", "block", "deploy", "changes", "audit --offline")
        for home in ("north", "south")
    ),
    "members south --card",
    "block south 5",
    "audit bundle --offline --block {block}",
    "collect south collected --offline --job screening",
    "trace north --offline",
    "trace south model.safetensors --offline --member west",
    "trace bundle model.safetensors --offline --block {block}",
    "prove south example.csv --job screening --round 2 -o again.json",
    "verify north proof.json example.csv --offline",
    "verify bundle proof.json example.csv --offline --block {block}",
    "verify north proof.json new.csv --offline",
    "predict north new.csv",
    "predict south new.csv",
    "predict south south/numbers.npz --job progression",
    "export south -o again.safetensors",
    "deploy south --job progression",
    "report north -o report.html",
    "auditor office",
    "score reports.csv",
    "replay trace",
    "replay trace --judge none --judge published",
    "replay trace --judge near-median --plugin own.py",
)


def fedjury(line, check=True, cwd="."):
    run = subprocess.run([*FEDJURY, *line.split(), "--json"], capture_output=True, cwd=cwd)
    assert run.stdout and not (check and run.returncode), (line, run.stdout, run.stderr)
    output = json.loads(run.stdout.decode().replace(str(Path(cwd).resolve()), "."))
    return output if check else {"status": run.returncode, "output": output}


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.5)


def write_rows(path, rows):
    with open(path, "w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


def table(rng, prefix, count):
    yield "case", "a", "b", "c", "kind", "finding"
    for number in range(count):
        label = rng.choice(3, p=[0.55, 0.3, 0.15])
        x = rng.normal(3 * np.eye(3)[label]).round(2)
        yield f"{prefix}{number}", *x, rng.choice(["p", "q"]), ("clear", "mild", "severe")[label]


def reports(rng):
    yield "round", "tester", "task", "kind", "examples", "correct", "loss"
    tasks = [("global", "global", 0.8), *((site, "loo", 0.79) for site in "abcde")]
    tasks += [(f"probe{n}", "probe", 0.7 - 0.12 * n) for n in range(6)]
    for tester in "abcde":
        for task, kind, accuracy in tasks:
            share = rng.random() if tester == "e" else accuracy + rng.normal(0, 0.005)
            yield 1, tester, task, kind, 500, round(500 * share), round(2.5 * (1 - share), 3)


def make_home(name, rng):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"--address 127.0.0.1:{server.getsockname()[1]}"
    if name == "north":
        fedjury(f"init north {address}")
    else:
        fedjury(f"join {name} {fedjury('invite north')['token']} {address}")
    write_rows(f"{name}/table.csv", table(rng, name[0], 240))
    x = rng.normal(size=(80, 10)).round(1)
    np.savez(f"{name}/numbers.npz", x=x, y=x[:, 0] / 2)
    shutil.copy(HERE / "user_code/workload.py", name)
    settings = Path(name, "node.toml")
    text = settings.read_text().replace("submitters = []", 'submitters = ["north"]')
    text = text.replace("[data]\n", '[data]\nmain = "table.csv"\nnumbers = "numbers.npz"\n')
    text = text.replace("[workloads]\n", '[workloads]\nprogression = "workload.py:Progression"\n')
    settings.write_text(text)


def run_federation(rng):
    """West spoils two updates and proposes a false record, and is removed afterwards."""
    Path("cheat.py").write_text(CHEAT)
    with ExitStack() as stack:
        for name in SITES:
            make_home(name, rng)
            cheat = ["--adversary", "cheat.py:Cheat"] * (name == "west")
            daemon = stack.enter_context(subprocess.Popen([*FEDJURY, "run", name, *cheat]))
            stack.callback(daemon.terminate)
            until(lambda name=name: fedjury(f"status {name}")["running"])
        for job in JOBS:
            Path("job.toml").write_text(job)
            name = fedjury("submit north job.toml")["job"]["name"]
            for site in SITES:
                until(lambda s=site, name=name: name in fedjury(f"status {s}")["deployed"])
        for site in SITES:
            until(lambda site=site: fedjury(f"deploy {site}")["figures"])
        request = fedjury("auditor office --name inspectorate")["request"]
        for site in SITES[:2]:
            permit = fedjury(f"grant {site} {request} --job screening")["pass"]
        fedjury("members south --new-keys")
        for site in SITES[:2]:
            fedjury(f"members {site} --remove west")
        fedjury(f"collect office bundle --pass {permit}")
        until(lambda: fedjury("block north") == fedjury("block south"))
    return {"request": request, "pass": permit, "block": fedjury("block south")["hash"]}


def commands():
    """Each command's arguments, as whether they are required, and its options."""
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as call:
        cli.main()
    for name, command in typer.main.get_command(call.call_args.args[0]).commands.items():
        arguments = [p.required for p in command.params if p.param_type_name == "argument"]
        shown = [p for p in command.params if p.param_type_name == "option" and not p.hidden]
        yield name, {"arguments": arguments, "options": [o for p in shown for o in p.opts]}


def write_entries(name, entries):
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries)
    (HERE / "data" / name).write_text(f"{{\n{lines}\n}}\n")


def anonymous(entry):
    if entry.isfile():
        content = Path(entry.name).read_bytes()
        assert not re.search(rb"/(tmp|home|root|work|usr|opt)/", content), entry.name
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def recorded(line):
    with tempfile.TemporaryDirectory() as copy, tarfile.open(HERE / "data/files.tar.xz") as archive:
        archive.extractall(copy, filter="data")
        shutil.copy(HERE / "user_code/own.py", copy)
        return fedjury(line, check=False, cwd=copy)


def main():
    rng = np.random.default_rng(0)
    tokens = run_federation(rng)
    Path("tokens.json").write_text(json.dumps(tokens))
    Path("example.csv").write_text("\n".join(Path("south/table.csv").read_text().split()[:2]))
    write_rows("new.csv", table(rng, "x", 12))
    write_rows("reports.csv", reports(rng))
    fedjury("export north -o model.safetensors")
    fedjury("prove south example.csv --job screening --round 2 -o proof.json")
    Path("scenario.toml").write_text(SCENARIO)
    simulated = fedjury("simulate scenario.toml --out run")
    shutil.copy("run/trace", ".")
    for cache in list(Path().glob("*/__pycache__")):
        shutil.rmtree(cache)
    with tarfile.open(HERE / "data/files.tar.xz", "w:xz") as archive:
        for name in KEPT:
            archive.add(name, filter=anonymous)
    write_entries("outputs.json", [(line, recorded(line.format(**tokens))) for line in RECORDED])
    write_entries("simulated.json", simulated.items())
    write_entries("commands.json", commands())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main()
