from collections import Counter

import pytest
from msgspec.structs import replace
from scipy.stats import hypergeom

from fedjury.protocol.panels import draw_panels
from fedjury.protocol.submission import tolerance
from tests.protocol.test_submission import job_of


def drawn(sites, present=None, rounds=10, seed=b""):
    job = replace(job_of(sites), panels=True, rounds=rounds)
    return draw_panels(job, job.members("trainer")[:present], seed)


@pytest.mark.parametrize(
    ("sites", "present", "rounds", "sizes"),
    [
        (10, 10, 10, [5, 5]),
        (10, 9, 10, []),
        (20, 20, 10, [7, 7, 6]),
        (20, 20, 100, [10, 10]),
        (20, 14, 10, [7, 7]),
        (20, 13, 10, []),
        (50, 50, 100, [10] * 5),
    ],
)
def test_panels_grow_with_the_sites_and_the_rounds(sites, present, rounds, sizes):
    panels = drawn(sites, present, rounds)
    assert [len(panel) for panel in panels] == sizes
    assert len({site for panel in panels for site in panel}) == sum(sizes)


@pytest.mark.parametrize("rounds", [1, 30, 10**6])
def test_a_panel_of_nothing_but_cheats_comes_in_under_one_job_of_a_thousand(rounds):
    for sites in range(10, 120, 3):
        cheats = (sites - 1) // 3
        for present in (sites, sites - cheats):
            sizes = [len(panel) for panel in drawn(sites, present, rounds)]
            assert rounds * sum(hypergeom.pmf(n, present, cheats, n) for n in sizes) <= 0.001


def test_any_two_sites_meet_equally_often():
    draws = (drawn(10, seed=bytes(number)) for number in range(900))
    met = Counter(site for panels in draws for p in panels if "site-0" in p for site in p)
    assert met.pop("site-0") == 900
    assert len(met) == 9 and all(340 < count < 460 for count in met.values())


def test_those_who_approve_a_job_are_told_of_its_panels():
    assert "among 3 panels" in tolerance(replace(job_of(20), panels=True), "")
    assert "panel" not in tolerance(job_of(20), "")
