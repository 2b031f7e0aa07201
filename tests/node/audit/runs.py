"""Running jobs to audit, and the command line."""

import json
import sqlite3
import sys
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

from fedjury.node.audit.session import Options
from fedjury.node.cli import main
from fedjury.node.harness import DIGITS
from fedjury.node.store.history import JobHistory

OFFLINE = Options(offline=True)
POISONER = "site-4"
SETTINGS = DIGITS | {"hidden": [32]}


@dataclass
class Run:
    folder: Path
    history: JobHistory

    def record(self, round):
        return self.history.rounds[round - 1].record


def with_adversary(sites, adversaries):
    return [
        replace(site, adversary=adversaries.get(f"site-{number}", site.adversary))
        for number, site in enumerate(sites)
    ]


async def run_to_the_end(federation, **draft):
    """Also wait for what trails a job: the provenance entries, and the witnesses' keys to them."""
    history = await federation.run(**{"privacy": "open", "figures": False} | draft)
    name, trainers = history.job.id, history.job.members("trainer")
    entries = sum(len(round.record.sources) for round in history.rounds)

    def is_complete(site):
        driver = federation.nodes[site].jobs[name]
        keys = len(driver.fetcher.keys) >= len(trainers) or site not in driver.job_entry.witnesses
        return keys and len(driver.job_entry.provenance) >= entries

    await federation.until(lambda: all(map(is_complete, history.job_entry.roles)), 60)
    return history


def sql(path, query, *values):
    with closing(sqlite3.connect(path)) as database, database:
        return database.execute(query, values).fetchall()


def flipped(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


def model_file(folder, model):
    return folder / "models" / f"{model.hex()}.safetensors"


def named(result):
    return [(f.kind, f.artifact, f.round, f.member) for f in result.findings]


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def fedjury(capsys, *words):
    capsys.readouterr()
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
        patch.setattr(sys, "argv", ["fedjury", *map(str, words)])
        patch.setattr("signal.signal", lambda *_: None)  # The handlers would outlive the command.
        main()
    return Ran(ended.value.code or 0, *capsys.readouterr())
