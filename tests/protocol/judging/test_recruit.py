from collections import Counter

import numpy as np

from fedjury.protocol.evidence import Standing
from fedjury.protocol.judging import recruit
from fedjury.protocol.judging.memory import Memory
from fedjury.protocol.judging.published import PublishedRecruiter
from fedjury.protocol.judging.recruit import JuryRecruiter

POOL = [f"t{number:03}" for number in range(370)]


def knowing(excluded=(), **memory):
    return Standing(dict.fromkeys(excluded, "why"), memory=Memory(format=1, **memory).pack())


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


def test_the_chance_of_recruitment_follows_reputation_but_is_never_zero():
    pool = POOL[:200]
    reputations = dict.fromkeys(pool[:50], 0.0) | dict.fromkeys(pool[50:100], 0.5)
    standing = knowing(pool[:50], reputations=reputations, sizes=dict.fromkeys(pool, 1000))
    rounds = [JuryRecruiter().recruit(standing, pool, round, b"") for round in range(150)]
    groups = Counter(pool.index(name) // 50 for chosen in rounds for name in chosen)
    assert 0 < groups[0] < groups[3] / 10
    assert 0.45 < groups[1] / groups[3] < 0.6
    assert {sum(name >= pool[50] for name in chosen) for chosen in rounds} == {20}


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
