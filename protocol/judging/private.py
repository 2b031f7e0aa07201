"""The rules of a private job, whose reports are a few noisy sums. docs/privacy.md explains them.

Bound: no update weighs more, or pulls further, than the median one.
Choose: each round leaves out the updates that the other sites' patients are better off without.
Measure: the last round pools the held-out patients' results, with the noise in the interval.

Nobody is accused on noisy evidence. Only a malformed update is held out.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import median

from fedjury.protocol.codec import Value, decode, encode
from fedjury.protocol.evidence import (
    Candidate,
    Estimate,
    Evidence,
    NoisyReport,
    Standing,
    Task,
    Verdict,
)
from fedjury.protocol.job import Metric, Participant
from fedjury.protocol.judging.caps import update_weights
from fedjury.protocol.rules import register

Z_95 = 1.96
MEMORY = 0.7
"""How much of the evidence on an update's author is kept from one round to the next."""


@register("recruit", "private")
class PrivateRecruiter(Value, frozen=True):
    """Every tester: each has reserved the cost of every round's report."""

    def recruit(
        self, standing: Standing, pool: Sequence[str], round: int, seed: bytes
    ) -> tuple[str, ...]:
        return tuple(pool)


@register("plan", "private")
class PrivatePlanner(Value, frozen=True):
    """The bounded average, and that average without each update."""

    def plan(
        self,
        standing: Standing,
        candidates: Sequence[Candidate],
        roster: Sequence[Participant],
        seed: bytes,
    ) -> tuple[Task, ...]:
        weights = bounded_weights(candidates, roster)
        if not weights:
            return (Task("base"),)
        others = (
            Task("loo", trainer, {name: w for name, w in weights.items() if name != trainer})
            for trainer in weights
        )
        return (Task("global", weights=weights), *others)


class _Harm(Value, frozen=True):
    """What testers would gain without a trainer's updates, and the variance of the noise in it."""

    gain: float = 0.0
    variance: float = 0.0


@register("judge", "private")
class PrivateJudge(Value, frozen=True):
    def judge(self, standing: Standing, evidence: Evidence) -> tuple[Standing, Verdict]:
        weights = bounded_weights(evidence.candidates, evidence.roster)
        harms = decode(dict[str, _Harm], standing.memory) if standing.memory else {}
        for place, task in enumerate(evidence.tasks):
            if task.kind == "loo":
                gains = [r.value(place) for t, r in evidence.noisy.items() if t != task.subject]
                earlier = harms.get(task.subject, _Harm())
                harms[task.subject] = _Harm(
                    MEMORY * earlier.gain + _bounded_sum(gains),
                    MEMORY * MEMORY * earlier.variance + len(gains) / evidence.report_cost,
                )
        for trainer in _most_harmful({t: harms[t] for t in weights if t in harms}):
            del weights[trainer]
        final = evidence.noisy if evidence.last else {}
        verdict = Verdict(
            round=evidence.round,
            weights=weights,
            held_out_trainers=evidence.refused,
            quality=_pooled(list(final.values()), evidence.metrics, evidence.report_cost),
        )
        return Standing(memory=encode(harms)), verdict


def bounded_weights(
    candidates: Sequence[Candidate], roster: Sequence[Participant]
) -> dict[str, int]:
    """Sizes capped at the median, and scaled down by as much as a step exceeds the median step."""
    sizes = update_weights(candidates, roster, multiple=1)
    steps = {c.trainer: c.step or 0.0 for c in candidates if c.trainer in sizes}
    usual = median(steps.values()) if steps else 0.0
    weights = {
        trainer: round(1000 * sizes[trainer] * (usual / step if step > usual else 1))
        for trainer, step in steps.items()
    }
    return {trainer: weight for trainer, weight in weights.items() if weight}


def _bounded_sum(gains: Sequence[float]) -> float:
    """No report counts for more than the next strongest, in either direction."""
    sizes = sorted(map(abs, gains))
    limit = sizes[-2] if len(sizes) > 1 else math.inf
    return math.fsum(min(max(gain, -limit), limit) for gain in gains)


def _most_harmful(harms: Mapping[str, _Harm]) -> list[str]:
    """Those whose harm stands out from the noise: at most as many as may be dishonest."""
    clear = [t for t, harm in harms.items() if harm.gain > Z_95 * math.sqrt(harm.variance)]
    most = max(1, (len(harms) - 1) // 3) if len(harms) > 2 else 0
    return sorted(clear, key=lambda trainer: -harms[trainer].gain)[:most]


def _pooled(
    reports: Sequence[NoisyReport], metrics: Sequence[Metric], cost: float
) -> dict[str, Estimate]:
    """A final report sums 1 for each patient, then each metric on a scale from -1 to 1."""
    patients = math.fsum(report.value(0) for report in reports)
    if patients <= 0:
        return {}
    noise = len(reports) * (1 + len(metrics)) / cost
    quality = {}
    for place, metric in enumerate(metrics, 1):
        mean = math.fsum(report.value(place) for report in reports) / patients
        square = min(mean * mean, 1)
        # A value between -1 and 1 varies by at most 1 - mean², and by just that if it is binary.
        error = math.sqrt((1 - square) * patients + (1 + square) * noise) / patients
        half = metric.ceiling / metric.scale / 2
        ends = (mean, mean - Z_95 * error, mean + Z_95 * error)
        quality[metric.name] = Estimate(*((min(max(end, -1), 1) + 1) * half for end in ends))
    return quality
