import sys

import numpy as np

from fedjury.node.cli import progress as cli
from fedjury.node.executors.frames import Start
from fedjury.node.executors.local import WorkerProcess
from fedjury.protocol.job import WorkloadSpec
from fedjury.protocol.work import Prepare, Train
from fedjury.roles import progress
from tests.roles.sites import JOB, config_for


def heard(monkeypatch):
    lines = []
    for name in ("handlers", "propagate", "level"):
        monkeypatch.setattr(progress.log, name, getattr(progress.log, name))
    progress.send_to(lines.append)
    return lines


def test_only_a_long_loop_says_how_far_it_is(monkeypatch):
    lines, clock = heard(monkeypatch), iter(range(0, 100, 4))
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock))
    assert "".join(progress.counted("ab", "letter")) == "ab"
    assert "".join(progress.counted("abcdefg", "letter")) == "abcdefg"
    assert lines == ["letter 3 of 7", "letter 6 of 7"]


def test_without_a_terminal_each_stage_gets_a_line_and_a_long_one_more(monkeypatch, capsys):
    said = {"reading": 0, "job a: round 1": 1, "job a: round 2": 2, "job a: round 3": 20}
    with cli.progress_line() as show:
        for line, seconds in said.items():
            monkeypatch.setattr(cli.time, "monotonic", lambda now=seconds: now)
            show(line)
    assert capsys.readouterr() == ("", "reading\njob a: round 1\njob a: round 3\n")


async def test_a_workers_progress_reaches_its_daemon(tmp_path, monkeypatch):
    lines = heard(monkeypatch)
    np.savez(tmp_path / "d.npz", x=np.random.default_rng(0).random((60, 2)), y=np.arange(60) % 2)
    hasty = "import fedjury.roles.progress as p, fedjury.node.executors.__main__ as w;"
    hasty += "p.SECONDS = 0; w.main()"
    start = Start(config_for(tmp_path, tmp_path / "d.npz"), "")
    worker = WorkerProcess(start, [sys.executable, "-c", hasty])
    try:
        made = await worker.ask(Prepare(WorkloadSpec("classifier", "data", {"epochs": 2}), 0))
        await worker.ask(Train(JOB, made.workload, 4, made.model, 0))
    finally:
        await worker.stop()
    assert [line for line in lines if "epoch" in line] == [
        "round 4: epoch 1 of 2",
        "round 4: epoch 2 of 2",
    ]
