"""The parts of the benchmark that decide what it reports. Nothing here is timed."""

import json
import runpy
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
import torch

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Task
from fedjury.roles.workloads.classifier.networks import cnn
from fedjury.scripts.benchmarks.federation import run_fedjury
from fedjury.scripts.benchmarks.links import Line, host, network
from fedjury.scripts.benchmarks.meter import Meter, Sample, environment
from fedjury.scripts.benchmarks.portable.lenet import lenet
from fedjury.scripts.benchmarks.results import AbsentError, Figure, Measure, Target, markdown, take
from fedjury.scripts.benchmarks.runs import MB, Case, Run
from fedjury.scripts.benchmarks.scaling import expected_bytes, fetched
from fedjury.scripts.benchmarks.tester import check_agreement
from fedjury.scripts.benchmarks.traffic import received
from fedjury.scripts.benchmarks.uploads import measure
from tests.programs import require

BENCH = Path(__file__).parents[2] / "scripts/bench.py"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="nodes are metered through /proc")


@pytest.mark.parametrize(
    ("sense", "met"),
    [
        ("at most", [True, True, False]),
        ("under", [True, False, False]),
        ("at least", [False, True, True]),
    ],
)
def test_a_target_is_met_on_its_own_side_of_the_bound(sense, met):
    rows = [take(Measure("m", "s", Target(sense, 2), lambda v=v: Figure(v))) for v in (1, 2, 3)]
    assert [row.document()["met"] for row in rows] == met


def test_a_run_that_breaks_misses_its_target():
    def broken():
        raise FedjuryError("site-1 has stopped")

    row = take(Measure("m", "s", Target("under", 1), broken))
    assert (row.value, row.met, row.note) == (None, False, "failed: site-1 has stopped")


def test_what_is_absent_has_no_figure_and_says_why(tmp_path, monkeypatch, capsys):
    absent = ["--anvil", tmp_path / "none", "--fashion", tmp_path, "--flower-python", "none"]
    command = [BENCH, "--quick", "--json", "--only", "anvil", "lenet", *absent]
    monkeypatch.setattr(sys, "argv", [*map(str, command)])
    monkeypatch.setattr("signal.signal", lambda *_: None)  # The handler would outlive the test.
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(str(BENCH), run_name="__main__")
    assert not ended.value.code
    rows = json.loads(capsys.readouterr().out)
    assert len(rows) == 9
    assert {(row["value"], row["met"]) for row in rows} == {(None, None)}
    assert all("--anvil" in row["note"] for row in rows[:4])
    assert all(row["note"] for row in rows)


def test_a_cell_cannot_break_the_table():
    assert markdown(["a"], [["b|c\nd"]]) == "| a |\n| --- |\n| b\\|c d |"


def test_the_first_round_counts_for_memory_but_not_for_time():
    peaks = [{"a": 900, "b": 100}, *[{"a": 500, "b": 600}] * 2]
    samples = [
        Sample(*row, {}, p) for row, p in zip([(0, 0), (50, 90), (59, 108)], peaks, strict=True)
    ]
    run = Run([50, 51, 53, 59], samples, idle={"a": 800, "b": 50})
    assert (run.seconds, run.cpu_seconds) == (2, 6)
    assert (run.peak, run.peak_above_idle) == (900, 550)


@on_linux
async def test_the_meter_sees_a_grandchilds_brief_peak_and_a_nodes_bytes(tmp_path):
    require("ss", "install iproute2")
    child = "b'x' * 200_000_000; print('freed', flush=True); input()"
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        closing(Meter(tmp_path, environment(1))) as meter,
    ):
        port = server.getsockname()[1]
        parent = (
            "import socket, subprocess, sys;"
            f"link = socket.create_connection(('127.0.0.1', {port}));"
            "link.recv(5000, socket.MSG_WAITALL);"
            f"subprocess.run([sys.executable, '-c', {child!r}])"
        )
        meter.start("node", sys.executable, "-c", parent)
        with server.accept()[0] as link:
            link.sendall(bytes(5000))
            await meter.until(lambda: "freed" in meter.log("node").read_text())
            last = await meter.until_idle()
            assert meter.traffic([port])["node"][1] == 5000
    assert last.resident["node"] < 100 * MB < 200 * MB < last.peak["node"]


@on_linux
async def test_every_update_of_an_idle_job_crosses_the_network(tmp_path):
    require("ss", "install iproute2")
    run = await run_fedjury(Case(2, 3, dummy_bytes=4 * MB), tmp_path, [])
    received = [run.traffic[name][1] for name in ("site-0", "site-1")]
    assert [round(count / (4 * MB)) for count in received] == [3, 4]
    assert sum(received) / 2 == pytest.approx(expected_bytes(2, 3, run.model_bytes), rel=0.05)


@pytest.mark.parametrize(("sites", "panels", "models"), [(4, 1, 3), (10, 2, 5)])
async def test_a_site_receives_its_panels_updates_and_the_slices(tmp_path, sites, panels, models):
    assert await received(sites, MB, tmp_path) == pytest.approx([models] * sites, abs=0.15)
    assert fetched(sites, panels) == models


SINK = """
import socket
server = socket.create_server(("", 9))
print(flush=True)
links = [server.accept()[0] for _ in range(2)]
print(sum(len(link.makefile("rb").read()) for link in links))
"""


@on_linux
def test_a_nodes_line_is_shared_by_all_who_send_to_it():
    """A shaped link has a least time, which no load on the machine can undercut."""
    require("tc", "install iproute2")
    send = f"import socket; socket.create_connection(('{host(0)}', 9)).sendall(bytes(500_000))"
    with ExitStack() as stack:
        try:
            prefixes = stack.enter_context(network("abc", Line(8, 0.2)))
        except AbsentError as error:
            pytest.skip(str(error))

        def start(name, code):
            command = [*prefixes[name], sys.executable, "-c", code]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            return process

        (sink := start("a", SINK)).stdout.readline()
        began = time.monotonic()
        for name in "bc":
            start(name, send)
        assert int(sink.stdout.readline()) == 1_000_000
        assert time.monotonic() - began > 1 + 0.2


@pytest.mark.parametrize("tuned", [False, True])
def test_flower_trains_the_same_network(tuned):
    torch.manual_seed(0)
    ours, theirs, x = cnn((1, 28, 28), 10), lenet(tuned), torch.randn(4, 1, 28, 28)
    theirs.load_state_dict(dict(zip(theirs.state_dict(), ours.state_dict().values(), strict=True)))
    with torch.no_grad():
        torch.testing.assert_close(theirs(x), ours(x))


def test_loops_that_find_other_results_are_not_compared():
    tasks = (Task("global"), Task("probe"))
    check_agreement(tasks, 1000, {"ours": [700, 100], "plain": [701, 300]})
    with pytest.raises(FedjuryError, match="disagree on a global task"):
        check_agreement(tasks, 1000, {"ours": [700, 100], "plain": [650, 100]})


async def test_the_four_ledger_tests_run_on_the_embedded_chain():
    assert [len(times) for times in (await measure(None, tries=2)).values()] == [2, 2, 2, 2]
