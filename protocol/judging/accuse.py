"""Accuse: two sequential tests, which together wrong an honest site in at most `risk` of all jobs.

Any cheat's data could be some honest population's, so that rate holds under these assumptions:

- Labels mean the same at every site. An honest site's updates do not both move other sites'
  patients away from their true classes by more than `MARGIN`, and do them `GROSS_HARM`, shared
  among the updates. Either alone happens: training may make a model less sure, or favour a class.
- Models behave alike on all honest data. Of the faint probes that barely move its peers' results,
  at most 5% move an honest tester's far. Of the strong ones that spoil its peers' results, at
  most 60% leave an honest tester's unspoilt.

Each round's probes are drawn afresh, so they are independent trials however often a site's patients
have been tested.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from fedjury.protocol.judging.agreement import correlated_agreement, grades
from fedjury.protocol.judging.arithmetic import Flags, Floats, median, normal_quantile
from fedjury.protocol.judging.memory import Testimony
from fedjury.protocol.judging.sheet import Sheet

LEAST_JURY = 3
TESTS = 3
"""Of each site, among which the risk is divided: one of its updates and two of its reports."""
MARGIN, GROSS_HARM = 0.2, 0.4
MOST_PRAISE = 3.0
"""In deviations. Chance hardly gives more, and an accomplice could."""
HONEST_RATES, LYING_RATES = (0.05, 0.6), (0.45, 0.95)
"""Of disagreement on faint and on strong probes. The second pair sets only how soon a lie shows."""
SPOILT = 0.6
"""Of the median tester's largest fall."""
REASONS = (
    "its results move far under noise that barely moves the other testers'",
    "its results stay good under noise that spoils the other testers'",
)


def teaches_wrong_labels(
    testimony: Collection[Testimony], sheet: Sheet, risk: float, accused: bool
) -> bool:
    """Stouffer's one-sided test at this `risk`, without the testers who may be framing the trainer.

    An accusation stands until those testers find the lesson positive.
    """
    evidence, noise, counts = sheet.evidence, sheet.noise("lesson"), 0.0
    margin = 0 if accused else MARGIN
    if (costs := evidence.costs) and costs.classes:
        # The noise in a tester's class counts is the same in every round, and so never cancels.
        counts = 1 / (costs.classes * evidence.round * evidence.round)

    def deviations(own: Testimony) -> float:
        # A patient's lesson is taken to vary as a fair coin's result does.
        variance = own.patients / 4 + noise * noise * own.noise + counts
        above = own.lesson + margin * own.patients
        return min(above / math.sqrt(variance), MOST_PRAISE)

    kept = sorted(map(deviations, testimony))[sheet.dishonest :]
    if not kept:
        return accused
    return math.fsum(kept) / math.sqrt(len(kept)) < (0 if accused else -normal_quantile(1 - risk))


@dataclass(frozen=True)
class Agreement:
    """How the testers agree on which models differ from the round's average."""

    scores: Floats
    """Correlated Agreement: about 2/3 where all agree, and 0 for one that ignores the models."""
    trials: tuple[Flags, Flags]
    """By tester and task, for the faint and for the strong probes."""
    disagreements: tuple[Flags, Flags]


def agreement(sheet: Sheet) -> Agreement | None:
    """The signal is how far a probe moves a tester's result.

    Unlike the result's level or direction, that is much the same on any mix of classes.
    """
    noise = sheet.noise("probe")
    average, probes = sheet.first("global"), sheet.columns("probe")
    # Another system may have no probes. Its averages without one update then have to serve.
    stand_ins = [] if noise or sheet.panels > 1 else sheet.columns("loo", "with")
    faint = probes[: len(probes) // 2] or stand_ins
    strong = probes[len(probes) - len(probes) // 3 :]
    if average is None or len(sheet.testers) < LEAST_JURY or len({*faint, *probes}) < 3:
        return None
    merits, examples = sheet.merits(0) / sheet.top(0), np.maximum(sheet.examples, 1)
    # A move is measured on the same examples. If the probes have others, the faintest stands in.
    alike = examples == examples[:, [average]]
    # So it does for the committed model, which panels probe. A private report gives the moves.
    alike &= sheet.panels == 1 or bool(noise)
    falls = np.where(alike, merits[:, [average]], merits[:, probes[:1] or [average]]) - merits
    moves = np.abs(falls)
    floor = 2 * (noise + 1 / sheet.evidence.metrics[0].ceiling) / examples

    largest = moves[:, faint + probes].max(axis=1, keepdims=True)
    moved_alone = moves > np.maximum(np.maximum(floor, largest / 6), 3 * median(moves))
    # A probe that leaves part of the model's skill tells no liar from a site with easy patients.
    spoils = median(falls) > np.maximum(2 * floor, SPOILT * median(falls)[strong].max(initial=0))
    unspoilt = (falls < median(falls) / 8 + floor) & (merits > median(merits) + floor)
    signals = grades(moves[:, probes if len(probes) >= 3 else faint + probes])
    return Agreement(
        correlated_agreement(signals, np.eye(3, dtype=np.intp)),
        (np.ones_like(moved_alone[:, faint]), spoils[:, strong]),
        (moved_alone[:, faint], (spoils & unspoilt)[:, strong]),
    )


def raise_odds(
    earlier: tuple[int, float, float], found: Agreement, row: int, most: float
) -> tuple[int, float, float]:
    """Multiply a tester's odds by the round's likelihood ratios.

    Lying may begin in its nth round with a prior of 1 / n(n + 1), and these sum to 1. So by Ville's
    inequality an honest tester's odds ever reach x with a chance of at most 1 / x.
    """
    rounds, odds = earlier[0] + 1, []
    for test, (honest, lying) in enumerate(zip(HONEST_RATES, LYING_RATES, strict=True)):
        own = earlier[1 + test] + 1 / (rounds * (rounds + 1))
        # Agreements first, so that the ceiling cannot swallow them.
        for disagrees in np.sort(found.disagreements[test][row][found.trials[test][row]]).tolist():
            own = min(own * (lying / honest if disagrees else (1 - lying) / (1 - honest)), most)
        odds.append(own)
    return rounds, odds[0], odds[1]
