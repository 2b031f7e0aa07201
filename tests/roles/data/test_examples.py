import tracemalloc

import numpy as np
import pytest

from fedjury.protocol.errors import FedjuryError
from fedjury.roles.data import examples
from fedjury.roles.data.arrays import read_arrays
from fedjury.roles.data.examples import Example, gather
from fedjury.roles.data.problems import DataError


def sides(tmp_path, items):
    data = gather(items, tmp_path, tmp_path, 0.2, 0.1)
    return [
        data.x[indexes].tolist()
        for indexes in map(data.unseen, (data.train, data.test, data.final))
    ]


def test_the_split_is_stable_as_data_is_added_or_reordered(tmp_path):
    few = sides(tmp_path, [Example(n, 0) for n in range(1000)])
    assert [len(side) for side in few] == pytest.approx([700, 200, 100], abs=40)
    assert sides(tmp_path, [Example(n, 0) for n in reversed(range(1000))]) == few
    more = sides(tmp_path, [Example(n, 0) for n in range(1500)])
    assert [[n for n in side if n < 1000] for side in more] == few


def test_duplicates_stay_together_whatever_their_labels(tmp_path):
    train, test, final = map(set, sides(tmp_path, [Example(n // 3, n % 3) for n in range(900)]))
    assert len(train) + len(test) + len(final) == 300


def test_a_patients_rows_stay_together(tmp_path):
    split = sides(tmp_path, [Example(n, 0, group=f"p{n // 5}") for n in range(1000)])
    assert sum(len({n // 5 for n in side}) for side in split) == 200
    assert all(split)


def test_a_duplicate_under_another_patient_is_not_tested_on(tmp_path):
    rows = [Example(n, 0, group=f"p{n}") for n in range(500)]
    train, test, final = sides(tmp_path, rows + [Example(n, 0, group=f"q{n}") for n in range(60)])
    assert test
    assert not set(train) & set(test + final)


def test_patients_with_equal_coarse_values_are_still_tested_on(tmp_path):
    _, test, _ = sides(tmp_path, [Example(n % 4, 0, group=f"p{n}") for n in range(500)])
    assert len(test) > 70


def test_an_image_that_is_trained_on_is_never_tested_on(tmp_path):
    rows = [Example([[n // 2]], 0, test=bool(n % 2)) for n in range(100)]
    assert sides(tmp_path, rows)[1:] == [[], []]


def test_examples_of_another_shape_are_named(tmp_path):
    with pytest.raises(DataError, match=r"example 2: it is int64\[3\] but"):
        sides(tmp_path, [Example([1, 2], 0), Example([1, 2, 3], 0)])


def test_data_larger_than_memory_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(examples, "IN_MEMORY", 1 << 20)
    x = np.arange(600, dtype=np.float32)[:, None].repeat(30_000, axis=1)
    np.savez(tmp_path / "big.npz", x=x, y=np.zeros(600))
    tracemalloc.start()
    try:
        found = (example._replace(y=0) for example in read_arrays(tmp_path / "big.npz"))
        data = gather(found, tmp_path, tmp_path / "scratch", 0.2)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < x.nbytes / 4
    assert np.array_equal(data.x, x)
    assert list((tmp_path / "scratch").iterdir()) == []


def test_arrays_may_be_compressed_in_fortran_order_and_channels_last(tmp_path):
    x = np.random.default_rng(0).integers(0, 255, (4, 8, 6, 3), dtype=np.uint8)
    np.savez_compressed(tmp_path / "a.npz", x=np.asfortranarray(x), y=[[b"cat"], [b"dog"]] * 2)
    found = list(read_arrays(tmp_path / "a.npz"))
    assert np.array_equal([example.x for example in found], x.transpose(0, 3, 1, 2))
    assert [example.y for example in found] == ["cat", "dog", "cat", "dog"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": [1], "y": [1]}, "not x and y"),
        ({"x": [1, 2], "y": [1]}, "y is shorter"),
        ({"x": [1], "y": [1, 2]}, "y is longer"),
        ({"x": [1], "y": np.array([{}])}, "y is not an array of numbers or text"),
        ({"x": [1], "y": [1], "x_test": [1]}, "not x_test and y_test"),
    ],
)
def test_unfit_arrays_are_named(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(FedjuryError, match=message):
        list(read_arrays(tmp_path / "a.npz"))
