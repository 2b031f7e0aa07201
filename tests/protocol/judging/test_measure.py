from itertools import combinations

import numpy as np
import pytest

from fedjury.protocol.evidence import Details, Evidence, ReportCosts, Standing, Tally, Task
from fedjury.protocol.job import Participant
from fedjury.protocol.judging.jury import Jury
from fedjury.roles.metrics import spreads
from tests.protocol.judging.court import METRICS


def verdict_on(tallies, costs=None, roster=()):
    evidence = Evidence(
        round=1,
        seed=b"",
        roster=roster,
        metrics=METRICS,
        candidates=(),
        tasks=(Task("base"),),
        reports={f"s{n}": (tally,) for n, tally in enumerate(tallies)},
        costs=costs,
    )
    return Jury().judge(Standing(), evidence)[1]


def test_the_figure_is_the_plain_pool_and_the_worst_site_stays_in_it():
    results = [(300, 270), (280, 250), (900, 820), (40, 4), (100, 88), (20, 20), (75, 60)]
    verdict = verdict_on([Tally(examples, (right, 0)) for examples, right in results])
    assert verdict.quality["accuracy"].value == pytest.approx(1512 / 1715, abs=1e-12)
    assert verdict.site_quality["s3"]["accuracy"] == 0.1
    pools = [np.sum(kept, axis=0) for size in (5, 6) for kept in combinations(results, size)]
    shares = [right / examples for examples, right in pools]
    assert verdict.quality_range["accuracy"] == pytest.approx((min(shares), max(shares)))


def test_a_tester_counts_up_to_its_approved_size_and_is_told():
    roster = (Participant("s0", ("tester",), test_size=100),)
    verdict = verdict_on([Tally(10**9, (10**9, 0)), Tally(100, (50, 0))], roster=roster)
    assert verdict.quality["accuracy"].value == 0.75
    assert list(verdict.capped_testers) == ["s0"]


@pytest.mark.parametrize("rows_each", [1, 5])
def test_intervals_cover_95_percent_with_few_patients_and_skewed_losses(rows_each):
    random, covered = np.random.default_rng(rows_each), []
    for _ in range(1000):
        tallies = []
        for size in (20, 24, 30):
            own = [random.random(size) < 0.8, np.rint(1024 * random.gamma(0.7, 0.8, size))]
            values, patients = np.repeat(own, rows_each, axis=1), np.arange(size).repeat(rows_each)
            sums = tuple(values.sum(axis=1).astype(int).tolist())
            tallies.append(
                Tally(size * rows_each, sums, Details(spreads=spreads(values, patients)))
            )
        accuracy, loss = verdict_on(tallies).quality.values()
        covered.append((accuracy.low <= 0.8 <= accuracy.high, loss.low <= 0.56 <= loss.high))
    assert np.mean(covered, axis=0) == pytest.approx(0.95, abs=0.02)


def test_a_private_interval_includes_the_noise():
    random, costs, covered = np.random.default_rng(0), ReportCosts(0.1), []
    for _ in range(1000):
        tallies = []
        for size in (60, 100, 150):
            true = np.array([size, 2 * random.binomial(size, 0.8) - size])
            count, centred = true + random.normal(0, (3 / costs.figure) ** 0.5, 2)
            tallies.append(Tally(round(count), (round((centred + round(count)) / 2), 0)))
        accuracy = verdict_on(tallies, costs).quality["accuracy"]
        covered.append(accuracy.low <= 0.8 <= accuracy.high)
    assert np.mean(covered) == pytest.approx(0.95, abs=0.02)


def test_a_private_report_far_past_its_bounds_counts_for_little_more_than_its_size():
    tallies = [Tally(200, (160, 0))] * 6 + [Tally(200, (10**9, 0))]
    assert 0.8 < verdict_on(tallies, ReportCosts(0.1)).quality["accuracy"].value < 0.87
