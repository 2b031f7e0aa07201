"""The default judge."""

import math

import numpy as np

from fedjury.protocol.codec import Value
from fedjury.protocol.evidence import Estimate, Evidence, Standing, Verdict
from fedjury.protocol.judging.agreement import rank_agreement
from fedjury.protocol.judging.arithmetic import median, total
from fedjury.protocol.judging.caps import MEDIAN_MULTIPLE, update_weights
from fedjury.protocol.judging.plan import outsize_steps
from fedjury.protocol.judging.sheet import tabulate
from fedjury.protocol.rules import register


@register("judge", "jury")
class Jury(Value, frozen=True):
    cap: int = MEDIAN_MULTIPLE

    def judge(self, standing: Standing, evidence: Evidence) -> tuple[Standing, Verdict]:
        weights = update_weights(evidence.candidates, evidence.roster, self.cap)
        held = dict(evidence.refused)
        sheet = tabulate(evidence, self.cap)
        if not sheet.testers:
            kept = {} if evidence.tasks else weights
            return standing, Verdict(round=evidence.round, weights=kept, held_out_trainers=held)
        excluded, agreement = {}, {}
        if len(sheet.testers) >= 3:
            scores = rank_agreement(sheet.values(0))
            agreement = dict(zip(sheet.testers, scores.tolist(), strict=True))
            faint = sheet.values(0)[:, sheet.columns("probe")[:3]]
            swing = faint.max(axis=1) - faint.min(axis=1)
            for row, name in enumerate(sheet.testers):
                if swing[row] > 0.02 + 2 / sheet.claimed[row, 0] + 4 * median(swing):
                    excluded[name] = "its results differ on models that are nearly the same"
                elif scores[row] <= 0 < 0.2 < median(scores):
                    excluded[name] = "it does not rank the models as the other testers do"
        excluded = standing.excluded_testers | excluded
        trusted = sheet.without(excluded)
        if not trusted.testers:
            trusted, excluded = sheet, {}
        solos = {
            name: float(median(trusted.merits(0)[:, column]))
            for name, column in trusted.subjects("solo").items()
        }
        usual = float(median(np.array(list(solos.values()) or [0.0])))
        for name, merit in solos.items():
            if merit < usual - 0.6 * abs(usual) or name in outsize_steps(
                evidence.candidates, weights
            ):
                held[name] = "its update alone does far worse than the others"
        share = trusted.counted / total(trusted.counted)
        quality, contributions = {}, {}
        for number, metric in enumerate(sheet.metrics):
            value = float(total(share * trusted.values(number))[0])
            half = math.sqrt(1 / float(total(trusted.counted)[0]))
            quality[metric.name] = Estimate(value, value - half, value + half)
        pooled = total(share * trusted.merits(0))
        for kind, sign in (("loo", 1), ("with", -1)):
            for name, column in trusted.subjects(kind).items():
                gain = sign * float(pooled[1] - pooled[column])
                contributions[name] = Estimate(gain, gain - half, gain + half)
        return Standing(excluded, held), Verdict(
            round=evidence.round,
            weights={name: weight for name, weight in weights.items() if name not in held},
            excluded_testers=excluded,
            held_out_trainers=held,
            quality=quality,
            agreement=agreement,
            contributions=contributions,
        )
