import numpy as np
import pytest

from fedjury.protocol.evidence import Tally, Task
from fedjury.protocol.job import Metric
from fedjury.roles.attacks.reports import ATTACKS, AttackContext

METRICS = (Metric("accuracy", 1, 1, True), Metric("loss", 80, 10, False))
TASKS = (
    Task("base"),
    Task("global"),
    *(Task(kind, name) for kind in ("loo", "solo") for name in ("ally", "victim")),
    Task("probe", noise=1.0),
)
TRUTH = tuple(Tally(100, (correct, 1000)) for correct in (60, 70, 71, 69, 20, 50, 30))
CONTEXT = AttackContext(1, METRICS, TASKS, TRUTH, coalition=frozenset({"ally"}))


@pytest.mark.parametrize("name", ATTACKS)
def test_every_lie_is_within_the_bounds(name):
    report = ATTACKS[name](CONTEXT, np.random.default_rng(0))
    assert len(report) == len(TASKS)
    for tally in report:
        assert 0 <= tally.sums[0] <= tally.examples and 0 <= tally.sums[1] <= 80 * tally.examples


@pytest.mark.parametrize(
    ("name", "correct"),
    [
        ("constant", [70] * 7),
        ("inverted", [40, 30, 29, 31, 80, 50, 70]),
        ("inflated", [80, 90, 91, 89, 40, 70, 50]),
        ("inflated-off-probes", [80, 90, 91, 89, 40, 70, 30]),
        ("tenth", [600, 700, 710, 690, 200, 500, 300]),
        ("shield", [60, 70, 60, 69, 60, 50, 30]),
        ("frame", [60, 70, 71, 80, 20, 10, 30]),
    ],
)
def test_a_lie_is_what_its_name_says(name, correct):
    assert [tally.sums[0] for tally in ATTACKS[name](CONTEXT, np.random.default_rng(0))] == correct
