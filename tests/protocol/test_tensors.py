import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fedjury.protocol.errors import InvalidError
from fedjury.protocol.tensors import Layout, Tensor, in_memory, parse_header, rounded, serialise

LAYOUT = Layout(
    [
        Tensor("flag", "BOOL", (3,), "buffer"),
        Tensor("wéight", "BF16", (1, 2)),
        Tensor("count", "I64", (), "buffer"),
        Tensor("none", "F32", (0, 4), "frozen"),
    ],
    rest=bytes(range(32)),
)


def test_the_safetensors_library_reads_our_files():
    arrays = {"flag": [1, 0, 1], "wéight": [0x3F80, 0xC000], "count": 313, "none": []}
    loaded = safetensors.torch.load(b"".join(serialise(in_memory(LAYOUT, arrays))))
    assert {name: (values.dtype, values.tolist()) for name, values in loaded.items()} == {
        "flag": (torch.bool, [True, False, True]),
        "wéight": (torch.bfloat16, [[1.0, -2.0]]),
        "count": (torch.int64, 313),
        "none": (torch.float32, []),
    }


def test_a_header_reads_back_whatever_the_order_of_its_tensors():
    parsed = parse_header(Layout(reversed(list(LAYOUT)), LAYOUT.rest).header)
    assert (list(parsed), parsed.rest) == (list(LAYOUT), LAYOUT.rest)


def test_a_newer_format_is_refused():
    with pytest.raises(InvalidError, match="newer release"):
        parse_header(LAYOUT.header.replace(b'"fedjury":"1"', b'"fedjury":"2"'))


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.integers(0, len(LAYOUT.header)), st.integers(0, 3), st.binary(max_size=3))
def test_a_damaged_header_is_refused_or_is_canonical(at, cut, inserted):
    damaged = LAYOUT.header[:at] + inserted + LAYOUT.header[at + cut :]
    try:
        parsed = parse_header(damaged)
    except InvalidError:
        return
    assert Layout(list(parsed), parsed.rest).header == damaged


def test_bfloat16_rounding_of_float32_matches_torch():
    bits = np.random.default_rng(0).integers(0, 2**32, 100_000, dtype=np.uint32)
    ties = (bits & 0xFFFF0000) | 0x8000
    values = np.concatenate([bits, ties]).view(np.float32)
    values = values[~np.isnan(values)]
    expected = torch.from_numpy(values).bfloat16().view(torch.uint16).numpy()
    assert np.array_equal(rounded(values.astype(np.float64), "BF16"), expected)
