"""Signs that an update is harmful.

Under label skew an honest update makes the average worse for most testers: all those who lack its
classes. So harm alone is no sign. An update must also stand out from the other trainers', be
worse than no update at all, and be so by the word of nearly all the other sites. A strength of 1
is about the most that honest trainers show.
"""

import math
from collections.abc import Container, Mapping
from dataclasses import dataclass
from itertools import compress

import numpy as np

from fedjury.protocol.judging.arithmetic import (
    Floats,
    centred,
    log,
    magnitude,
    mean,
    median,
    total,
    typical,
    unforged,
)
from fedjury.protocol.judging.lessons import MISLEADS, Lessons
from fedjury.protocol.judging.plan import OUTSIZE
from fedjury.protocol.judging.reputation import NOT_AT_ONCE
from fedjury.protocol.judging.sheet import Comparison, Sheet

# What honest trainers rarely exceed, in each statistic's own unit; measured with the rig.
SHORTFALL = 1.2
SHORTFALL_ERRORS = 6.0
SHORTFALL_SWINGS = 4.0
BACKWARDS = 0.3
BACKWARDS_ERRORS = 4.0
ACCOMPLICE = 1.0

SOLE_HOLDERS_COST = 0.05
"""The accuracy that the other sites can be asked to give up for classes that they do not hold."""
UNDERSERVED_COST = 0.015
"""The same for a site that only says its data is unlike theirs."""
OUTSIZED = "its update is many times as long as the others', and does worse"
ASTRAY = "alone, its update does far worse at the other sites than the rest"
GOES_BACKWARDS = "its update takes the model backwards at the other sites"
PROBATION = 2.0
"""Signs against a held-out trainer count this much more."""
DISSENT = 3.0
"""One site's dissent counts up to this many times the usual difference between sites."""


