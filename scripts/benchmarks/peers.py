"""What the runs of Flower and of FLARE have in common. Each has a Python of its own."""

import json
import os
import shutil
import subprocess
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedjury.protocol.errors import FedjuryError
from fedjury.scripts.benchmarks.fashion import LENET
from fedjury.scripts.benchmarks.links import network
from fedjury.scripts.benchmarks.meter import Meter, environment
from fedjury.scripts.benchmarks.portable.dummy_model import DummyModel
from fedjury.scripts.benchmarks.portable.lenet import lenet
from fedjury.scripts.benchmarks.portable.run_config import FOLDER, RunConfig
from fedjury.scripts.benchmarks.results import AbsentError
from fedjury.scripts.benchmarks.runs import Case, Run, Side

PORT = 8002
"""The server's. Nothing else is on a run's network."""
OFFLINE = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
}


@dataclass(frozen=True)
class Peer:
    python: str
    version: str
    programs: Path


Start = Callable[[Meter, Peer, Side, Case, Path], Awaitable[None]]


def find_peer(name: str, package: str, python: str) -> Peer:
    """Raises AbsentError."""
    ask = "import importlib.metadata as m, sysconfig as s; m.version('torch');"
    ask += f"print(m.version('{package}'), s.get_path('scripts'))"
    if found := shutil.which(python):
        answer = subprocess.run([found, "-c", ask], capture_output=True, text=True)
        if answer.returncode == 0:
            version, programs = answer.stdout.strip().split(" ", 1)
            return Peer(os.path.abspath(found), version, Path(programs))
    remedy = f"name a Python with {package} and torch by --{name.lower()}-python"
    raise AbsentError(f"{name} is absent; {remedy}")


async def run_peer(
    start: Start, peer: Peer, side: Side, case: Case, folder: Path, data: Sequence[Path]
) -> Run:
    """Raises FedjuryError."""
    tuned = side == "Flower, fastest, tuned"
    _write_app(
        folder,
        RunConfig(case.sites, case.rounds, case.dummy_bytes, [*map(str, data)], LENET, tuned),
    )
    env = environment(case.threads) | OFFLINE
    env |= {FOLDER: str(folder), "PATH": f"{peer.programs}{os.pathsep}{env['PATH']}"}
    env |= {"FLWR_HOME": str(folder / "home"), "TMPDIR": str(folder)}

    def rounds() -> list[dict[str, Any]]:
        ended = [json.loads(x) for x in (folder / "rounds.jsonl").read_text().split("\n")[:-1]]
        if any(round["answers"] != case.sites for round in ended):
            raise FedjuryError(f"a client failed: {meter.log('server').read_text()[-600:]}")
        return ended

    with (
        network(["server", *case.names], case.line) as prefixes,
        closing(Meter(folder, env, prefixes | {"submitter": prefixes["server"]})) as meter,
    ):
        await start(meter, peer, side, case, folder)
        await meter.until(lambda: len(rounds()) == case.rounds)
    return Run(
        [round["time"] for round in rounds()], meter.samples, accuracy=rounds()[-1]["accuracy"]
    )


def _write_app(folder: Path, config: RunConfig) -> None:
    source, caches = Path(__file__).with_name("portable"), shutil.ignore_patterns("__pycache__")
    shutil.copytree(source, folder / "app/portable", ignore=caches)
    (folder / "config.json").write_text(json.dumps(asdict(config)))
    (folder / "rounds.jsonl").touch()
    torch.manual_seed(0)
    model = DummyModel(config.dummy_bytes) if config.dummy_bytes else lenet()
    np.savez(folder / "start.npz", *(values.numpy() for values in model.state_dict().values()))
