"""Correlated Agreement on each tester's own ranking of the tasks."""

import numpy as np

from fedjury.protocol.judging.arithmetic import Floats, Indices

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


def rank_agreement(values: Floats) -> Floats:
    """About 2/3 where all rank the tasks alike, and 0 for a report that ignores the models."""
    return correlated_agreement(grades(values), np.eye(GRADES, dtype=np.intp))
