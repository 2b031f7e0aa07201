from itertools import permutations, product

import numpy as np
import pytest

from fedjury.protocol.judging import agreement

SIGNALS = np.random.default_rng(0).integers(6, size=(4, 5))


def by_definition(signals, rewarded, tester):
    tasks = range(signals.shape[1])
    scores = [
        np.mean([rewarded[signals[tester, p], peer[p]] for p in tasks])
        - np.mean([rewarded[signals[tester, q], peer[z]] for q, z in permutations(tasks, 2)])
        for peer in np.delete(signals, tester, axis=0)
    ]
    return np.mean(scores)


def test_the_exact_score_is_the_mean_over_all_peers_and_tasks():
    rewarded = agreement.banded(6, 1)
    expected = [by_definition(SIGNALS, rewarded, tester) for tester in range(4)]
    assert agreement.correlated_agreement(SIGNALS, rewarded) == pytest.approx(expected)


def test_the_sampled_total_is_the_exact_score_on_average():
    rewarded = agreement.banded(6, 1)
    totals = [agreement.sampled_agreement(SIGNALS, rewarded, 2, b"%d" % n) for n in range(600)]
    exact = agreement.correlated_agreement(SIGNALS, rewarded)
    assert np.mean(totals, axis=0) / 5 == pytest.approx(exact, abs=0.03)


def test_the_learned_matrix_rewards_pairs_that_are_commoner_than_chance():
    pairs = [(own[p], peer[p]) for own, peer in permutations(SIGNALS, 2) for p in range(5)]
    learned = agreement.learned(SIGNALS, 6)
    for a, b in product(range(6), repeat=2):
        delta = pairs.count((a, b)) / len(pairs) - np.mean(a == SIGNALS) * np.mean(b == SIGNALS)
        assert learned[a, b] == (delta > 1e-12)


def test_ranks_agree_whatever_the_level_and_a_constant_report_earns_nothing():
    rising = np.arange(30.0)
    grades = agreement.grades(np.array([rising, rising / 9 + 5, rising**2, rising * 0]))
    scores = agreement.correlated_agreement(grades, np.eye(3, dtype=int))
    assert scores[0] == scores[1] == scores[2] > 0.4
    assert scores[3] == pytest.approx(0)
