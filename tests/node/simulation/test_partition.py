import math

import numpy as np
import pytest
from PIL import Image

from fedjury.node.simulation.partition import partition_data
from fedjury.protocol.errors import FedjuryError
from tests.node.simulation.scenarios import scenario


def parts(partition):
    return [dict(np.load(path)) for path in partition.sites]


def labels(part):
    return np.concatenate([part["y"], part["y_test"]]).astype(int)


@pytest.fixture
def numbered(tmp_path):
    """20,000 examples of 10 classes, each of which is its own number."""
    path = tmp_path / "source.npz"
    np.savez(path, x=np.arange(20_000, dtype=np.float32)[:, None], y=np.arange(20_000) % 10)
    return str(path)


def test_each_example_goes_to_one_place_with_its_own_label(tmp_path, numbered):
    partition = partition_data(scenario(30, data={"source": numbered, "holdout": 0.1}), tmp_path)
    held, sites = np.load(partition.holdout), parts(partition)
    x = np.concatenate([held["x"], *(p[key] for p in sites for key in ("x", "x_test"))])[:, 0]
    y = np.concatenate([held["y"].astype(int), *map(labels, sites)])
    assert sorted(x) == list(range(20_000))
    assert (x % 10 == y).all()
    assert len(held["y"]) == 2000
    assert sum(len(part["y_test"]) for part in sites) == 3600


def test_sizes_and_mixes_spread_as_dirichlet_draws_do(tmp_path, numbered):
    data = {"source": numbered, "holdout": 0, "size_concentration": 9, "label_concentration": 0.3}
    counts = np.array(
        [
            np.bincount(labels(p), minlength=10)
            for p in parts(partition_data(scenario(150, data=data), tmp_path))
        ]
    )
    sizes = counts.sum(axis=1)
    assert sizes.std() / sizes.mean() == pytest.approx(1 / math.sqrt(9), rel=0.2)
    # A share's variance under Dirichlet(b) over k classes is (k - 1) / (k^2 (k b + 1)).
    assert (counts / sizes[:, None]).var() == pytest.approx(9 / (100 * 4), rel=0.2)


def test_infinite_concentrations_partition_evenly(tmp_path, numbered):
    even = {"size_concentration": math.inf, "label_concentration": math.inf}
    partition = partition_data(
        scenario(8, data={"source": numbered, "holdout": 0, **even}), tmp_path
    )
    assert all(abs(np.bincount(labels(part)) - 250).max() <= 2 for part in parts(partition))


@pytest.mark.parametrize("nothing_else", [False, True])
def test_a_sole_holder_has_all_of_its_class(tmp_path, nothing_else):
    holder = {"site": "site-2", "label": 7, "nothing_else": nothing_else}
    partition = partition_data(scenario(4, data={"sole_holders": [holder]}), tmp_path)
    held = [set(labels(part)) for part in parts(partition)]
    assert [7 in classes for classes in held] == [False, False, True, False]
    assert (held[2] == {7}) == nothing_else
    assert "7" in np.load(partition.holdout)["y"]


def test_a_patient_of_a_table_is_never_split(tmp_path):
    rows = [f"p{n // 4};{n // 4};{n % 4};{'ill' if n % 3 else 'well'}" for n in range(800)]
    (tmp_path / "t.csv").write_text("\n".join(["who;number;visit;state", *rows]))
    settings = {"label": "state", "patient": "who", "columns": ["number", "visit"]}
    plan = scenario(3, data={"source": str(tmp_path / "t.csv")}, job={"settings": settings})
    partition = partition_data(plan, tmp_path)
    places = [
        np.load(partition.holdout)["x"],
        *(p[k] for p in parts(partition) for k in ("x", "x_test")),
    ]
    assert sum(len(set(x[:, 0])) for x in places) == 200
    assert sum(map(len, places)) == 800


def test_class_folders_are_partitioned_with_their_names(tmp_path):
    for number in range(120):
        folder = tmp_path / "images" / ("dark", "light")[number // 60]
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), 2 * number).save(folder / f"{number}.png")
    partition = partition_data(scenario(2, data={"source": str(tmp_path / "images")}), tmp_path)
    for part in parts(partition):
        assert ((part["x"][:, 0, 0, 0] >= 120) == (part["y"] == "light")).all()
        assert len(part["y"])


@pytest.mark.parametrize(
    ("count", "data", "message"),
    [
        (3, {"source": "/no/such.npz"}, "nothing at /no/such.npz"),
        (2000, {}, "leave site-.* with none"),
        (100, {}, "lower `min_test_examples`"),
        (3, {"sole_holders": [{"site": "site-1", "label": "cat"}]}, "no class 'cat'"),
    ],
)
def test_data_that_cannot_be_partitioned_is_refused(tmp_path, count, data, message):
    with pytest.raises(FedjuryError, match=message):
        partition_data(scenario(count, data=data), tmp_path)
