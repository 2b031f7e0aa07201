"""When a worker counts as hindered, and when it is replaced."""

import asyncio
import itertools
import math

import pytest

from fedjury.node.executors import local, watch
from fedjury.node.executors.frames import Result, Start, frame
from fedjury.protocol.codec import encode
from fedjury.protocol.job import WorkloadSpec
from fedjury.protocol.work import CheckData, DataChecked, Prepare, Prepared, Train
from fedjury.scripts.drills import moody
from tests.node.admin.homes import eventually
from tests.roles.sites import JOB, config_for, digit_files

GRACE = 30


class Scene:
    def __init__(self, *earlier):
        """`earlier` are the seconds that the same kind of request has taken."""
        self.now = 0
        self.watch = watch.Watch(lambda: self.now)
        self.watch.heard("working", False)
        for seconds in earlier:
            self.watch.asked("train")
            self.now += seconds
            self.watch.answered(failed=False)
        self.watch.asked("train")

    def seconds_to(self, condition):
        began = self.now
        for self.now in range(began, began + 10_000):
            if condition():
                return self.now - began
        return math.inf

    def seconds_to_excuse(self):
        return self.seconds_to(lambda: self.watch.hindrance(GRACE))

    def seconds_to_kill(self):
        self.watch.abandoned()
        return self.seconds_to(lambda: self.watch.seconds_left() <= 0)


def test_a_reload_of_300_seconds_is_announced_and_is_not_thrown_away():
    scene = Scene(2)
    scene.watch.heard("reading", False)
    assert scene.seconds_to_excuse() == GRACE + 1
    scene.watch.abandoned()
    scene.now = 302
    assert scene.watch.seconds_left() > 0
    scene.watch.heard("working", False)
    assert scene.seconds_to_kill() == 300


def test_a_place_in_a_queue_is_never_given_up():
    scene = Scene(2)
    scene.watch.started()
    assert scene.seconds_to_excuse() == GRACE + 1
    assert "queue" in scene.watch.hindrance(GRACE)
    assert scene.seconds_to_kill() == math.inf


@pytest.mark.parametrize(
    ("earlier", "idle", "seconds"),
    [
        ((), True, 11),
        ((), False, math.inf),
        ((2, 2), False, 21),
        ((600,), False, 6001),
        ((600,), True, 1201),
    ],
)
def test_a_hang_is_told_from_long_work(earlier, idle, seconds):
    scene = Scene(*earlier)
    scene.watch.heard("working", idle)
    assert scene.seconds_to_excuse() == seconds


def test_a_second_hang_is_announced_sooner():
    scene = Scene(2)
    scene.seconds_to_excuse()
    scene.watch.killed()
    scene.watch.asked("train")
    assert scene.seconds_to_excuse() == 5


def test_work_that_is_always_abandoned_is_at_last_let_end():
    scene, allowed = Scene(), []
    for _ in range(8):
        allowed.append(scene.seconds_to_kill())
        scene.watch.killed()
        scene.watch.asked("train")
    assert allowed[0] == 5
    assert all(later == 2 * earlier for earlier, later in itertools.pairwise(allowed))


async def test_a_real_worker_tells_of_its_reading_and_is_not_killed_in_it(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "ABANDONED_SECONDS", 0.1)
    (data,) = digit_files(tmp_path, 1)
    config = config_for(tmp_path, data, workloads={"moody": f"{moody.__file__}:Moody"})
    worker = local.WorkerProcess(Start(config, ""))
    try:
        prepared = await worker.ask(Prepare(WorkloadSpec("moody", "data", {}), 0))
        assert isinstance(prepared, Prepared)
        request, process = CheckData(JOB, prepared.workload), await worker.start()
        for trouble, sign in (("reading", "reading the data"), ("hang", "nor computes")):
            data.touch()
            (flag := data.with_suffix(f".{trouble}")).touch()
            asking = asyncio.create_task(
                worker.ask(Train(JOB, prepared.workload, 1, prepared.model, 0))
            )
            await eventually(lambda sign=sign: sign in worker.hindrance(0.3))
            asking.cancel()
            asking = asyncio.create_task(worker.ask(request))
            if trouble == "reading":
                await asyncio.sleep(1.5)
                flag.unlink()
            await asking
            assert (await worker.start() is process) == (trouble == "reading")
    finally:
        await worker.stop()


async def test_a_launcher_that_waits_in_a_queue_outlives_the_rounds_that_it_misses(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(watch, "ABANDONED_SECONDS", 0.01)
    answer = frame(Result(encode(DataChecked(7)))).decode().strip()
    script = f"""until [ -e {tmp_path}/granted ]; do sleep 0.05; done
        read start; while read request; do echo {answer}; done"""
    worker = local.WorkerProcess(Start(config_for(tmp_path, ""), ""), ["sh", "-c", script])
    request, queued = CheckData(JOB, WorkloadSpec("a", "b", {})), await worker.start()
    try:
        for _ in range(3):
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(worker.ask(request), 0.2)
        assert "queue" in worker.hindrance(0.3)
        (tmp_path / "granted").touch()
        assert await worker.ask(request) == DataChecked(7)
        assert await worker.start() is queued
    finally:
        await worker.stop()
