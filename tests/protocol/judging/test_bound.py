import random

import pytest

from fedjury.protocol.evidence import Candidate
from fedjury.protocol.job import Participant
from fedjury.protocol.judging.bound import bounded_weights, tolerated


def roster(count, **approved):
    return [Participant(f"s{n}", ("trainer",), approved.get(f"s{n}", 0)) for n in range(count)]


def weigh(*updates, members=None, **approved):
    candidates = [Candidate(f"s{n}", *update) for n, update in enumerate(updates)]
    return list(bounded_weights(candidates, roster(members or len(updates), **approved)).values())


@pytest.mark.parametrize(
    ("members", "present", "expected"),
    [(1, 1, 0), (2, 2, 0), (3, 3, 1), (3, 2, 1), (3, 1, 0), (6, 6, 1), (7, 7, 2), (20, 20, 6)],
)
def test_under_a_third_are_tolerated_but_one_of_three(members, present, expected):
    assert tolerated(roster(members), "trainer", present) == expected


def test_no_cheat_pulls_harder_than_the_strongest_honest_site():
    chance = random.Random(0)
    for _ in range(200):
        count = chance.randint(3, 20)
        cheats = max(count - 1, 3) // 3
        true = [(chance.randint(10, 900), chance.uniform(0.5, 2)) for _ in range(count - cheats)]
        false = [(10 ** chance.randint(0, 12), 10 ** chance.uniform(-1, 9)) for _ in range(cheats)]
        strongest = max(size * step for size, step in true)
        for weight, (_, step) in zip(weigh(*false, *true), false, strict=False):
            assert weight * step <= strongest + step / 2
            assert weight <= max(size for size, _ in true)


def test_a_small_sites_long_step_does_not_license_a_large_sites():
    assert weigh((600, 5.0), (200, 2.0), (30, 6.0), (100, 2.0)) == [80, 200, 30, 100]


def test_an_approved_size_counts_in_full_unless_the_step_is_long():
    small = [(100, 1.0)] * 3
    assert weigh((9000, 1.0), *small) == [100] * 4
    assert weigh((9000, 1.0), *small, s0=5000)[0] == 5000
    assert weigh((9000, 4.0), *small, s0=5000)[0] == 1250


def test_an_idle_update_has_no_weight_unless_nothing_trains():
    assert weigh((100, 0.001), (100, 1.0), (100, 1.0)) == [0, 100, 100]
    assert weigh((100, 0.0), (100, 0.0), (100, 0.0)) == [100] * 3
