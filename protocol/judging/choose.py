"""Choose: commit the average without the updates that the other sites do better without.

Leaving an update unused accuses nobody and lasts one round, so it takes little evidence.
"""

import math
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, median_low

from msgspec.structs import replace

from fedjury.protocol.evidence import BASE_WEIGHT, Candidate, ReportCosts
from fedjury.protocol.judging.accuse import GROSS_HARM
from fedjury.protocol.judging.bound import OUTLYING, honest_limit, tolerated
from fedjury.protocol.judging.memory import Testimony
from fedjury.protocol.judging.sheet import Sheet

WINDOW = 5
"""The rounds in a running mean. A long private job, whose rounds are noisier, takes half."""
Z_RUNNING, Z_ROUND = 1.0, 2.0
"""Noise alone passes these in 16% and in 2% of trials."""
TOLERANCE = 0.04
"""The harm, shared among the updates, that is put down to the sites' differences. It is the share
of patients who do clearly worse, less the share who do clearly better."""
LESSON_TOLERANCE = 0.05
"""The same for a negative lesson, which shows through privacy noise sooner than harm does."""
NEWS_TOLERANCE = 0.1
"""The same for a strong update, by the account of the testers who mind it most."""
LOSS_TOLERANCE = 0.1
"""And for its rise in the median tester's loss, as a share of the two losses' sum."""
PEER_MULTIPLE = 2
"""Where sites differ much, every update harms the others. Only harm beyond the usual counts."""
DISPUTE = 0.7
"""A harm, shared among the updates, that honest testers find only where sites differ much. There
a panel's few words cannot tell a cheat from a stranger."""
RUIN = 0.25
"""The last model stays if it does better than the new one by this much."""

Hearing = dict[str, dict[str, Testimony]]
"""By trainer and tester."""


@dataclass(frozen=True)
class Harm:
    """Several testers' word, for each of their patients."""

    least: float = 0.0
    most: float = math.inf
    """The same, trimmed the other way."""
    noise: float = 0.0
    """The deviation of the privacy noise in each, for a release of cost 1."""
    thinning: float = 1.0
    """So many times as much if the few words that are kept after trimming bear it alone."""


def hear(sheet: Sheet, candidates: Sequence[Candidate]) -> Hearing:
    """This round's testimony. No site is heard on its own update, or on its group's."""
    hearing, comparisons, solos = {}, sheet.comparisons(), sheet.subjects("solo")
    tasks = sheet.evidence.tasks
    usual = median_low([candidate.step or 0 for candidate in candidates] or [0])
    # A short step slows a model that improves. Half of an idle update's cost is excused.
    base = sheet.first("base") if comparisons else None
    progress = -median([0.0] if base is None else sheet.scores(base)[0].tolist() or [0.0])
    excused = min(max(progress, 0), 1) / (2 * max(len(comparisons), 1))
    for candidate in candidates:
        if (trainer := candidate.trainer) in comparisons:
            column, adds = comparisons[trainer]
            gains, patients = sheet.scores(column)
            # Training that diverges forgets what it knew, whatever the labels.
            taught = trainer in solos and (candidate.step or 0) <= OUTLYING * usual
            lessons = sheet.scores(solos[trainer])[0] if taught else 0 * gains
            # An update moves its panel's average so many times as far as it moves the whole.
            harms = (-adds * gains / sheet.panels - excused) * patients
            rows = zip(patients, harms, lessons * patients, strict=True)
            # Fewer lessons each take less noise.
            scale = ReportCosts.lesson_scale(len(tasks[column].testers) or len(solos))
            scale /= ReportCosts.lesson_scale(len(solos))
            hearing[trainer] = {
                tester: Testimony(1, float(count), float(harm), float(lesson), scale * scale)
                for tester, (count, harm, lesson) in zip(sheet.testers, rows, strict=True)
                if count and tester not in (trainer, *candidate.members)
            }
    return hearing


