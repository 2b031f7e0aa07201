import os
import sys

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from fedjury.node.curves import curves, mlflow, tensorboard
from fedjury.node.harness import DIGITS, in_memory
from fedjury.node.runtime.tasks import running


async def test_tensorboard_reads_each_rounds_figures(tmp_path, five_sites):
    async with (
        in_memory(five_sites[:2]) as federation,
        running(curves(federation.nodes["site-1"], tensorboard(tmp_path))),
    ):
        history = await federation.run(rounds=2, privacy="open", settings=DIGITS)
        await federation.clock.sleep(1)  # Of virtual time.
    events = EventAccumulator(str(tmp_path / history.job.id.hex()[:12])).Reload()
    curve = {e.step: make_ndarray(e.tensor_proto).item() for e in events.Tensors("pooled/accuracy")}
    assert list(curve) == [0, 1, 2]
    assert [curve[1], curve[2]] == pytest.approx([past.accuracy for past in history.rounds])
    assert "site/loss" in events.Tags()["tensors"]


def test_mlflow_keeps_one_run_for_a_job_through_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ | {"MLFLOW_ALLOW_FILE_STORE": "true"})
    address = (tmp_path / "runs").as_uri()
    for step in range(2):
        mlflow(address, "site-1")("0a1b", [("pooled/accuracy", 0.5 + step / 4, step)])
    client = sys.modules["mlflow"].MlflowClient(address)
    (run,) = client.search_runs([client.get_experiment_by_name("fedjury").experiment_id])
    curve = client.get_metric_history(run.info.run_id, "pooled/accuracy")
    assert [(point.step, point.value) for point in curve] == [(0, 0.5), (1, 0.75)]
    assert sys.modules["mlflow.telemetry.utils"].is_telemetry_disabled()
