"""Learners under torchrun, against one process. Run it only in namespaces of its own."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

from msgspec.structs import replace

from fedjury.node.executors.frames import Start
from fedjury.node.executors.local import WorkerProcess
from fedjury.roles.aggregator import aggregate
from tests.roles.adapters import modules
from tests.roles.sites import MEAN, Sites

OWN = {name: f"{modules.__file__}:{name}" for name in ("Parallel", "Cycled")}


async def run(folder):
    every = {name: Sites(folder, [folder], workload=OWN[name]) for name in OWN}
    config = replace(every["Parallel"].configs[0], state=str(folder / "team"), workloads=OWN)
    worker, differences = WorkerProcess(Start(config, "", processes=2)), {}
    for number, (name, sites) in enumerate(every.items()):
        for _ in range(2):
            request = replace(sites.training(rounds=2), job=bytes([number]) * 32)
            one = sites.workers[0].handle(request)
            two = await worker.ask(replace(request, workload=replace(sites.spec, name=name)))
            sites.model = aggregate(sites.models, MEAN, sites.model, [(one.model, 1)])
            sites.round += 1
        one, two = sites.tensors(one.model), sites.tensors(two.model)
        differences[name] = max(float(abs(one[key] - two[key]).max()) for key in one)
    return differences


if __name__ == "__main__":
    for command in ("hostname localhost", "ip link set lo up"):
        subprocess.run(command.split(), check=True)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, sys.path))  # So the worker has `tests`.
    folder = Path(sys.argv[1])
    (folder / "result.json").write_text(json.dumps(asyncio.run(run(folder))))
