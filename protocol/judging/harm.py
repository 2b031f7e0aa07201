"""Signs that an update is harmful.

Under label skew an honest update makes the average worse for most testers: all those who lack its
classes. So harm alone is no sign. An update must also stand out from the other trainers', be
worse than no update at all, and be so by the word of nearly all the other sites. A strength of 1
is about the most that honest trainers show.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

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
from fedjury.protocol.judging.plan import OUTSIZE
from fedjury.protocol.judging.reputation import NOT_AT_ONCE
from fedjury.protocol.judging.sheet import Comparison, Sheet

# What honest trainers rarely exceed, in each statistic's own unit; measured with the rig.
SHORTFALL = 1.2
SHORTFALL_ERRORS = 6.0
SHORTFALL_SWINGS = 4.0
BACKWARDS = 0.3
BACKWARDS_ERRORS = 4.0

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

    def signs(self) -> list[tuple[str, Floats]]:
        """Each sign's wording, and its strength for each trainer."""
        return [
            ("its update is many times as long as the others', and does worse", self._outsize()),
            ("alone, its update does far worse at the other sites than the rest", self._astray()),
            ("its update takes the model backwards at the other sites", self._backwards()),
        ]

    def _outsize(self) -> Floats:
        """Scaling, and loud noise."""
        worse = self._cost() / 2
        if self._alone():
            bar, results, slack = self._solo_results(self.sheet.finest)
            worse = np.maximum(worse, self._shortfall(self.sheet.finest, bar, results, slack) / 0.3)
        return np.asarray(self._stride() / OUTSIZE * np.clip(worse, 0, 1))

    def _astray(self) -> Floats:
        """Wrong labels: alone, the update is worse than both the usual one and the old model."""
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
        strength *= self._unanimity(centred(sheet.merits(0)[:, alone]), SHORTFALL_ERRORS)
        # Sites that hold few classes find any model poor that leans to the other classes.
        beyond_lean = np.minimum(np.abs(bar - results) / (SHORTFALL_SWINGS * self.swing + 1e-9), 1)
        # Accuracy is too coarse to show a small cost, so without a loss it must only show no gain.
        costly = np.clip(2 * self._cost() + (1.5 if sheet.counts(sheet.finest) else 0.5), 0, 1)
        return np.asarray(strength * beyond_lean * beyond_lean * costly)

    def _backwards(self) -> Floats:
        """A flipped sign: the first small step towards the update already raises the loss."""
        sheet, alone = self.sheet, self._alone()
        average, base = sheet.first("global"), sheet.first("base")
        if average is None or sheet.counts(sheet.finest):
            return np.zeros(len(self.comparison.trainers))
        merits = sheet.merits(sheet.finest)
        slopes = self._gains()
        if alone:
            # Going too far is not going the wrong way. Fit a parabola through the average without
            # the update, with it, and the update alone, and take its slope at the start.
            shares = np.minimum(self.comparison.shares, 0.5)
            fall = merits[:, self.comparison.excluding] - merits[:, alone]
            slopes = (slopes + shares * fall) / (1 - shares)
        usual = typical(mean(np.abs(slopes), axis=1))
        unit = usual + 0.1 * np.abs(median(merits[:, average])) + 1e-9
        # An update that merely learns less dilutes the others, by up to what the round gains.
        if base is not None:
            slopes = slopes + np.maximum(merits[:, [average]] - merits[:, [base]], 0)
        else:
            slopes = slopes + usual
        setback = -self._by_others(slopes) / unit
        strength = self._strained(setback - max(float(median(setback)), 0)) / BACKWARDS
        strength *= self._unanimity(slopes, BACKWARDS_ERRORS) / (1 + 5 * self.swing)
        return np.minimum(strength, NOT_AT_ONCE)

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

    def _solo_results(self, metric: int) -> tuple[Floats, Floats, float]:
        """The worse of the median update and the old model; each update; what counts as nothing."""
        sheet, alone = self.sheet, self._alone()
        values, grain = sheet.values(metric), 1 / sheet.metrics[metric].scale
        results = self._by_others(values[:, alone], grain)
        bar = np.full(len(results), median(results))
        if (base := sheet.first("base")) is not None:
            worse = np.minimum if sheet.metrics[metric].higher_is_better else np.maximum
            bar = worse(bar, self._by_others(values[:, [base] * len(alone)], grain))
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

    def _unanimity(self, gains: Floats, errors: float) -> Floats:
        """From 0 to 1, as the other sites' mean gain lies up to `errors` standard errors under 0.

        An honest update is a boon to the few sites that share its classes, and they must be heard.
        """
        figures = []
        reach = DISSENT * unforged(magnitude(centred(gains - median(gains))))
        for column, trainer in enumerate(self.comparison.trainers):
            others = self._others(trainer)
            results = gains[others, column]
            middle = median(results)
            results = np.clip(results, middle - reach, middle + reach)
            level = float(mean(results))
            spread = float(total(np.square(results - level))) / max(len(results) - 1, 1)
            error = errors * math.sqrt(spread / len(results)) + 1e-9
            figures.append(min(max(-level / error, 0.0), 1.0))
        return np.array(figures)
