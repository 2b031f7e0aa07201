"""A job with one worker on Slurm and one under torchrun. Run it only in namespaces of its own."""

import asyncio
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

from safetensors.numpy import load_file

from fedjury.node.daemon import open_operator, open_worker
from fedjury.node.harness import Site
from fedjury.node.harness.sockets import SocketFederation
from fedjury.node.runtime.tasks import task_group
from fedjury.protocol.work import Train
from fedjury.roles.adversary import Adversary
from fedjury.roles.worker import Worker
from tests.roles.sites import digit_files

SLURM = """
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/pgid
SlurmdParameters=config_overrides
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
NodeName=localhost State=IDLE
PartitionName=all Nodes=localhost Default=YES
"""
WORKERS = {"site-1": {"launcher": ("srun",)}, "site-2": {"processes": 2}}


class Federation(SocketFederation):
    allocations, difference = set(), None

    def _settings(self, name):
        return super()._settings(name) | WORKERS.get(name, {})

    def _open(self, name):
        return self._with_worker(name) if name in WORKERS else super()._open(name)

    @asynccontextmanager
    async def _with_worker(self, name):
        home = self.homes[name]

        async def ask(request):
            training = isinstance(request, Train)
            if training and name == "site-1" and request.round == 2 and not self.allocations:
                self.allocations.add(allocation := queue())
                subprocess.run(["scancel", allocation], check=True)
            answer = await worker.ask(request)
            if training and name == "site-1" and request.round == 3:
                self.allocations.add(queue())
            if training and name == "site-2" and request.round == 1:
                alone, loop = Worker(home.worker_setup()), asyncio.get_running_loop()
                own = await loop.run_in_executor(self._thread, alone.handle, request)
                one, two = (load_file(alone.workspace.models.path(t.model)) for t in (own, answer))
                self.difference = max(float(abs(one[key] - two[key]).max()) for key in one)
            return answer

        async with open_worker(home) as worker, open_operator(home, ask, Adversary()) as operator:
            yield operator


def queue():
    command = ["squeue", "--noheader", "--states=running", "--format=%i"]
    return subprocess.check_output(command, text=True).strip()


async def run(folder):
    sites = {f"site-{n}": Site(path) for n, path in enumerate(digit_files(folder, 3))}
    with ThreadPoolExecutor(1) as thread:
        async with task_group() as owner:
            federation = Federation(sites, folder, thread, owner, 0)
            await federation.found()
            await federation.start_all()
            history = await federation.run(rounds=3, privacy="open", figures=False)
            await federation.close()
    return {
        "trained": [sorted(past.record.sources) for past in history.rounds],
        "accuracy": history.rounds[-1].accuracy,
        "allocations": sorted(federation.allocations),
        "left": queue(),
        "difference": federation.difference,
    }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "slurm.conf").write_text(SLURM.format(folder=folder))
    # Slurm resolves no name on a machine whose only address is 127.0.0.1.
    for command in ("hostname localhost", "ip link set lo up", "ip address add 192.0.2.1 dev lo"):
        subprocess.run(command.split(), check=True)
    for daemon in ("slurmctld", "slurmd"):  # They end with the namespaces.
        subprocess.run([daemon, "-L", folder / f"{daemon}.log"], check=True)
    (folder / "result.json").write_text(json.dumps(asyncio.run(run(folder))))
