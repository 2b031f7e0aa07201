from fractions import Fraction

import numpy as np
import pytest
from scipy.stats import hypergeom

from fedjury.protocol.evidence import Standing
from fedjury.protocol.judging import recruit
from fedjury.protocol.judging.memory import Memory
from fedjury.protocol.judging.published import PublishedRecruiter
from fedjury.protocol.judging.recruit import JuryRecruiter

POOL = [f"t{number:03}" for number in range(370)]


def knowing(excluded=(), **memory):
    return Standing(dict.fromkeys(excluded, "why"), memory=Memory(format=2, **memory).pack())


def test_the_papers_inputs_need_190_testers():
    assert recruit.testers_needed(27.212, 8.522, 5000, 0.1, 370) == 190


def test_a_pool_that_is_too_small_is_taken_whole():
    assert recruit.testers_needed(27.212, 8.522, 5000, 0.1, 100) == 100
    assert JuryRecruiter().recruit(Standing(), POOL[:20], 1, b"") == tuple(POOL[:20])


def test_recruits_fall_short_no_more_often_than_the_risk():
    rng = np.random.default_rng(0)
    short = 0
    for trial in range(200):
        sizes = dict(
            zip(POOL, rng.normal(27.2, 8.5, 370).clip(1).astype(int).tolist(), strict=True)
        )
        explored = JuryRecruiter().recruit(Standing(), POOL, 1, b"%d" % trial)
        standing = knowing(sizes={name: sizes[name] for name in explored})
        chosen = JuryRecruiter().recruit(standing, POOL, 2, b"%d" % trial)
        assert len(chosen) < 260
        short += sum(sizes[name] for name in chosen) < 5000
    assert short <= 20


@pytest.mark.parametrize("pool", [21, 40, 100, 370, 2000])
@pytest.mark.parametrize(("tolerable", "chance"), [(0.5, 0.01), (0.5, 1e-6), (0.4, 0.05)])
def test_a_safe_sample_is_the_first_that_keeps_the_chance(pool, tolerable, chance):
    dishonest, sizes = (pool - 1) // 3, np.arange(1, pool + 1)
    tails = hypergeom.sf(np.ceil(tolerable * sizes) - 1, pool, dishonest, sizes)
    least = sizes[(tails <= chance) & (sizes >= 20)].min()
    assert recruit.safe_sample(pool, dishonest, tolerable, Fraction(chance), 20) == least


def test_cheats_who_claim_to_be_large_and_choose_among_seeds_rarely_get_half_a_panel():
    pool, cheats = POOL[:100], set(POOL[:33])
    standing = knowing(sizes=dict.fromkeys(pool, 10**6))
    rule = JuryRecruiter(least=1, chance=0.1, withholders=2)
    panels = [rule.recruit(standing, pool, 1, b"%d" % seed) for seed in range(1200)]
    packed = np.array([2 * len(cheats.intersection(panel)) >= len(panel) for panel in panels])
    assert 0 < packed.reshape(-1, 4).any(axis=1).mean() <= 0.1


def test_excluded_testers_are_drawn_in_addition():
    standing = knowing(POOL[:100], sizes=dict.fromkeys(POOL, 1000))
    panels = [JuryRecruiter().recruit(standing, POOL, round, b"") for round in range(20)]
    assert len({sum(name >= POOL[100] for name in panel) for panel in panels}) == 1
    assert all(panel[0] < POOL[100] for panel in panels)


def test_anyone_can_recompute_the_choice_from_the_seed():
    first, again, other = (
        JuryRecruiter().recruit(Standing(), POOL, 1, s) for s in (b"a", b"a", b"b")
    )
    assert first == again == tuple(sorted(first)) != other


def test_the_published_rule_explores_and_then_exploits():
    standing = knowing(sizes={name: 20 + 14 * (n % 2) for n, name in enumerate(POOL)})
    counts = [len(PublishedRecruiter().recruit(standing, POOL, r, b"")) for r in range(1, 28)]
    assert max(counts[:25]) <= 40 and len(set(counts[:25])) > 10
    # 189 * 27 - 1.2816 * 7.01 * sqrt(189) is 4979.5, and with 190 it is 5006.2.
    assert counts[25:] == [190, 190]
