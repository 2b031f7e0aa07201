"""How alike the pooled and the hold-out's results are, over a round's leave-one-out tasks."""

import numpy as np

from fedjury.node.simulation.trace import Played
from fedjury.protocol.codec import Value


class Similarity(Value, frozen=True):
    pearson: float | None
    """None if either side gives every task the same result."""
    distance: float
    cosine: float | None


def likeness(played: Played, metric: int) -> Similarity | None:
    """Over the average and the averages without one trainer. None if either side lacks them."""
    evidence, measure = played.evidence, played.evidence.metrics[metric]
    tallies = {
        place: tally
        for place, tally in enumerate(played.holdout)
        if tally and evidence.tasks[place].kind in ("global", "loo")
    }
    results = played.verdict.task_quality.get(measure.name)
    if len(tallies) < 3 or not results:
        return None
    pooled = np.array([results[place] for place in tallies])
    true = np.array([t.sums[metric] / t.examples / measure.scale for t in tallies.values()])
    varied = min(np.ptp(pooled), np.ptp(true)) > 1e-12
    return Similarity(
        _cosine(pooled - pooled.mean(), true - true.mean()) if varied else None,
        float(np.linalg.norm(pooled - true)),
        _cosine(pooled, true),
    )


def _cosine(one: np.ndarray, other: np.ndarray) -> float | None:
    lengths = np.linalg.norm(one) * np.linalg.norm(other)
    return float(one @ other / lengths) if lengths else None