@dataclass(frozen=True)
class Hearing:
    """The evidence on some trainers, each of which some other site has tested."""

    sheet: Sheet
    comparison: Comparison
    strides: Mapping[str, float]
    """Each update's length as a multiple of the usual one."""
    swing: float
    """How far a guessing model's accuracy swings at a site: large where sites hold few classes."""
    lessons: Lessons | None

    def signs(self, first: bool, held: Container[str]) -> list[tuple[str, Floats]]:
        """Each sign's wording, and its strength for each trainer."""
        outsize, astray, lessons = self._outsize(), self._astray(), self.lessons
        if lessons is None:
            return [(OUTSIZED, outsize), (ASTRAY, astray), (GOES_BACKWARDS, self._backwards())]
        if first and lessons.untrained:
            # All have as much to learn, so a long update that points backwards has no excuse.
            outsize *= np.clip(1 - lessons.slope, 1, 3)
        unmended = np.array([name in held for name in self.comparison.trainers])
        unmended &= lessons.unmended()
        return [
            (OUTSIZED, outsize),
            (MISLEADS, np.maximum(lessons.strength(first), unmended / PROBATION)),
            (ASTRAY, np.minimum(astray * lessons.unhelpful(), NOT_AT_ONCE)),
        ]

    def sole_holders(self) -> list[str]:
        """The trainers whose classes no other site holds. Only a first round can show this.

        The other updates get next to nothing right at such a site, and its own does well there
        only. At a site with flipped labels, some of the others' mistakes would be hits.
        """
        sheet, trainers = self.sheet, self.comparison.trainers
        if not self._alone() or not sheet.counts(0) or len(trainers) < 2:
            return []
        right = sheet.values(0)[:, self._alone()]
        bar, elsewhere, _ = self._solo_results(0, excuse_short=False)
        found = []
        for column, trainer in enumerate(trainers):
            if trainer in sheet.testers:
                row = sheet.testers.index(trainer)
                hits = mean(np.delete(right[row], column))
                only_its_own = right[row, column] > 0.5 and hits <= (1 - bar[column]) / 100
                if only_its_own and elsewhere[column] <= bar[column] / 4:
                    found.append(trainer)
        return found

    def credible(self) -> list[str]:
        """The trainers whose update alone teaches the other sites, or does as well as the rest.

        From an untrained model only true labels can do that.
        """
        if not self._alone():
            return []
        shortfalls = self._shortfall(0, *self._solo_results(0, excuse_short=False))
        sound = shortfalls < 0.5 if self.lessons is None else self.lessons.alone > 0
        return list(compress(self.comparison.trainers, sound))

    def underserved(self) -> list[str]:
        """The trainers that say the model fails on their data, and that their update mends it."""
        sheet, model = self.sheet, self.sheet.first("base", "global")
        if not self._alone() or model is None:
            return []
        errors = sheet.values(sheet.finest)
        if sheet.metrics[sheet.finest].higher_is_better:
            errors = sheet.top(sheet.finest) - errors
        usual = median(errors[:, model])
        rows = dict(zip(sheet.testers, errors, strict=True))
        return [
            name
            for name, alone in zip(self.comparison.trainers, self._alone(), strict=True)
            if name in rows and rows[name][model] > max(1.25 * usual, rows[name][alone])
        ]

    def lenient_signs(self, sole_holders: Container[str]) -> list[tuple[str, Floats]]:
        """The signs that can be read without knowing whether the update teaches the truth."""
        merits = self.sheet.merits(0)
        sole = np.array([name in sole_holders for name in self.comparison.trainers])
        net = self.comparison.gains(merits) + self._progress(merits, 0.0) * sole
        cost = -self._by_others(net, 1 / self.sheet.metrics[0].scale)
        cost = np.minimum(cost / np.where(sole, SOLE_HOLDERS_COST, UNDERSERVED_COST), NOT_AT_ONCE)
        return [
            (OUTSIZED, self._outsize() / OUTSIZE),
            ("its data may be unusual, but its update costs the other sites too much", cost),
        ]

    def _outsize(self) -> Floats:
        """Scaling, and loud noise."""
        worse = self._cost() / 2
        if self._alone():
            bar, results, slack = self._solo_results(self.sheet.finest)
            worse = np.maximum(worse, self._shortfall(self.sheet.finest, bar, results, slack) / 0.3)
        return np.asarray(self._stride() / OUTSIZE * np.clip(worse, 0, 1))

    def _astray(self) -> Floats:
        """Wrong labels: alone, the update is far worse than the usual one."""
        sheet, alone = self.sheet, self._alone()
        if not alone:
            return np.zeros(len(self.comparison.trainers))
        bar, results, slack = self._solo_results(0)
        # Label skew shows in how differently one site finds the updates.
        grain = 1 / sheet.metrics[0].scale / sheet.sizes[:, None]
        logs = log(sheet.values(0)[:, alone] + slack + grain)
        skew = float(typical(mean(np.abs(centred(logs)), axis=1)))
        excused = SHORTFALL * (0.25 + skew * (skew / 2 + 1 / math.sqrt(len(sheet.testers))))
        strength = self._strained(self._shortfall(0, bar, results, slack)) / excused
        strength *= self._unanimity(centred(sheet.merits(0)[:, alone]), SHORTFALL_ERRORS, strength)
        # Sites that hold few classes find any model poor that leans to the other classes.
        sampling = np.sqrt(np.abs(bar * (sheet.top(0) - bar)) / total(sheet.sizes))
        by_chance = SHORTFALL_SWINGS * np.maximum(self.swing, sampling) + 1e-9
        beyond_lean = np.minimum(np.abs(bar - results) / by_chance, 1)
        # Accuracy is too coarse to show a small cost, so without a loss it must only show no gain.
        costly = np.clip(2 * self._cost() + (1.5 if sheet.counts(sheet.finest) else 0.5), 0, 1)
        return np.asarray(strength * beyond_lean * beyond_lean * costly)

    def _backwards(self) -> Floats:
        """A flipped sign: the first small step towards the update already raises the loss."""
        sheet = self.sheet
        average = sheet.first("global")
        if average is None or sheet.counts(sheet.finest):
            return np.zeros(len(self.comparison.trainers))
        merits = sheet.merits(sheet.finest)
        slopes = self.comparison.slopes(merits, self._alone())
        usual = typical(mean(np.abs(slopes), axis=1))
        unit = usual + 0.1 * np.abs(median(merits[:, average])) + 1e-9
        # An update that merely learns less dilutes the others, by up to what the round gains.
        slopes = slopes + self._progress(merits, float(usual))
        setback = -self._by_others(slopes) / unit
        strength = self._strained(setback - max(float(median(setback)), 0)) / BACKWARDS
        strength /= 1 + 5 * self.swing
        strength *= self._unanimity(slopes, BACKWARDS_ERRORS, strength)
        # Two or three sites agree by chance too often.
        return np.minimum(strength * min(len(sheet.testers) / 5, 1), NOT_AT_ONCE)

    def _progress(self, merits: Floats, unknown: float) -> Floats:
        """By tester: what the round's average gains over the committed model."""
        average, base = self.sheet.first("global"), self.sheet.first("base")
        if average is None or base is None:
            return np.full((len(merits), 1), unknown)
        return np.maximum(merits[:, [average]] - merits[:, [base]], 0)

    def _alone(self) -> list[int]:
        """The columns of the updates alone; none unless all were tested so."""
        solos, trainers = self.sheet.subjects("solo"), self.comparison.trainers
        return [solos[name] for name in trainers] if set(trainers) <= set(solos) else []

    def _stride(self) -> Floats:
        return np.array([max(self.strides.get(name, 1), 1.0) for name in self.comparison.trainers])

    def _strained(self, sign: Floats) -> Floats:
        """What contradicts the other sites is never learnt, so its updates stay long."""
        sign = np.maximum(sign, 0)
        return np.asarray(sign + 2 * np.minimum(sign, log(self._stride())))

    def _gains(self) -> Floats:
        """By tester and trainer: what the update adds to the average, per unit of its weight."""
        return self.comparison.gains(self.sheet.merits(self.sheet.finest)) / self.comparison.shares

    def _cost(self) -> Floats:
        """What each update costs the other sites, in units of a usual effect of one on another."""
        gains = self._gains()
        return np.asarray(-self._by_others(gains) / (median(np.abs(gains).ravel()) + 1e-9))

    def _solo_results(self, metric: int, excuse_short: bool = True) -> tuple[Floats, Floats, float]:
        """The bar that an update alone should reach; each update; what counts as nothing."""
        sheet, alone = self.sheet, self._alone()
        values, grain = sheet.values(metric), 1 / sheet.metrics[metric].scale
        results = self._by_others(values[:, alone], grain)
        bar = np.full(len(results), median(results))
        if excuse_short and (base := sheet.first("base")) is not None:
            worse = np.minimum if sheet.metrics[metric].higher_is_better else np.maximum
            before = worse(bar, self._by_others(values[:, [base] * len(alone)], grain))
            # A short update may have merely learnt little. One of the usual length has no such
            # excuse.
            strides = np.array([self.strides.get(name, 0.0) for name in self.comparison.trainers])
            bar = before + (bar - before) * np.clip(4 * strides - 2.5, 0, 1)
        return bar, results, 0.1 * float(median(results)) + 3 * grain / float(total(sheet.sizes))

    def _shortfall(self, metric: int, bar: Floats, results: Floats, slack: float) -> Floats:
        """The log of the factor by which each result misses the bar."""
        better = 1 if self.sheet.metrics[metric].higher_is_better else -1
        return better * log((bar + slack) / (results + slack))

    def _others(self, trainer: str) -> list[bool]:
        """A trainer's own report has no say in its case."""
        return [name != trainer for name in self.sheet.testers]

    def _by_others(self, values: Floats, grain: float = 0.0) -> Floats:
        """For each trainer's column, the mean of the other sites' results.

        A third of them may collude, so the third at either end is pulled in to the rest: to within
        `grain` examples, since small sites' counts would otherwise be pulled in to nothing.
        """
        figures = []
        for column, trainer in enumerate(self.comparison.trainers):
            others = self._others(trainer)
            results, slack = values[others, column], grain / self.sheet.sizes[others]
            ordered, third = np.sort(results), len(results) // 3
            low, high = ordered[third] - slack, ordered[-third - 1] + slack
            figures.append(mean(np.clip(results, low, high)))
        return np.array(figures) + 0.0

    def _unanimity(self, gains: Floats, errors: float, suspicion: Floats) -> Floats:
        """From 0 to 1, as the other sites' mean gain lies up to `errors` standard errors under 0.

        An honest update is a boon to the few sites that share its classes, and they must be heard.
        But trainers under the same `suspicion` cannot vouch for each other.
        """
        ranked = sorted(
            zip(suspicion.tolist(), self.comparison.trainers, strict=True), reverse=True
        )
        most = (len(self.sheet.testers) - 1) // 3
        suspects = {name for strength, name in ranked[:most] if strength > ACCOMPLICE}
        heard = np.array([name not in suspects for name in self.sheet.testers])
        reach = DISSENT * unforged(magnitude(centred(gains - median(gains))))

        def accord(results: Floats) -> float:
            middle = median(results)
            results = np.clip(results, middle - reach, middle + reach)
            level = float(mean(results))
            spread = float(total(np.square(results - level))) / max(len(results) - 1, 1)
            return min(max(-level / (errors * math.sqrt(spread / len(results)) + 1e-9), 0.0), 1.0)

        juries = (np.array(self._others(trainer)) for trainer in self.comparison.trainers)
        return np.array(
            [
                max(accord(gains[others, column]), accord(gains[others & heard, column]))
                for column, others in enumerate(juries)
            ]
        )
