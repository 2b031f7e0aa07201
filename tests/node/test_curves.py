import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from fedjury.node.curves import curves
from fedjury.node.harness import DIGITS, in_memory
from fedjury.node.runtime.tasks import running


async def test_tensorboard_reads_each_rounds_figures(tmp_path, five_sites):
    async with (
        in_memory(five_sites[:2]) as federation,
        running(curves(federation.nodes["site-1"], tmp_path)),
    ):
        history = await federation.run(rounds=2, privacy="open", settings=DIGITS)
        await federation.clock.sleep(1)  # Of virtual time.
    events = EventAccumulator(str(tmp_path / history.job.id.hex()[:12])).Reload()
    curve = {e.step: make_ndarray(e.tensor_proto).item() for e in events.Tensors("pooled/accuracy")}
    assert list(curve) == [0, 1, 2]
    assert [curve[1], curve[2]] == pytest.approx([past.accuracy for past in history.rounds])
    assert "site/loss" in events.Tags()["tensors"]
