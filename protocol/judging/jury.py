"""The default judge. docs/judging.md explains it.

It weighs the testers first, and then, on the word of those who remain, the updates and the model.
"""

from collections import Counter
from operator import attrgetter

import numpy as np
from msgspec.structs import replace

from fedjury.protocol.codec import Name, Value
from fedjury.protocol.evidence import Evidence, Standing, Verdict
from fedjury.protocol.judging import contributions, pooling, reputation
from fedjury.protocol.judging.agreement import rank_agreement
from fedjury.protocol.judging.arithmetic import Floats, median
from fedjury.protocol.judging.caps import MEDIAN_MULTIPLE, cap_notices, update_weights
from fedjury.protocol.judging.contradictions import results_for
from fedjury.protocol.judging.harm import PROBATION, Hearing
from fedjury.protocol.judging.lessons import lessons
from fedjury.protocol.judging.memory import Memory, label, recall
from fedjury.protocol.judging.plan import Multiple, next_probe_noise, strides, unchanged
from fedjury.protocol.judging.reputation import Finding
from fedjury.protocol.judging.sheet import Sheet, compare, tabulate
from fedjury.protocol.judging.signs import signs, swings
from fedjury.protocol.rules import register

LEAST_JURY = 3
UNCHANGED = "it returned the model unchanged"
UNTESTED = "no tester in good standing reported on its update"


@register("judge", "jury")
class Jury(Value, frozen=True):
    cap: Multiple = MEDIAN_MULTIPLE
    """A size that the job does not approve counts up to this multiple of the median."""
    vouched: tuple[Name, ...] = ()
    """Trainers whose data no other site can test, and whom the members take on trust."""

    def judge(self, standing: Standing, evidence: Evidence) -> tuple[Standing, Verdict]:
        weights = update_weights(evidence.candidates, evidence.roster, self.cap)
        claims = {candidate.trainer: candidate.examples for candidate in evidence.candidates}
        verdict = Verdict(
            round=evidence.round,
            weights=weights,
            held_out_trainers=evidence.refused,
            capped_trainers=cap_notices(claims, weights),
        )
        if not evidence.tasks or not evidence.metrics:
            return standing, verdict

        sheet = tabulate(evidence, self.cap)
        memory, excluded = _weigh_testers(recall(standing), sheet, evidence)
        reputations = {name: memory.reputations.get(name, 1.0) for name in sheet.testers}
        verdict = replace(verdict, excluded_testers=excluded, reputation=reputations)
        trusted = sheet.without(excluded)
        held = standing.held_out_trainers
        passed_over = dict.fromkeys(unchanged(evidence.candidates), UNCHANGED)
        if trusted.testers:
            # A site that is the only tester cannot hear its own case.
            lone_tester = trusted.testers if len(trusted.testers) == 1 else ()
            comparison = compare(trusted, but={*lone_tester, *passed_over})
            lengths = strides(evidence.candidates, weights)
            taught = lessons(trusted, comparison, evidence.classes)
            hearing = Hearing(trusted, comparison, lengths, memory.swing, taught)
            memory, held = self._weigh_trainers(memory, held, hearing)
        else:
            passed_over = dict.fromkeys(weights, UNTESTED)
        out = passed_over | held | evidence.refused
        verdict = replace(
            verdict,
            weights={name: weight for name, weight in weights.items() if name not in out},
            held_out_trainers=dict(sorted(out.items())),
        )
        if trusted.testers:
            verdict = _measured(verdict, sheet, trusted)
            pooled = verdict.task_quality[sheet.metrics[0].name]
            memory = replace(
                memory,
                consensus=dict(zip(map(label, sheet.tasks), pooled, strict=True)),
                probe_noise=next_probe_noise(memory.probe_noise, sheet.tasks, pooled),
            )
        memory = replace(memory, results=results_for(sheet, verdict.weights, evidence.data))
        return Standing(excluded, dict(sorted(held.items())), memory.pack()), verdict

    def _weigh_trainers(
        self, memory: Memory, held: dict[str, str], hearing: Hearing
    ) -> tuple[Memory, dict[str, str]]:
        """Return the new memory, and who is held out and why."""
        trainers = hearing.comparison.trainers
        if not trainers:
            return memory, held
        if not memory.consensus:
            sole_holders, credible = tuple(hearing.sole_holders()), tuple(hearing.credible())
            memory = replace(memory, sole_holders=sole_holders, credible=credible)
        findings = reputation.strongest(trainers, hearing.signs(not memory.consensus, held))
        # A site's word that its data is unusual counts only if the others have borne it out.
        unusual = {*memory.sole_holders, *set(memory.credible).intersection(hearing.underserved())}
        if unusual:
            lenient = reputation.strongest(trainers, hearing.lenient_signs(memory.sole_holders))
            for name in unusual.intersection(trainers):
                findings[name] = min(findings[name], lenient[name], key=attrgetter("strength"))
        findings = {
            name: Finding(finding.strength * (PROBATION if name in held else 1), finding.reason)
            for name, finding in findings.items()
            if name not in self.vouched
        }
        harm, held = reputation.weigh(memory.harm, held, findings)
        return replace(memory, harm=harm), held


