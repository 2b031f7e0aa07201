"""The default judge: bound, choose, accuse and measure. docs/judging.md explains it."""

from collections import Counter
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from fedjury.protocol.codec import Name, Value
from fedjury.protocol.evidence import Evidence, Standing, Verdict
from fedjury.protocol.judging import accuse, choose
from fedjury.protocol.judging.bound import MEDIAN_MULTIPLE, bounded_weights, tolerated
from fedjury.protocol.judging.measure import measured
from fedjury.protocol.judging.memory import Memory, recall
from fedjury.protocol.judging.plan import Multiple
from fedjury.protocol.judging.sheet import Sheet
from fedjury.protocol.rules import register

WAGE = 100
"""For a report, and for an update that is used. Nothing that a site can claim raises it."""
MISHAPS = ("holds NaN or infinity", "moves by more than", "trained on no examples")
"""An honest site's update can be refused for these. Any other refusal is proof of a fault."""
WRONG_LABELS = "its updates move the other sites' patients away from their true classes"
NO_WEIGHT = "its step is too short or too long to count"
HARMFUL = "the other sites' patients did better without it"
RUINOUS = "the last model did much better than the round's average"


@register("judge", "jury", 2)
class Jury(Value, frozen=True):
    cap: Multiple = MEDIAN_MULTIPLE
    """A size that the job does not approve counts up to this multiple of the median."""
    vouched: tuple[Name, ...] = ()
    """Trainers whose data no other site can test, and whom the members take on trust."""
    risk: Annotated[float, Meta(ge=1e-6, le=0.5)] = 0.01
    """The most chance that any honest site is ever accused in the job."""

    def judge(self, standing: Standing, evidence: Evidence) -> tuple[Standing, Verdict]:
        sheet, memory = Sheet.of(evidence), recall(standing)
        risk = self.risk / (accuse.TESTS * max(len(evidence.roster), len(sheet.testers), 1))
        verdict = Verdict(round=evidence.round, weights={})
        memory, verdict = _judge_testers(memory, verdict, standing, sheet, 1 / risk)
        memory, verdict = self._judge_updates(memory, verdict, standing, sheet, risk)
        held_out, members = verdict.held_out_trainers, {p.member for p in evidence.roster}
        proofs = {
            name: reason
            for name, reason in evidence.refused.items()
            if name in members and not any(mishap in reason for mishap in MISHAPS)
        }
        others = {n: why for n, why in evidence.refused.items() if n not in held_out | proofs}
        unused = verdict.unused_updates | others
        verdict = replace(verdict, held_out_trainers=held_out | proofs, unused_updates=unused)
        verdict = replace(measured(verdict, sheet), credits=_credits(verdict, sheet))
        return Standing(verdict.excluded_testers, held_out, memory.pack()), verdict

    def _judge_updates(
        self, memory: Memory, verdict: Verdict, standing: Standing, sheet: Sheet, risk: float
    ) -> tuple[Memory, Verdict]:
        evidence, costs = sheet.evidence, sheet.evidence.costs
        sheet = sheet.without(verdict.excluded_testers)
        dishonest = tolerated(evidence.roster, "tester", len(sheet.testers))
        tried = [c for c in evidence.candidates if c.trainer not in self.vouched]
        hearing = choose.hear(sheet, tried)
        window = max(choose.WINDOW, evidence.rounds // 2 if costs else 0)
        running = choose.remember(memory.testimony, hearing, window)

        held_out = dict(standing.held_out_trainers)
        unheard = {*held_out, *verdict.excluded_testers}
        for candidate in tried:
            if (name := candidate.trainer) in hearing and not candidate.members:
                pooled, accused = choose.pool(running[name], unheard, dishonest), name in held_out
                if accuse.teaches_wrong_labels(pooled, sheet, risk / evidence.rounds, accused):
                    held_out[name] = WRONG_LABELS
                elif accused:
                    del held_out[name]

        weights = bounded_weights(evidence.candidates, evidence.roster, self.cap)
        hearing = {name: h for name, h in hearing.items() if weights[name] and name not in held_out}
        doubted = {*memory.unused, *held_out, *verdict.excluded_testers}
        noise = costs.noise("harm") if costs else 0
        harms = choose.harmful(running, hearing, doubted, dishonest, noise)
        unused = {name: NO_WEIGHT for name, weight in weights.items() if not weight}
        unused |= dict.fromkeys(harms, HARMFUL)
        mended = sum(max(harm, 0) for name, harm in harms.items() if name not in memory.unused)
        if choose.is_ruinous(sheet, mended, dishonest, noise):
            unused = dict.fromkeys(weights, RUINOUS) | unused
        unused = {name: reason for name, reason in unused.items() if name not in held_out}
        claims = {candidate.trainer: candidate.examples for candidate in evidence.candidates}
        weights = {n: w for n, w in weights.items() if n not in unused and n not in held_out}
        absent = (name for name in memory.unused if name not in claims)
        return replace(memory, testimony=running, unused=(*absent, *harms)), replace(
            verdict,
            weights=weights,
            held_out_trainers=held_out,
            unused_updates=unused,
            capped_trainers={
                name: f"it counts as {weight:,} of its {claims[name]:,} examples, "
                "so that it pulls no harder than the others can answer"
                for name, weight in weights.items()
                if weight < claims[name]
            },
        )


def _judge_testers(
    memory: Memory, verdict: Verdict, standing: Standing, sheet: Sheet, threshold: float
) -> tuple[Memory, Verdict]:
    """A tester is excluded when its odds reach the threshold, and returns when they are even."""
    costs, firsts = sheet.evidence.costs, dict(zip(sheet.testers, sheet.tallies(0), strict=True))
    odds, excluded, scores = dict(memory.odds), dict(standing.excluded_testers), {}
    if found := accuse.agreement(sheet, costs.noise("probe") if costs else 0):
        scores = dict(zip(sheet.testers, found.scores.tolist(), strict=True))
        for row, name in enumerate(sheet.testers):
            earlier = odds.get(name, (0, 0, 0))
            odds[name] = accuse.raise_odds(earlier, found, row, threshold * threshold)
            worst, reason = max(zip(odds[name][1:], accuse.REASONS, strict=True))
            if worst >= threshold:
                excluded[name] = reason
            elif worst < 1:
                excluded.pop(name, None)
    memory = replace(
        memory,
        odds=odds,
        sizes=memory.sizes | {name: t.examples for name, t in firsts.items() if t.examples},
        class_counts=memory.class_counts
        | {n: t.details.classes for n, t in firsts.items() if t.details.classes},
    )
    return memory, replace(
        verdict,
        excluded_testers=excluded,
        agreement=scores,
        reputation={
            name: 0.0 if name in excluded else 1 - max(odds.get(name, (0, 0, 0))[1:]) / threshold
            for name in sheet.testers
        },
        class_counts=memory.class_counts,
    )


def _credits(verdict: Verdict, sheet: Sheet) -> dict[str, int]:
    credits = Counter(dict.fromkeys(sheet.testers, WAGE))
    for candidate in sheet.evidence.candidates:
        wage = WAGE * (candidate.trainer in verdict.weights)
        credits.update(dict.fromkeys(candidate.members or (candidate.trainer,), wage))
    accused = {*verdict.excluded_testers, *verdict.held_out_trainers}
    return {name: 0 if name in accused else credit for name, credit in sorted(credits.items())}
