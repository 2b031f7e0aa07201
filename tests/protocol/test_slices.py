from fractions import Fraction

import numpy as np
import pytest

from fedjury.protocol.aggregation import slices
from fedjury.protocol.aggregation.averaging import Mean
from fedjury.protocol.tensors import CHUNK, Layout, Tensor, in_memory, rounded, serialise, whole

LAYOUT = Layout(
    [
        Tensor("long", "F32", (2, CHUNK + 3)),
        Tensor("0:odd name", "F64", (7,)),
        Tensor("half", "BF16", (5,)),
        Tensor("scalar", "F32", ()),
        Tensor("empty", "F32", (0, 3)),
        Tensor("running mean", "F32", (4,), "buffer"),
        Tensor("count", "I64", (), "buffer"),
    ]
)


def update(seed, **fixed):
    random = np.random.default_rng(seed)
    arrays = {t.name: rounded(100 * random.normal(size=t.size), t.dtype) for t in LAYOUT}
    return in_memory(LAYOUT, arrays | fixed)


def panels_of(*sizes):
    seeds = iter(range(100))
    return [[(update(seed := next(seeds)), 1 + seed * seed) for _ in range(n)] for n in sizes]


def in_steps(panels, count):
    merged = [
        slices.merged([(slices.panel_slice(p, index, count), [w for _, w in p]) for p in panels])
        for index in range(count)
    ]
    return slices.joined(LAYOUT, merged)


@pytest.mark.parametrize("count", [2, 3, 11])
@pytest.mark.parametrize("sizes", [(5, 5), (1, 4, 2), (1, 1), (3,)])
def test_the_number_of_slices_changes_no_bit(sizes, count):
    panels = panels_of(*sizes)
    at_once = b"".join(serialise(slices.by_panels(panels)))
    assert b"".join(serialise(in_steps(panels, count))) == at_once


def test_parameters_are_the_weighted_mean_of_all_the_updates():
    panels, tensor = panels_of(1, 4, 2), LAYOUT.tensors["0:odd name"]
    parts = [part for panel in panels for part in panel]
    exact = sum(np.array([*map(Fraction, whole(m, tensor))]) * weight for m, weight in parts)
    exact /= sum(weight for _, weight in parts)
    np.testing.assert_allclose(whole(in_steps(panels, 3), tensor), exact.astype(float), rtol=1e-13)


@pytest.mark.parametrize("sizes", [(5, 5), (1, 1)])
def test_a_panel_of_cheats_cannot_move_a_buffer(sizes):
    panels = panels_of(*sizes)
    for place in range(sizes[0] - 1):
        panels[0][place] = update(place, **{"running mean": [1e9] * 4, "count": 2**60}), 1000
    flat = Mean().average(panels[0][0][0], [part for panel in panels for part in panel])
    for tensor in (t for t in LAYOUT if t.kind == "buffer"):
        found = whole(in_steps(panels, 2), tensor)
        assert found.tolist() == whole(flat, tensor).tolist()
        assert np.abs(found).max() < 1000