def _weigh_testers(
    memory: Memory, sheet: Sheet, evidence: Evidence
) -> tuple[Memory, dict[str, str]]:
    """Return the new memory, and who is excluded and why."""
    findings = {}
    peers = np.array([name not in memory.liars for name in sheet.testers], dtype=bool)
    if peers.any():
        # A few probes may happen to lean alike, so a large swing is remembered for a while.
        swing = max(float(median(swings(sheet)[peers])), 0.8 * memory.swing)
        memory = replace(memory, swing=swing)
    if len(sheet.testers) >= LEAST_JURY:
        if peers.sum() < LEAST_JURY:
            peers[:] = True
        # Most peers are honest, so a sign that most of them show says nothing about this workload.
        telling = [
            (reason, strengths * (median(strengths[peers]) <= 1))
            for reason, strengths in signs(sheet, peers, memory, evidence)
        ]
        findings = reputation.strongest(sheet.testers, telling)
    suspicions, liars = reputation.weigh(memory.suspicions, memory.liars, findings)
    silences = reputation.count_silences(memory.silences, sheet.testers, evidence.withheld)
    silent = [name for name, count in silences.items() if count >= reputation.SILENCES_OUT]
    excluded = dict(sorted((dict.fromkeys(silent, reputation.SILENT) | liars).items()))
    # Honest sites are often a little suspect, and that must not tilt the pooled figures.
    reputations = {name: min(2 - 2 * s / reputation.OUT, 1.0) for name, s in suspicions.items()}
    return replace(
        memory,
        sizes=memory.sizes | sheet.sizes_by_name(),
        reputations=reputations | dict.fromkeys(excluded, 0.0),
        suspicions=suspicions,
        liars=liars,
        silences=silences,
    ), excluded


def _measured(verdict: Verdict, sheet: Sheet, trusted: Sheet) -> Verdict:
    """Add the figures: quality, agreement, contributions and credits."""
    trust = np.array([verdict.reputation[name] for name in trusted.testers])
    names = [metric.name for metric in sheet.metrics]
    pools = [pooling.fenced_pool(trusted, number, trust) for number in range(len(names))]
    model = sheet.first("base", "global") or 0
    gains = {name: contributions.leave_one_out(trusted, n, trust) for n, name in enumerate(names)}
    shapley = {name: contributions.shapley(trusted, n, trust) for n, name in enumerate(names)}
    agreement = {}
    if len(sheet.testers) >= LEAST_JURY and len(sheet.tasks) >= 2:
        agreement = dict(zip(sheet.testers, rank_agreement(sheet.values(0)).tolist(), strict=True))
    credits = Counter(contributions.training_credits(verdict.weights, gains[names[sheet.finest]]))
    credits.update(contributions.testing_credits(verdict.reputation, agreement))
    return replace(
        verdict,
        quality={
            name: pooling.estimate(trusted, number, pools[number], model)
            for number, name in enumerate(names)
        },
        site_quality=pooling.own_figures(sheet, model),
        task_quality={
            name: tuple(pool.values.tolist()) for name, pool in zip(names, pools, strict=True)
        },
        agreement=agreement,
        contributions=gains[names[0]],
        leave_one_out={name: values for name, values in gains.items() if values},
        shapley={name: values for name, values in shapley.items() if values},
        credits=dict(sorted(credits.items())),
        capped_testers=_capped(trusted, pools[0].counted[:, model], model),
    )


def _capped(sheet: Sheet, counted: Floats, model: int) -> dict[str, str]:
    """Tell each tester whose size, or whose figure for the model, did not count in full."""
    notices = cap_notices(
        dict(zip(sheet.testers, map(int, sheet.claimed.max(axis=1)), strict=True)),
        sheet.sizes_by_name(),
    )
    for name, reported, taken in zip(
        sheet.testers, sheet.values(0)[:, model], counted, strict=True
    ):
        if abs(reported - taken) > 1e-3:
            notice = (
                f"its {sheet.metrics[0].name} of {reported:.3f} lies so far from the others' "
                f"that it counts as {taken:.3f}"
            )
            notices[name] = f"{notice}; {notices[name]}" if name in notices else notice
    return notices
