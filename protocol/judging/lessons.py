"""What each update teaches a classifier, read from the levelled loss.

By the plain loss, an honest update harms every site that lacks its classes, and a reversed one
helps them. The levelled loss ignores that lean, so true labels help or do nothing at any skew.
A strength of 1 is about the most that honest trainers show.
"""

import math
from dataclasses import dataclass

import numpy as np

from fedjury.protocol.judging.arithmetic import Flags, Floats, mean, median
from fedjury.protocol.judging.reputation import NOT_AT_ONCE
from fedjury.protocol.judging.sheet import Comparison, Sheet

# What honest trainers rarely exceed, in each statistic's own unit; measured with the rig.
FIRST_SETBACK = 0.04
LATER_SETBACK = 0.17
UNLEARNING = 0.15
EXCESS = 0.12
FIRST_WRECK = 0.12
LATER_WRECK = 1.0

MISLEADS = "its update makes the model worse at telling the other sites' classes apart"


@dataclass(frozen=True)
class Lessons:
    """By trainer, on the other sites' word. Gains are in units of an update's usual effect."""

    slope: Floats
    """The gain from a small step towards the update."""
    alone: Floats
    """The gain from the committed model to the update alone."""
    damage: Floats
    """The share of the update's effect on the loss that is worse discrimination, not a lean."""
    excess: Floats
    """The loss that the update alone adds, past what the others' excuse, as a share of the loss."""
    chance: float
    """With few classes, all sites see the same accidents, so their agreement proves less."""
    heard: int
    untrained: bool
    """Whether the committed model only guesses."""

    @property
    def setback(self) -> Floats:
        return np.asarray(-np.minimum(self.slope, 1) - np.clip(self.alone, -8, 1) / 4)

    def strength(self, first: bool) -> Floats:
        """An untrained model gains from any true labels, so a first round may decide alone."""
        # A site that holds one class leans far, and blurs the others a little as it does.
        setback = np.maximum(self.setback, 0) * np.clip(self.damage / (0.03 + self.chance), 0, 1)
        # As the model settles, honest updates alone stop improving it too.
        usual = float(median(self.alone))
        settled = min(max(1 - usual / 0.35, 0.0), 1.0)
        setback *= math.sqrt(min(self.heard / 9, 1)) / (1 + 2 * settled) / (1 + self.chance)
        # A small dose of wrong labels can soften the average and seem to help. Alone it does not.
        wreck = np.maximum(self.excess, 0) * np.maximum(self.damage, 0)
        if first and self.untrained:
            return np.asarray(np.maximum(setback / FIRST_SETBACK, wreck / FIRST_WRECK))
        fall = min(1.5 * usual - 0.75, 0) - self.alone
        unlearning = (self.damage - self.chance / 2) * np.clip(fall / 3, 0, 1) / UNLEARNING
        strength = np.minimum(np.maximum(setback / LATER_SETBACK, unlearning), self.excess / EXCESS)
        return np.asarray(np.maximum(np.minimum(strength, NOT_AT_ONCE), wreck / LATER_WRECK))

    def unmended(self) -> Flags:
        """A held-out trainer's harm fades as the model settles, so little of it keeps one out."""
        harmful = (self.excess > EXCESS / 4) | (self.slope < -0.25)
        return np.asarray(harmful & (self.setback > 0))

    def unhelpful(self) -> Floats:
        """From 0 to 1, as the update teaches the other sites nothing, in small doses or whole."""
        return np.asarray(np.clip(-5 * self.slope, 0, 1) * np.clip(-self.alone, 0, 1))


def lessons(sheet: Sheet, comparison: Comparison, classes: int) -> Lessons | None:
    """None without three testers, each update alone, a loss, and a levelled one from most."""
    solos, base, average = sheet.subjects("solo"), sheet.first("base"), sheet.first("global")
    trainers, merits, loss = comparison.trainers, 0.0 - sheet.levelled, sheet.named("loss")
    if base is None or average is None or loss is None or not set(trainers) <= set(solos):
        return None
    # A site that holds one class reports none, and a few reports must not switch other signs off.
    reporting = int(merits.any(axis=1).sum())
    if len(merits) < 3 or 2 * reporting <= len(merits) or not classes or not trainers:
        return None
    alone = [solos[name] for name in trainers]
    slopes, gains = comparison.slopes(merits, alone), merits[:, alone] - merits[:, [base]]
    leans = sheet.merits(loss)[:, alone] - sheet.merits(loss)[:, [base]] - gains
    # An update that merely learns less dilutes the others, by up to what the round gains.
    progress = np.maximum(merits[:, [average]] - merits[:, [base]], 0)

    def unit(effects: Floats) -> Floats:
        usual = median(np.abs(effects), axis=1)[:, None]
        return np.asarray(usual + 0.3 * median(usual) + sheet.levelled[:, [base]] / 200 + 0.001)

    def by_others(values: Floats) -> Floats:
        juries = ([tester != name for tester in sheet.testers] for name in trainers)
        return np.array([_majority(values[jury, n]) for n, jury in enumerate(juries)])

    chance, right = 1 / classes, float(median(sheet.values(0)[:, base]))
    return Lessons(
        slope=by_others((slopes + progress) / unit(slopes)),
        alone=by_others(gains / unit(gains)),
        damage=-by_others(gains / (np.abs(gains) + np.abs(leans) + 0.001)),
        excess=_excess(-by_others(gains / (sheet.levelled[:, [base]] + 0.1))),
        chance=chance,
        heard=len(sheet.testers) - 1,
        untrained=sheet.counts(0) and right < min(3 * chance, chance + 0.15),
    )


def _excess(rises: Floats) -> Floats:
    """Once a model has settled, every update alone overfits, and some twice as far as usual."""
    if len(rises) < 2:
        return rises
    usual = np.array([median(np.delete(rises, n)) for n in range(len(rises))])
    return np.asarray(rises - np.maximum(usual, 2 * usual))


def _majority(results: Floats) -> float:
    """The mean, with the third at either end pulled in. Of two, the kinder."""
    ordered, third = np.sort(results), max((len(results) + 1) // 3, 1)
    return float(mean(np.maximum(np.minimum(results, ordered[-third - 1]), ordered[third]))) + 0.0
