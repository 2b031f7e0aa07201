import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from fedjury.node.executors import local
from fedjury.node.executors.frames import Result, Start, frame
from fedjury.node.runtime.tasks import running
from fedjury.protocol.codec import encode
from fedjury.protocol.job import WorkloadSpec
from fedjury.protocol.work import CheckData, DataChecked
from tests.programs import require
from tests.roles.sites import JOB, config_for


def apart(module, folder):
    """Slurm and torch listen on every interface, and here with no authentication."""
    if os.geteuid() and not os.environ.get("CI"):
        pytest.skip("namespaces and Slurm's daemons need root")
    unshare = ["unshare", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    subprocess.run(
        [*unshare, sys.executable, "-m", module, folder],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"SLURM_CONF": str(folder / "slurm.conf")},
        check=True,
        timeout=230,
    )
    return json.loads((folder / "result.json").read_text())


def test_learners_under_torchrun_share_the_work_and_reach_one_processs_model(tmp_path):
    differences = apart("tests.node.team", tmp_path)
    assert 0 < differences["Parallel"] < 1e-5
    assert differences["Cycled"] < 1e-5  # Its module checks that it gets half of each batch.


def test_a_job_runs_on_slurm_and_under_torchrun_and_outlives_a_cancelled_allocation(tmp_path):
    for program in ("slurmctld", "slurmd", "srun"):
        require(program, "install slurmctld, slurmd and slurm-client")
    found, everyone = apart("tests.node.cluster", tmp_path), ["site-0", "site-1", "site-2"]
    assert found["trained"][0] == found["trained"][2] == everyone
    assert found["accuracy"] > 0.8
    assert len(found["allocations"]) == 2 and not found["left"]
    # Two halves of a batch give the whole one's gradient, but for rounding.
    assert 0 < found["difference"] < 1e-4


async def test_a_launcher_may_print_and_is_ended_once_there_is_no_job(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "IDLE_SECONDS", 0.01)
    answer = frame(Result(encode(DataChecked(7)))).decode().strip()
    script = f"echo Welcome; read start; read request; echo {answer}; exec cat"
    worker = local.WorkerProcess(Start(config_for(tmp_path, ""), ""), ["sh", "-c", script])
    assert await worker.ask(CheckData(JOB, WorkloadSpec("a", "b", {}))) == DataChecked(7)
    process, looks = await worker.start(), []

    def is_idle():
        looks.append(psutil.pid_exists(process.pid))
        return len(looks) > 3

    async with running(worker.release_when(is_idle)):
        await asyncio.wait_for(process.wait(), 30)
    assert looks[:4] == [True] * 4
