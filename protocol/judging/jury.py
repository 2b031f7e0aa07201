"""The default judge: bound, choose, accuse and measure. docs/judging.md explains it."""

from collections import Counter
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from fedjury.protocol.codec import Name, Value
from fedjury.protocol.evidence import Evidence, Standing, Verdict
from fedjury.protocol.judging import accuse, choose
from fedjury.protocol.judging.bound import MEDIAN_MULTIPLE, bounded_weights, honest_pull
from fedjury.protocol.judging.choose import Hearing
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
HARMFUL_TO_PANEL = "most of the sites that tested it did much better without it"
"""Cheats can be most of a panel, so this is not held against a site in the next round."""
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
        trusted = sheet.without(verdict.excluded_testers)
        tried = [c for c in evidence.candidates if c.trainer not in self.vouched]
        hearing = choose.hear(trusted, tried)
        window = max(choose.WINDOW, evidence.rounds // 2 if evidence.costs else 0)
        running = choose.remember(memory.testimony, hearing, window, sheet.panels)
        running = {
            name: {t: said for t, said in own.items() if t not in verdict.excluded_testers}
            for name, own in running.items()
        }
        held_out = _held_out(standing, trusted, running, risk / evidence.rounds)
        verdict = replace(verdict, held_out_trainers=held_out)
        verdict = self._choose(verdict, trusted, running, hearing, memory)
        absent = {*memory.unused} - {candidate.trainer for candidate in evidence.candidates}
        harmful = {name for name, why in verdict.unused_updates.items() if why == HARMFUL}
        earlier = memory.testimony
        testimony = earlier | {name: earlier.get(name, {}) | own for name, own in running.items()}
        pull = max(memory.pull, honest_pull(evidence.candidates, evidence.roster, self.cap))
        unused = tuple(sorted(absent | harmful))
        memory = replace(memory, testimony=testimony, unused=unused, pull=pull)
        dropped = sum(why in (HARMFUL, HARMFUL_TO_PANEL) for why in verdict.unused_updates.values())
        disputed = evidence.has_panels and choose.is_disputed(sheet, hearing, held_out, dropped)
        verdict = _with_refusals(verdict, evidence)
        verdict = replace(measured(verdict, sheet), credits=_credits(verdict, sheet))
        return Standing(verdict.excluded_testers, held_out, memory.pack(), disputed), verdict

    def _choose(
        self,
        verdict: Verdict,
        sheet: Sheet,
        running: Hearing,
        hearing: Hearing,
        memory: Memory,
    ) -> Verdict:
        evidence, held_out = sheet.evidence, verdict.held_out_trainers
        weights = bounded_weights(evidence.candidates, evidence.roster, self.cap)
        # Sites that are content pull little. An update that too few can test may pull as they did.
        wide = bounded_weights(evidence.candidates, evidence.roster, self.cap, shown=memory.pull)
        weights |= {name: wide[name] for name, own in hearing.items() if len(own) <= sheet.outvoted}
        weights = {name: weight for name, weight in weights.items() if name not in held_out}
        hearing = {name: heard for name, heard in hearing.items() if weights.get(name)}
        doubted = {*memory.unused, *held_out}
        harmful = dict.fromkeys(choose.harmful(sheet, running, hearing, doubted), HARMFUL)
        for name in choose.grossly_harmful(sheet, hearing, doubted) if sheet.panels > 1 else ():
            if len(harmful) < choose.most_unused(sheet, hearing):
                harmful.setdefault(name, HARMFUL_TO_PANEL)
        tried = {t.subject: t.weights.get(t.subject, 0) for t in evidence.tasks if t.kind == "with"}
        strong = [name for name in hearing if tried.get(name, 0) > weights[name] and hearing[name]]
        if best := choose.cleared(sheet, hearing, strong):
            weights[best] = tried[best]
        unused = dict.fromkeys(weights if choose.is_ruinous(sheet) else (), RUINOUS)
        unused |= {name: NO_WEIGHT for name, weight in weights.items() if not weight}
        unused |= {name: why for name, why in harmful.items() if name != best}
        weights = {name: weight for name, weight in weights.items() if name not in unused}
        claims = {candidate.trainer: candidate.examples for candidate in evidence.candidates}
        capped = {
            name: f"it counts as {weight:,} of the {claims[name]:,} examples that it claims, "
            "so that it pulls no harder than the others can answer"
            for name, weight in weights.items()
            if weight < claims[name]
        }
        return replace(verdict, weights=weights, unused_updates=unused, capped_trainers=capped)


def _held_out(standing: Standing, sheet: Sheet, running: Hearing, risk: float) -> dict[str, str]:
    """Neither a sum nor one panel accuses anybody, and a site that stands accused is not heard."""
    held_out = dict(standing.held_out_trainers)
    for name in (c.trainer for c in sheet.evidence.candidates if not c.members):
        own, accused = running.get(name, {}), name in held_out
        heard = {t: x for t, x in own.items() if t not in standing.held_out_trainers}
        harm = choose.pool(heard, (), sheet.dishonest, sheet.dishonest).least * len(running)
        suspect = accused or (harm > accuse.GROSS_HARM and len(heard) >= sheet.panel_size)
        if suspect and accuse.teaches_wrong_labels(heard.values(), sheet, risk, accused):
            held_out[name] = WRONG_LABELS
        else:
            held_out.pop(name, None)
    return held_out


def _judge_testers(
    memory: Memory, verdict: Verdict, standing: Standing, sheet: Sheet, threshold: float
) -> tuple[Memory, Verdict]:
    """A tester is excluded when its odds reach the threshold, and returns when they are even."""
    firsts = dict(zip(sheet.testers, sheet.tallies(0), strict=True))
    odds, excluded, scores = dict(memory.odds), dict(standing.excluded_testers), {}
    if found := accuse.agreement(sheet):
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


def _with_refusals(verdict: Verdict, evidence: Evidence) -> Verdict:
    """A sum of several sites' updates proves nothing against any."""
    held_out, unused = dict(verdict.held_out_trainers), dict(verdict.unused_updates)
    members = {participant.member for participant in evidence.roster}
    for name, reason in evidence.refused.items():
        proof = name in members and not any(mishap in reason for mishap in MISHAPS)
        (held_out if proof or name in held_out else unused)[name] = reason
    return replace(verdict, held_out_trainers=held_out, unused_updates=unused)


def _credits(verdict: Verdict, sheet: Sheet) -> dict[str, int]:
    credits = Counter(dict.fromkeys(sheet.testers, WAGE))
    for candidate in sheet.evidence.candidates:
        wage = WAGE * (candidate.trainer in verdict.weights)
        credits.update(dict.fromkeys(candidate.members or (candidate.trainer,), wage))
    accused = {*verdict.excluded_testers, *verdict.held_out_trainers}
    return {name: 0 if name in accused else credit for name, credit in sorted(credits.items())}
