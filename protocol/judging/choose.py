"""Choose: commit the average without the updates that the other sites do better without.

Leaving an update unused accuses nobody and lasts one round, so it takes little evidence.
"""

import math
from collections.abc import Collection, Container, Mapping, Sequence
from dataclasses import dataclass
from statistics import median, median_low

from fedjury.protocol.evidence import BASE_WEIGHT, Candidate
from fedjury.protocol.judging.bound import OUTLYING, honest_limit
from fedjury.protocol.judging.memory import Testimony
from fedjury.protocol.judging.sheet import Sheet

WINDOW = 5
"""The rounds in a running mean. A long private job, whose rounds are noisier, takes half."""
Z_RUNNING, Z_ROUND = 1.0, 2.0
"""Noise alone passes these in 16% and in 2% of trials."""
TOLERANCE = 0.04
"""The harm, shared among the updates, that is put down to the sites' differences. It is the share
of patients who do clearly worse, less the share who do clearly better."""
NEWS_TOLERANCE = 0.1
"""The same for a strong update, by the account of the testers who mind it most."""
PEER_MULTIPLE = 2
"""Where sites differ much, every update harms the others. Only harm beyond the usual counts."""
RUIN = 0.25
"""The last model stays if it does better than the new one by this much."""

Hearing = dict[str, dict[str, Testimony]]
"""By trainer and tester."""


@dataclass(frozen=True)
class Pooled:
    """Several testers' word, for each of their patients."""

    harm: float = 0.0
    most_harm: float = math.inf
    """The same, trimmed the other way."""
    lesson: float = 0.0
    noise: float = 0.0
    """The deviation of the privacy noise in each, for a release of cost 1."""
    patients: float = 0.0
    testers: int = 0


def hear(sheet: Sheet, candidates: Sequence[Candidate]) -> Hearing:
    """This round's testimony. No site is heard on its own update, or on its group's."""
    hearing, comparisons, solos = {}, sheet.comparisons(), sheet.subjects("solo")
    usual = median_low([candidate.step or 0 for candidate in candidates] or [0])
    for candidate in candidates:
        if (trainer := candidate.trainer) in comparisons:
            column, adds = comparisons[trainer]
            gains, patients = sheet.scores(column)
            # Training that diverges forgets what it knew, whatever the labels.
            taught = trainer in solos and (candidate.step or 0) <= OUTLYING * usual
            lessons = sheet.scores(solos[trainer])[0] if taught else 0 * gains
            rows = zip(patients, -adds * gains * patients, lessons * patients, strict=True)
            hearing[trainer] = {
                tester: Testimony(1, float(count), float(harm), float(lesson), 1.0)
                for tester, (count, harm, lesson) in zip(sheet.testers, rows, strict=True)
                if count and tester not in (trainer, *candidate.members)
            }
    return hearing


def remember(earlier: Hearing, hearing: Hearing, window: int) -> Hearing:
    """Add a round to the running means. Absence changes none of them."""

    def blend(old: Testimony, new: Testimony) -> Testimony:
        fresh = 1 / min(old.rounds + 1, window)
        kept = 1 - fresh
        return Testimony(
            old.rounds + 1,
            kept * old.patients + fresh * new.patients,
            kept * old.harm + fresh * new.harm,
            kept * old.lesson + fresh * new.lesson,
            kept * kept * old.noise + fresh * fresh,
        )

    merged = dict(earlier)
    for trainer, heard in hearing.items():
        own = earlier.get(trainer, {})
        merged[trainer] = own | {t: blend(own.get(t, Testimony()), new) for t, new in heard.items()}
    return merged


def pool(testimony: Mapping[str, Testimony], unheard: Container[str], dishonest: int) -> Pooled:
    """A trimmed mean, which no dishonest minority can move beyond an honest tester's word.

    If the trainer is honest, the most damning `dishonest` testers may be framing it. If it is not,
    one fewer may be shielding it.
    """
    heard = [own for tester, own in sorted(testimony.items()) if tester not in unheard]
    if len(heard) <= dishonest:
        return Pooled()
    limit = honest_limit((own.patients for own in heard), dishonest)
    patients = math.fsum(min(own.patients, limit) for own in heard)

    def trimmed(sums: list[float]) -> float:
        end = len(sums) - dishonest
        kept = sorted(sums)[min(max(dishonest - 1, 0), end - 1) : end]
        return math.fsum(kept) / len(kept) * len(heard) / patients

    return Pooled(
        trimmed([own.harm for own in heard]),
        -trimmed([-own.harm for own in heard]),
        -trimmed([-own.lesson for own in heard]),
        math.sqrt(math.fsum(own.noise for own in heard)) / patients,
        patients,
        len(heard),
    )


def harmful(
    running: Hearing, hearing: Hearing, doubted: Collection[str], dishonest: int, noise: float
) -> dict[str, float]:
    """The updates to leave unused, at most `dishonest` of them, each with its harm in this round.

    They are taken worst first. A site whose update is `doubted`, or taken, is not heard on others'.
    `noise` is the deviation of the privacy noise in one sum.
    """
    unused: dict[str, float] = {}
    while len(unused) < min(max(dishonest, 1), len(hearing) - 1):
        left, unheard = [t for t in hearing if t not in unused], {*doubted, *unused}
        excess = dict.fromkeys(left, 0.0)
        for means, z in ((running, Z_RUNNING), (hearing, Z_ROUND)):
            pools = {t: pool(means[t], unheard, max(dishonest - len(unused), 0)) for t in left}
            usual = max(median(pooled.harm for pooled in pools.values()), 0)
            allowed = TOLERANCE / len(hearing) + PEER_MULTIPLE * usual
            for trainer, pooled in pools.items():
                clear = pooled.harm - z * noise * pooled.noise
                excess[trainer] = max(excess[trainer], clear - allowed)
        worst = max(left, key=excess.__getitem__)
        if not excess[worst]:
            break
        unused[worst] = pools[worst].harm
    return unused


def cleared(strong: Hearing, trainers: int, dishonest: int, noise: float) -> str | None:
    """Of the updates that were tried beyond the bound, the best that clearly does no harm.

    Only one, since they have not been tried together.
    """
    pools = {trainer: pool(heard, (), dishonest) for trainer, heard in strong.items()}
    most = {name: own.most_harm + Z_ROUND * noise * own.noise for name, own in pools.items()}
    best = min(most, key=most.__getitem__, default=None)
    return best if best and most[best] <= NEWS_TOLERANCE / trainers else None


def is_ruinous(sheet: Sheet, mended: float, dishonest: int, noise: float) -> bool:
    """Whether the last model beats the average by far, after what unused updates have `mended`."""
    if (base := sheet.first("base")) is None or sheet.first("global") is None:
        return False
    rows = zip(sheet.testers, *sheet.scores(base), strict=True)
    heard = {t: Testimony(1, float(n), float(gain * n), 0.0, 1.0) for t, gain, n in rows if n}
    pooled = pool(heard, (), dishonest)
    return pooled.harm - Z_ROUND * noise / BASE_WEIGHT * pooled.noise - mended > RUIN
