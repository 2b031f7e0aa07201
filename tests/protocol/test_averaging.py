import hashlib
import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedjury.protocol.aggregation.averaging import Adam, FirstMean, Krum, Mean, Median, distance
from fedjury.protocol.tensors import CHUNK, Layout, Tensor, in_memory, serialise, whole

quick = settings(derandomize=True, max_examples=60, deadline=None)


def model(values, dtype="F32", kind="parameter"):
    values = np.asarray(values)
    return in_memory(Layout([Tensor("w", dtype, values.shape, kind)]), {"w": values})


def result(rule, parts, base=None, name="w"):
    averaged = rule.average(base or parts[0][0], parts)
    return whole(averaged, averaged.layout.tensors[name])


@quick
@given(st.lists(st.tuples(st.floats(-1e6, 1e6, width=32), st.integers(1, 10**9)), min_size=1))
def test_mean_is_a_float64_sum_in_order_rounded_once(parts):
    total = 0.0
    for value, weight in parts:
        total += value * weight
    expected = np.float32(total / sum(weight for _, weight in parts))
    assert result(Mean(), [(model([value]), weight) for value, weight in parts]) == expected


@quick
@given(st.lists(st.tuples(st.integers(-(2**63), 2**63 - 1), st.integers(1, 5)), min_size=1))
def test_integers_take_the_nearest_integer_to_the_exact_mean(parts):
    exact = Fraction(sum(v * w for v, w in parts), sum(w for _, w in parts))
    models = [(model([value], "I64", "buffer"), weight) for value, weight in parts]
    assert result(FirstMean(), models).tolist() == [round(exact)]


def test_a_minority_cannot_move_a_buffer():
    parts = [
        (model([value], kind="buffer"), 1) for value in np.float32([1.0, 1.5, 2.0, -1e9, -1e9])
    ]
    assert result(Mean(), parts).tolist() == [1.0]
    assert result(Mean(), parts[:2]).tolist() == [1.25]


def test_booleans_take_the_weighted_majority():
    parts = [(model([1, 0, 1], "BOOL", "buffer"), 3), (model([0, 1, 1], "BOOL", "buffer"), 2)]
    assert result(Mean(), parts).tolist() == [1, 0, 1]


@pytest.mark.parametrize(
    ("dtype", "one", "next_up"), [("BF16", 0x3F80, 0x3F81), ("F16", 1.0, 1 + 2**-10)]
)
def test_half_precision_is_not_rounded_twice(dtype, one, next_up):
    # The mean is so little above the tie that float32 would round it onto the tie, and then down.
    parts = [(model([one], dtype), 2**30), (model([next_up], dtype), 2**30 + 1)]
    assert result(Mean(), parts).tolist() == [next_up]


def test_half_precision_does_not_overflow_on_the_way():
    assert result(Mean(), [(model([60000], "F16"), 1000)] * 3).tolist() == [60000]


def test_a_mask_of_infinities_survives():
    mask = model([-np.inf, np.finfo(float).min, 0], "F64", "buffer")
    assert result(Mean(), [(mask, 5), (mask, 7)]).tolist() == [-np.inf, np.finfo(float).min, 0]


def spread(site):
    return model(((np.arange(2 * CHUNK + 5) * (7919 + site)) % 1009 - 504) / 97)


def test_distance_is_euclidean():
    one, other = (whole(m, m.layout.tensors["w"]).tolist() for m in (spread(0), spread(1)))
    assert distance(spread(0), spread(1)) == pytest.approx(math.dist(one, other), rel=1e-12)
    assert distance(model([1], kind="buffer"), model([5], kind="buffer")) == 0


def test_released_rules_keep_their_bits():
    """Old jobs are audited with these. If a figure changes, the rule needs a new version."""
    parts = [(spread(site), 10 + site) for site in range(1, 5)]
    hashes = [
        hashlib.sha256(b"".join(serialise(rule.average(spread(0), parts)))).hexdigest()[:12]
        for rule in (Mean(), Adam(), Median(), Krum())
    ]
    assert (hashes, distance(spread(0), spread(1)).hex()) == (
        ["0e59097a0eba", "df14a3a2de64", "d3dfe8d050dc", "ed30cc81d9f2"],
        "0x1.80edfeb847559p+10",
    )


def test_server_adam_follows_torchs_adam():
    rule = Adam(learning_rate=0.05, beta1=0.9, beta2=0.99, epsilon=1e-3)
    reference = torch.nn.Parameter(torch.zeros(4))
    optimizer = torch.optim.Adam([reference], lr=0.05, betas=(0.9, 0.99), eps=1e-3)
    committed = model(np.zeros(4))
    for target in np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32):
        reference.grad = reference.detach() - torch.from_numpy(target)
        optimizer.step()
        lazy = rule.average(committed, [(model(target), 1)])
        committed = in_memory(lazy.layout, {t.name: whole(lazy, t) for t in lazy.layout})
    ours = whole(committed, committed.layout.tensors["w"])
    assert ours == pytest.approx(reference.detach().numpy(), abs=1e-6)


def test_server_adam_cannot_make_a_variance_negative():
    base, update = model([0.05], kind="buffer"), model([0.001], kind="buffer")
    assert result(Adam(learning_rate=10), [(update, 1)], base) == np.float32(0.001)


def test_median_and_krum_ignore_an_outlier():
    parts = [(model([value, -value]), 1) for value in (1.0, 900.0, 2.0, 2.5, 4.0)]
    assert result(Median(), parts).tolist() == [2.5, -2.5]
    assert result(Median(), parts[:4]).tolist() == [2.25, -2.25]
    assert result(Krum(), parts).tolist() == [2.0, -2.0]
    assert result(Krum(keep=2), parts).tolist() == [2.25, -2.25]
