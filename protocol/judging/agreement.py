"""Correlated Agreement: a tester scores for agreeing with peers on a task, beyond chance."""

import hashlib

import numpy as np

from fedjury.protocol.codec import encode
from fedjury.protocol.judging.arithmetic import Floats, Indices, uniforms

GRADES = 3


def grades(values: Floats) -> Indices:
    """Grade each tester's results as its lowest, middle or highest third. Ties share a grade."""
    ordered = np.sort(values, axis=1)
    twice_rank = np.array(
        [
            np.searchsorted(row, own, "left") + np.searchsorted(row, own, "right")
            for row, own in zip(ordered, values, strict=True)
        ]
    )
    return np.asarray(twice_rank * GRADES // (2 * values.shape[1]))


def correlated_agreement(signals: Indices, rewarded: Indices) -> Floats:
    """Each tester's exact mean, over all peers and tasks, of S(same task) - S(different tasks).

    `rewarded[a, b]` is S. It takes two testers and two tasks. All sums are of integers.
    """
    testers, tasks = signals.shape
    counts = np.array([np.bincount(column, minlength=len(rewarded)) for column in signals.T])
    # payoff[t, a] is what signal a earns against everybody's signal on task t.
    payoff = counts @ rewarded.T
    same = (payoff[np.arange(tasks), signals] - rewarded[signals, signals]).sum(axis=1)
    own = np.array([np.bincount(row, minlength=len(rewarded)) for row in signals])
    every = (own * (payoff.sum(axis=0) - own @ rewarded.T)).sum(axis=1)
    return np.asarray((same / tasks - (every - same) / (tasks * (tasks - 1))) / (testers - 1))


def banded(buckets: int, band: int) -> Indices:
    """S for signals that agree when at most `band` apart."""
    places = np.arange(buckets)
    return np.asarray(np.abs(places[:, None] - places) <= band, dtype=np.intp)


def learned(signals: Indices, buckets: int) -> Indices:
    """S where two testers give a pair of signals on one task more often than by chance."""
    counts = np.array([np.bincount(column, minlength=buckets) for column in signals.T])
    marginal = counts.sum(axis=0)
    pairs = counts.T @ counts - np.diag(marginal)
    # P(a, b) > P(a) P(b), with the denominators multiplied out.
    chance = np.outer(marginal, marginal) * (len(signals) - 1)
    return np.asarray(pairs * signals.size > chance, dtype=np.intp)


def sampled_agreement(signals: Indices, rewarded: Indices, peers: int, seed: bytes) -> Floats:
    """Each tester's total over tasks, as a mean over random peers and random pairs of other tasks.

    It takes two testers and three tasks.
    """
    testers, tasks = signals.shape
    peers = min(peers, testers - 1)
    shared = np.arange(tasks)
    totals = []
    for tester, own in enumerate(signals):
        stream = uniforms("peers", seed, tester)
        chosen: list[int] = []
        while len(chosen) < peers:
            peer = int(next(stream) * testers)
            if peer != tester and peer not in chosen:
                chosen.append(peer)
        theirs = signals[chosen]
        key = encode(("fedjury tasks", seed, tester))
        draws = np.frombuffer(hashlib.shake_128(key).digest(8 * peers * tasks), ">u4")
        first, second = draws.astype(np.intp).reshape(2, peers, tasks)
        # Two distinct offsets from the shared task, neither of them 0.
        first, second = 1 + first % (tasks - 1), 1 + second % (tasks - 2)
        second += second >= first
        apart = np.take_along_axis(theirs, (shared + second) % tasks, axis=1)
        scores = rewarded[own, theirs] - rewarded[own[(shared + first) % tasks], apart]
        totals.append(int(scores.sum()) / peers)
    return np.array(totals)
