"""The method as Yi, Lv, Luo, Yang, Liu and Cui published it, and no method at all: baselines.

Both take sizes on trust and hold no update out.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Annotated, Literal

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from fedjury.protocol.codec import Count, Value
from fedjury.protocol.evidence import Candidate, Evidence, Standing, Task, Verdict
from fedjury.protocol.job import Participant
from fedjury.protocol.judging.agreement import banded, learned, sampled_agreement
from fedjury.protocol.judging.arithmetic import uniforms
from fedjury.protocol.judging.measure import measured
from fedjury.protocol.judging.memory import recall
from fedjury.protocol.judging.plan import without
from fedjury.protocol.judging.recruit import Risk, Several, draw, learnt_sizes, testers_needed
from fedjury.protocol.judging.sheet import Sheet
from fedjury.protocol.rules import register


def _claims(candidates: Sequence[Candidate]) -> dict[str, int]:
    return {candidate.trainer: candidate.examples for candidate in candidates if candidate.examples}


@register("recruit", "published")
class PublishedRecruiter(Value, frozen=True):
    """Explore with a random number of testers; then take the fewest that hold enough examples."""

    exploring_rounds: Count = 25
    most_explorers: Several = 40
    examples: Count = 5000
    risk: Risk = 0.1

    def recruit(
        self, standing: Standing, pool: Sequence[str], round: int, seed: bytes
    ) -> tuple[str, ...]:
        memory = recall(standing)
        stream = uniforms("recruit", seed, round)
        mean, deviation, seen = learnt_sizes(memory.sizes, pool)
        if round <= self.exploring_rounds or not seen:
            wanted = 1 + int(next(stream) * self.most_explorers)
        else:
            wanted = testers_needed(mean, deviation, self.examples, self.risk, len(pool))
        chosen = set(islice(draw(pool, memory.reputations, stream), wanted))
        return tuple(name for name in pool if name in chosen)


@register("plan", "published")
class PublishedPlanner(Value, frozen=True):
    """The average of all updates, and that average without each. With none, the committed model."""

    def plan(
        self,
        standing: Standing,
        candidates: Sequence[Candidate],
        roster: Sequence[Participant],
        seed: bytes,
    ) -> tuple[Task, ...]:
        weights = _claims(candidates)
        if not weights:
            return (Task("base"),)
        others = (Task("loo", trainer, without(weights, trainer)) for trainer in weights)
        return (Task("global", weights=weights), *others)


@register("judge", "none", 2)
class NoJudge(Value, frozen=True):
    """Pool every report and average every update."""

    def judge(self, standing: Standing, evidence: Evidence) -> tuple[Standing, Verdict]:
        sheet = Sheet.of(evidence).held_out()
        memory = recall(standing)
        memory = replace(memory, sizes=memory.sizes | _sizes(sheet))
        return Standing(memory=memory.pack()), _pooled(evidence, sheet, {})


@register("judge", "published", 2)
class PublishedJudge(Value, frozen=True):
    """Correlated Agreement on bucketed accuracies; a total under the threshold is left out."""

    delta: Literal["banded", "learned"] = "banded"
    band: Annotated[int, Meta(ge=0, le=1000)] = 2
    """Buckets this far apart still agree. 2 makes S pentadiagonal."""
    buckets: Annotated[int, Meta(ge=2, le=1000)] = 100
    peers: Annotated[int, Meta(ge=1, le=100)] = 5
    threshold: float = 2.5

    def judge(self, standing: Standing, evidence: Evidence) -> tuple[Standing, Verdict]:
        sheet = Sheet.of(evidence).held_out()
        totals = self._totals(sheet, evidence.seed)
        excluded = {
            name: f"its agreement totals {total:.2f}, under the threshold of {self.threshold:g}"
            for name, total in totals.items()
            if total < self.threshold
        }
        scores = {name: total / len(sheet.evidence.tasks) for name, total in totals.items()}
        # The paper leaves open how a score becomes a chance and a reward. Both are linear here.
        reputations = {name: (1 + score) / 2 for name, score in scores.items()}
        memory = recall(standing)
        memory = replace(
            memory,
            sizes=memory.sizes | _sizes(sheet),
            reputations=memory.reputations | reputations,
        )
        verdict = replace(
            _pooled(evidence, sheet, excluded),
            agreement=scores,
            reputation=reputations,
            credits={
                name: 0 if name in excluded else round(100 * max(score, 0))
                for name, score in scores.items()
            },
        )
        return Standing(excluded, memory=memory.pack()), verdict

    def _totals(self, sheet: Sheet, seed: bytes) -> dict[str, float]:
        if len(sheet.testers) < 2 or len(sheet.evidence.tasks) < 3:
            return {}
        # One division of two integers, so that a share on a bucket's edge falls in that bucket.
        places = sheet.sums[0] * self.buckets / (sheet.examples * sheet.evidence.metrics[0].ceiling)
        signals = np.clip(places, 0, self.buckets - 1).astype(np.intp)
        rewarded = banded(self.buckets, self.band)
        if self.delta == "learned":
            rewarded = learned(signals, self.buckets)
        totals = sampled_agreement(signals, rewarded, self.peers, seed)
        return dict(zip(sheet.testers, totals.tolist(), strict=True))


def _pooled(evidence: Evidence, sheet: Sheet, excluded: dict[str, str]) -> Verdict:
    untested = bool(evidence.tasks) and not evidence.reports
    verdict = Verdict(
        round=evidence.round,
        weights={} if untested else _claims(evidence.candidates),
        excluded_testers=excluded,
        held_out_trainers=evidence.refused,
    )
    return measured(verdict, sheet)


def _sizes(sheet: Sheet) -> dict[str, int]:
    return {name: sheet.evidence.reports[name][0].examples for name in sheet.testers}