def remember(earlier: Hearing, hearing: Hearing, window: int, panels: int = 1) -> Hearing:
    """The running means of those who are heard in this round, and of earlier panels."""
    window = -(-window // panels)  # Two sites meet in one of so many rounds.

    def blend(old: Testimony, new: Testimony) -> Testimony:
        fresh = 1 / min(old.rounds + 1, window)
        kept = 1 - fresh
        return Testimony(
            old.rounds + 1,
            kept * old.patients + fresh * new.patients,
            kept * old.harm + fresh * new.harm,
            kept * old.lesson + fresh * new.lesson,
            kept * kept * old.noise + fresh * fresh * new.noise,
        )

    running = {}
    for trainer, heard in hearing.items():
        old = earlier.get(trainer, {})
        blended = {t: blend(old.get(t, Testimony()), new) for t, new in heard.items()}
        running[trainer] = dict(sorted((old | blended).items())) if panels > 1 else blended
    return running


def pool(
    testimony: Mapping[str, Testimony], unheard: Container[str], framing: int, shielding: int
) -> Harm:
    """A mean without so many of the most damning testers, and of the most favourable.

    So no dishonest minority can move it beyond an honest tester's word.
    """
    heard = [own for tester, own in testimony.items() if tester not in unheard]
    if len(heard) <= framing:
        return Harm()
    limit = honest_limit([own.patients for own in heard], framing)
    shares = [(limit / own.patients if own.patients > limit else 1.0, own) for own in heard]
    patients = math.fsum([share * own.patients for share, own in shares])

    end = len(heard) - framing
    start = min(max(shielding, 0), end - 1)

    def trimmed(ranked: list[float]) -> float:
        return math.fsum(ranked[start:end]) / (end - start) * len(heard) / patients

    sums = sorted([share * own.harm for share, own in shares])
    noise = math.sqrt(math.fsum([share * share * own.noise for share, own in shares])) / patients
    return Harm(trimmed(sums), trimmed(sums[::-1]), noise, math.sqrt(len(heard) / (end - start)))


def most_unused(sheet: Sheet, hearing: Hearing) -> int:
    count = max(len(hearing), 1)
    return min(max(tolerated(sheet.evidence.roster, "trainer", count), 1), count - 1)


def _harm_noise(sheet: Sheet) -> float:
    """`hear` divides a panel's harm by their number, but its noise by only about the root."""
    return sheet.noise("harm") / math.sqrt(sheet.panels)


def harmful(
    sheet: Sheet, running: Hearing, hearing: Hearing, doubted: Collection[str]
) -> list[str]:
    """The updates to leave unused, worst first: at most as many as may be dishonest.

    A site whose update is `doubted`, or taken, is not heard on others'.
    """
    count = max(len(hearing), 1)
    deviation = _harm_noise(sheet)
    trials = [
        (running, TOLERANCE, Z_RUNNING * deviation),
        (hearing, TOLERANCE, Z_ROUND * deviation),
    ]
    if sheet.evidence.costs:
        # Harm is shared among the updates. A lesson is one update's alone.
        unlearnt = {
            trainer: {t: replace(own, harm=-own.lesson / count) for t, own in heard.items()}
            for trainer, heard in running.items()
        }
        trials.append((unlearnt, LESSON_TOLERANCE, Z_RUNNING * sheet.noise("lesson") / count))
    unused: list[str] = []
    while len(unused) < most_unused(sheet, hearing):
        left, unheard = [t for t in hearing if t not in unused], {*doubted, *unused}
        # The usual harm is trimmed by one word fewer for each site that the whole jury has taken.
        # If those are honest, lies get in and raise it, which spares the other honest sites.
        taken = {*unused} & {*sheet.testers} if sheet.panels == 1 else ()
        fewer = max(sheet.dishonest - len(taken), 0)
        excess = dict.fromkeys(left, 0.0)
        for means, tolerance, noise in trials:
            pooled = {
                # A dishonest site that is on trial is one dishonest tester fewer.
                f: {t: pool(means[t], unheard, f, f - (t in sheet.testers)) for t in left}
                for f in {sheet.dishonest, fewer}
            }
            usual = max(median(harm.least for harm in pooled[fewer].values()), 0)
            allowed = tolerance / count + PEER_MULTIPLE * usual
            for trainer, harm in pooled[sheet.dishonest].items():
                doubt = noise * harm.noise * (harm.thinning if sheet.panels > 1 else 1)
                excess[trainer] = max(excess[trainer], harm.least - doubt - allowed)
        worst = max(left, key=excess.__getitem__)
        if not excess[worst]:
            break
        unused.append(worst)
    return unused


def grossly_harmful(sheet: Sheet, hearing: Hearing, doubted: Container[str]) -> list[str]:
    """By the word of most of a panel, worst first. That can stop a cheat's first blow.

    Liars can be half of a panel, and so choose which honest tester decides. Hence the high bar.
    """
    excess = {}
    for trainer, heard in hearing.items():
        harm = pool(heard, doubted, sheet.outvoted, sheet.outvoted)
        noise = Z_ROUND * _harm_noise(sheet) * harm.noise * harm.thinning
        excess[trainer] = harm.least - noise - GROSS_HARM / len(hearing)
    return sorted((name for name in excess if excess[name] > 0), key=lambda name: -excess[name])


def is_disputed(sheet: Sheet, hearing: Hearing, settled: Container[str], unused: int) -> bool:
    """Whether many updates went unused, or any one tester finds much harm.

    Either those updates or those words may be cheats', and only the whole jury outvotes all cheats.
    """
    words = [
        own
        for trainer, heard in hearing.items()
        for tester, own in heard.items()
        if trainer not in settled and tester not in settled
    ]
    # The largest of n deviations seldom passes the root of 2 ln n; a logarithm's bits may vary.
    noise = math.sqrt(1.4 * len(words).bit_length()) * sheet.noise("harm") / sheet.panels
    return 2 * unused > most_unused(sheet, hearing) or any(
        (own.harm - noise) * len(hearing) > DISPUTE * own.patients for own in words
    )


def cleared(sheet: Sheet, hearing: Hearing, strong: Collection[str]) -> str | None:
    """Of the updates that were tried beyond the bound, the best that clearly does no harm.

    Only one, since they have not been tried together. Harm hardly shows a model that is merely too
    sure of itself, so the plain loss must hold too. A private report has none.
    """
    most = {}
    for name in strong if not sheet.evidence.costs else ():
        column = sheet.subjects("with")[name]
        if median(sheet.loss_gains(column)[sheet.tested[:, column]].tolist()) >= -LOSS_TOLERANCE:
            most[name] = pool(hearing[name], (), sheet.dishonest, 0).most
    best = min(most, key=most.__getitem__, default=None)
    return best if best and most[best] <= NEWS_TOLERANCE / len(hearing) else None


def is_ruinous(sheet: Sheet) -> bool:
    """Whether the last model beats the round's average by far."""
    if (base := sheet.first("base")) is None or sheet.first("global") is None:
        return False
    rows = zip(sheet.testers, *sheet.scores(base), strict=True)
    heard = {t: Testimony(1, float(n), float(gain * n), 0.0, 1.0) for t, gain, n in rows if n}
    harm = pool(heard, (), sheet.dishonest, sheet.dishonest)
    return harm.least - Z_ROUND * sheet.noise("harm") / BASE_WEIGHT * harm.noise > RUIN
