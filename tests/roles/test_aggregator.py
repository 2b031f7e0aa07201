import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from blake3 import blake3

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Rule
from fedjury.protocol.tensors import Layout, Tensor, in_memory
from fedjury.roles.aggregator import aggregate, aggregate_digest, inspect, update_bytes
from fedjury.roles.storage.models import Hasher, ModelStore

MEAN = Rule("mean", 1)
GOOD = {"weight": ("F32", [0.0, 0.0], "parameter"), "count": ("I64", [7], "buffer")}


@pytest.fixture
def models(tmp_path):
    return ModelStore(tmp_path)


def put(models, **changes):
    tensors = {name: entry for name, entry in (GOOD | changes).items() if entry}
    layout = Layout(Tensor(name, d, np.shape(v), kind) for name, (d, v, kind) in tensors.items())
    return models.put(in_memory(layout, {name: entry[1] for name, entry in tensors.items()}))


def test_a_good_update_gives_its_step(models):
    update = put(models, weight=("F32", [3, -4], "parameter"), count=("I64", [99], "buffer"))
    inspection = inspect(models, put(models), update)
    assert (inspection.refusal, inspection.step) == ("", 5.0)
    assert blake3(models.path(update).read_bytes()).digest() == update
    assert update_bytes(models, put(models)) == models.path(update).stat().st_size


@pytest.mark.parametrize(
    ("changes", "refusal"),
    [
        ({"weight": None}, 'tensor "weight" is missing'),
        ({"\x1b": GOOD["count"]}, 'tensor "\\u001b" is not one of the shared tensors'),
        ({"weight": ("F16", [0, 0], "parameter")}, "has the dtype F16 instead of F32"),
        ({"weight": ("F32", [[0, 0]], "parameter")}, "has the shape [1, 2] instead of [2]"),
        ({"weight": ("F32", [0, 0], "buffer")}, "has the kind buffer instead of parameter"),
        ({"weight": ("F32", [0, np.nan], "parameter")}, 'tensor "weight" holds NaN or infinity'),
        ({"weight": ("F32", [-np.inf, 0], "parameter")}, 'tensor "weight" holds NaN or infinity'),
        ({"weight": ("F32", [0, 3e38], "parameter")}, 'tensor "weight" moves by more than 1e+06'),
        ({"count": ("I64", [-(2**63)], "buffer")}, 'tensor "count" moves by more than 1e+12'),
    ],
)
def test_a_malformed_update_is_refused_by_name(models, changes, refusal):
    assert inspect(models, put(models), put(models, **changes)).refusal.endswith(refusal)


@pytest.mark.parametrize(
    "damage",
    [
        lambda good: b"",
        lambda good: good[:5],
        lambda good: good[:-1],
        lambda good: good + b"\0",
        lambda good: b"\xff" * 64,
        lambda good: (10**6).to_bytes(8, "little") + b'{"a":' * 200_000,
        lambda good: good.replace(b'"F32"', b'"F99"'),
        lambda good: good.replace(b"weight", b"\\ud800"),
    ],
)
def test_a_damaged_file_is_refused(models, damage):
    base = put(models)
    content = damage(models.path(base).read_bytes())
    models.path(name := Hasher(content).digest()).write_bytes(content)
    assert inspect(models, base, name).refusal


def test_an_absent_update_is_not_blamed_on_its_author(models):
    with pytest.raises(FedjuryError, match="is not in"):
        inspect(models, put(models), b"x" * 32)


def test_with_no_examples_anywhere_the_model_stays(models):
    base, update = put(models), put(models, weight=("F32", [1, 1], "parameter"))
    assert aggregate(models, MEAN, base, []) == base
    assert aggregate(models, MEAN, base, [(update, 0)]) == base


def test_adams_state_is_in_the_global_model_and_not_in_updates(models):
    adam, update = Rule("adam", 1), put(models, weight=("F32", [1, 1], "parameter"))
    first = aggregate(models, adam, put(models), [(update, 1)])
    assert any(tensor.kind == "state" for tensor in models.open(first).layout)
    assert not inspect(models, first, update).refusal
    assert inspect(models, first, first).refusal
    second = aggregate_digest(models, adam, first, [(update, 1)])
    assert not models.has(second)
    assert aggregate(models, adam, first, [(update, 1)]) == second


def test_memory_is_far_below_one_model_however_many_updates(models):
    update = put(models, weight=("F32", np.ones(4 << 20, np.float32), "parameter"))
    tracemalloc.start()
    try:
        inspect(models, update, update)
        aggregate(models, MEAN, update, [(update, 1)] * 10)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < models.path(update).stat().st_size / 4


def test_a_failed_write_leaves_nothing(models):
    broken = in_memory(Layout([Tensor("w", "F32", (2,))]), {"w": [0, 0]})
    broken.read = lambda *_: (_ for _ in ()).throw(OSError(28, "No space left on device"))
    with pytest.raises(FedjuryError, match="No space left"):
        models.put(broken)
    assert list(models.folder.iterdir()) == []


def test_what_the_daemon_uses_needs_no_torch():
    names = """aggregator adversary runtime.config deployment.monitor deployment.export
        data.versions workloads.classifier.summary workloads.classifier.demo_split"""
    imports = "; ".join(f"import fedjury.roles.{name}" for name in names.split())
    code = f"{imports}; import sys; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
