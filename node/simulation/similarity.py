"""How alike the pooled and the hold-out's results are, over a round's leave-one-out tasks."""

import numpy as np
from scipy.spatial import distance

from fedjury.node.simulation.trace import TracedRound
from fedjury.protocol.codec import Value


class Similarity(Value, frozen=True):
    pearson: float | None
    """None if either side gives every task the same result."""
    distance: float
    cosine: float | None


def similarity(traced: TracedRound, metric: int) -> Similarity | None:
    """Over the average and the averages without one trainer. None if either side lacks them."""
    evidence, measure = traced.evidence, traced.evidence.metrics[metric]
    tallies = {
        place: tally
        for place, tally in enumerate(traced.holdout)
        if tally and evidence.tasks[place].kind in ("global", "loo")
    }
    results = traced.verdict.task_quality.get(measure.name)
    if len(tallies) < 3 or not results:
        return None
    pooled = np.array([results[place] for place in tallies])
    true = np.array([t.sums[metric] / t.examples / measure.scale for t in tallies.values()])
    varied = min(np.ptp(pooled), np.ptp(true)) > 1e-12
    return Similarity(
        float(np.corrcoef(pooled, true)[0, 1]) if varied else None,
        float(distance.euclidean(pooled, true)),
        1 - float(distance.cosine(pooled, true)) if pooled.any() and true.any() else None,
    )
