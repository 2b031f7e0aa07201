"""Signs that a report is false.

Each sign gives every tester a strength: 1 is about the most that honest sites show, and 2 is
beyond doubt. Each rests on something that holds for a site whatever its data; being different from
the others is never a sign by itself. `peers` marks the testers that serve as the reference.
"""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from fedjury.protocol.evidence import Evidence
from fedjury.protocol.judging.agreement import agreement_shortfall
from fedjury.protocol.judging.arithmetic import (
    Flags,
    Floats,
    centred,
    log,
    magnitude,
    mean,
    median,
    total,
    typical,
)
from fedjury.protocol.judging.contradictions import recanted, surplus, too_little_loss
from fedjury.protocol.judging.memory import Memory, label
from fedjury.protocol.judging.plan import RUINOUS
from fedjury.protocol.judging.reputation import NOT_AT_ONCE
from fedjury.protocol.judging.residuals import roughness, unexplained_by_loss
from fedjury.protocol.judging.sheet import Sheet

# What honest sites rarely exceed, in each statistic's own unit; measured with the rig.
FLATNESS = 3.0
LATTICE_NATS = 4.0
LUCK_NATS = 1.5
STALENESS = 2.0

LARGEST_SAMPLE = 4000
"""The search for a smaller, hidden test set stops here."""


def signs(
    sheet: Sheet, peers: Flags, memory: Memory, evidence: Evidence
) -> Iterator[tuple[str, Floats]]:
    """Yield each sign's wording and its strength for every tester."""
    last = memory.consensus
    for number, metric in enumerate(sheet.metrics):
        name = metric.name
        yield f"its {name} differs between copies of one model", unrepeatable(sheet, peers, number)
        yield f"it reports one {name} for models that differ", flatness(sheet, peers, number)
        yield (
            f"its {name} jumps about between models that are nearly the same",
            np.sqrt(roughness(sheet, peers, number)),
        )
        yield (
            f"by its {name}, the models rank unlike they do for the other testers",
            disagreement(sheet, peers, number, memory.swing),
        )
        if sheet.counts(number):
            yield "its counts fit a smaller test set than it claims", lattice(sheet, peers, number)
        if sheet.counts(number) and metric.higher_is_better:
            yield f"it claims {name} for models that only guess", luck(sheet, peers, number, last)
    name = sheet.metrics[0].name
    yield f"its {name} rises as noise ruins the model", upside_down(sheet, peers, memory.swing)
    yield (
        f"its {name} jumps about while its loss does not",
        np.sqrt(unexplained_by_loss(sheet, peers)),
    )
    yield "it repeats the last round's pooled results", staleness(sheet, peers, last)
    yield (
        "its result for the committed model is not what it reported a round ago",
        recanted(sheet, peers, memory.results, evidence.data),
    )
    if evidence.cross_entropy:
        yield "its accuracy is higher than its loss allows", surplus(sheet, peers)
    yield "its accuracy is lower than its loss allows", too_little_loss(sheet, peers)


def _nothing(sheet: Sheet) -> Floats:
    return np.zeros(len(sheet.testers))


def _noisiest(sheet: Sheet) -> list[int]:
    """The ruinous probes. Those of unknown strength are taken to be listed in rising order."""
    probes = [column for column in sheet.columns("probe") if sheet.tasks[column].noise]
    return [column for column in probes if sheet.tasks[column].noise >= RUINOUS] or probes[-4:]


def swings(sheet: Sheet) -> Floats:
    """How far the noisiest probes' accuracy swings at each site.

    Such models lean to some class by chance, so this shows label skew, whatever the trainers do.
    """
    columns = _noisiest(sheet)
    if len(columns) < 3 or not sheet.counts(0):
        return _nothing(sheet)
    values = sheet.values(0)[:, columns]
    if sheet.tasks[columns[0]].noise < RUINOUS:
        # They differ in skill too, and second differences take that trend out.
        return np.asarray(magnitude(np.diff(values, 2, axis=1)) / math.sqrt(6))
    squares = np.square(values - mean(values, axis=1)[:, None])
    return np.sqrt(total(squares, axis=1) / (len(columns) - 1))


def unrepeatable(sheet: Sheet, peers: Flags, metric: int) -> Floats:
    """Probes without noise are the average under another name, so they must give its result."""
    copies = [column for column in sheet.columns("probe") if not sheet.tasks[column].noise]
    original = sheet.first("global", "base")
    if not copies or original is None:
        return _nothing(sheet)
    columns = [original, *copies]
    values, examples = sheet.values(metric)[:, columns], sheet.claimed[:, columns]
    level = median(values, axis=1)
    # Tasks may be tested on different numbers of examples, and then differ by sampling error.
    variance = np.maximum(level * (sheet.top(metric) - level), sheet.top(metric) / 64)
    unshared = np.abs(1 / examples - 1 / median(examples, axis=1)[:, None])
    gaps = np.abs(centred(values)) - 5 * np.sqrt(variance[:, None] * unshared)
    gap = total(np.maximum(gaps, 0), axis=1)
    one_example = 1.0 if sheet.counts(metric) else sheet.top(metric) / 8
    # The peers show whether the workload itself is repeatable.
    usual = typical((gap * np.sqrt(sheet.sizes))[peers]) / np.sqrt(sheet.sizes)
    return np.asarray(gap / (one_example * (1 / sheet.sizes + 0.002) + 4 * usual))


def flatness(sheet: Sheet, peers: Flags, metric: int) -> Floats:
    """Hardly any task moves this tester off its usual result, where many move its peers."""
    values = sheet.values(metric)
    level = median(values, axis=1)
    moves = np.abs(values - level[:, None]) * sheet.claimed * sheet.metrics[metric].scale
    # A loss may have been rounded, so only plain moves are expected of it.
    least = 0.5 if sheet.counts(metric) else 0.02 * sheet.claimed * sheet.metrics[metric].scale
    like = np.array([task.kind in ("loo", "with") for task in sheet.tasks])
    # Among like models, small moves come from the same few borderline examples.
    telling = np.where(like & (moves < 2.5), 0.25, 1.0) * (moves >= least)
    # A small site, or one that gets nearly all wrong or all right, has less that can move. But a
    # few examples on either side are room enough for the large moves between unlike models.
    room = sheet.sizes * level * (sheet.top(metric) - level)
    usual = float(median(room[peers])) + 1e-12
    expected = _nothing(sheet)
    far = ~like & (np.abs(values - level[:, None]) > sheet.top(metric) / 20)
    for kind, enough in ((~far, usual), (far, min(usual, 8.0))):
        expected += median(total((telling * kind)[peers], 1)) * np.minimum(
            1, np.sqrt(room / enough)
        )
    return np.asarray(expected / ((moves >= 0.5).sum(axis=1) + 1) / FLATNESS)


def disagreement(sheet: Sheet, peers: Flags, metric: int, swing: float) -> Floats:
    """Correlated Agreement far below the peers', on models that plainly differ in quality."""
    merits = sheet.merits(metric)
    consensus = median(merits[peers])
    third = len(consensus) // 3
    if third < 3:
        return _nothing(sheet)
    order = np.argsort(consensus, kind="stable")
    poor, good = mean(merits[:, order[:third]], 1), mean(merits[:, order[-third:]], 1)
    low, high = float(median(poor[peers])), float(median(good[peers]))
    # A site that the good models do not suit has no reason to rank them as the others do. Nor has
    # one that holds so few classes that a model's lean outweighs its skill.
    suited = (good >= (low + high) / 2) & (high - low > max(abs(low), abs(high)) / 3)
    comparable = np.clip(2 - np.maximum(swings(sheet), swing) / 0.1, 0, 1)
    expected = suited * comparable
    if not expected.any():
        return _nothing(sheet)
    shortfall = agreement_shortfall(merits, peers)
    # Noise harms a model on any data, so agreement on the probes alone is enough.
    probed = sheet.columns("global", "probe")
    if len(probed) >= 6:
        shortfall = np.minimum(shortfall, agreement_shortfall(merits[:, probed], peers))
    return np.asarray(np.minimum(1.3 * shortfall, NOT_AT_ONCE) * expected)


def upside_down(sheet: Sheet, peers: Flags, swing: float) -> Floats:
    """Every noisy model far better than the real one, and than it is anywhere else."""
    merits, average = sheet.merits(0), sheet.first("global", "base")
    noisiest = merits[:, _noisiest(sheet)]
    # With two classes, an honest site that holds the other one is the peers' mirror image.
    if noisiest.shape[1] < 4 or average is None or not sheet.counts(0) or swing > 0.18:
        return _nothing(sheet)
    real, noisy = merits[:, average], mean(noisiest, axis=1)
    fall = float(median((real - noisy)[peers]))
    if fall <= abs(float(median(real[peers]))) / 4:
        return _nothing(sheet)
    far_better = noisy - np.maximum(real, median(noisy[peers])) >= fall / 2
    return np.asarray(NOT_AT_ONCE * (far_better & (noisiest.min(axis=1) > real)))


def lattice(sheet: Sheet, peers: Flags, metric: int) -> Floats:
    """Counts that are all a smaller test set's, scaled up."""
    claims = sheet.claimed.max(axis=1)
    fits = [
        _best_fit(np.unique(sums[examples == claim]), claim)
        for sums, examples, claim in zip(sheet.sums[metric], sheet.claimed, claims, strict=True)
    ]
    nats, samples = np.array(fits).T
    # If most testers' counts are coarse, some common tool has rounded them.
    if typical(nats[peers]) > 0:
        return _nothing(sheet)
    # Reports from another system may have been worked back from a rounded accuracy.
    if not sheet.columns("base"):
        for digits in (100, 1000):
            large = peers & (claims >= 3 * digits)
            others_do_not = large.sum() >= 3 and median(nats[large]) == 0
            a_tenth = (claims // 10 == digits) & others_do_not
            nats = np.where((samples == digits) & ~a_tenth, 0.0, nats)
    return np.asarray(nats / LATTICE_NATS)


def _best_fit(counts: Floats, claim: float) -> tuple[float, float]:
    """Minus the log of the chance that honest counts fit a smaller set so well, and its size."""
    counts = counts[(counts > 0) & (counts < claim)]
    if len(counts) < 2 or np.diff(counts).min() < 2:
        return 0.0, 0.0
    best = 0.0, 0.0
    # Scaled counts may have been rounded to nearest, or down, which lets twice as many fit.
    for offset, fits in ((0.0, 1), (0.5, 2)):
        samples = np.arange(1.0, min(claim // 3, LARGEST_SAMPLE) + 1)
        for count in counts:
            steps = (count + offset) * samples / claim
            samples = samples[np.abs(steps - np.rint(steps)) * claim <= 0.5001 * samples]
            if not len(samples):
                break
        else:
            spacing, tries = log(np.array([min(claim / samples[0] / fits, 10), samples[0]]))
            best = max(best, (float((len(counts) - 1) * spacing - tries / 2), float(samples[0])))
    return best


def luck(sheet: Sheet, peers: Flags, metric: int, last: Mapping[str, float]) -> Floats:
    """Success with models that only guess.

    Over the noise, a ruined model favours no class, so its expected accuracy is the same on any
    data. The product of a site's ratios to it therefore exceeds x with a chance of at most 1/x.
    """
    columns = _noisiest(sheet)
    if len(columns) < 3:
        return _nothing(sheet)
    consensus = median(sheet.values(metric)[peers])
    best = int(np.argmax(consensus))
    ruined = sheet.tasks[columns[0]].noise >= RUINOUS
    if not ruined and mean(consensus[columns]) >= consensus[best] / 2:
        return _nothing(sheet)
    values = sheet.values(metric)[:, columns]
    # Those who inflate would raise the estimate of chance. They never score low.
    order = np.argsort(values[peers].min(axis=1), kind="stable")
    chance = float(mean(mean(values[peers][order[: len(order) - len(order) // 3]])))
    # With few classes, one round's probes may all happen to pick a class that the peers lack.
    before = float(mean(np.array([last.get(label(sheet.tasks[c]), 0.0) for c in columns])))
    if metric == 0 and ruined and before > 2 * chance:
        chance = before
    slack = 0.01 + 0.5 / sheet.sizes
    ratios = (values + slack[:, None]) / (np.maximum(chance, consensus[columns]) + slack[:, None])
    if ruined:
        nats = total(log(np.minimum(ratios, 3)), axis=1)
    else:
        # Probes of unknown strength may keep some skill, and more of it on easy data.
        ease = (sheet.values(metric)[:, best] + slack) / (consensus[best] + slack)
        nats = len(columns) * log(ratios.min(axis=1) / np.sqrt(np.maximum(ease, 1)))
    return np.asarray(np.clip(nats / (LUCK_NATS + 3 * chance), 0, NOT_AT_ONCE))


def staleness(sheet: Sheet, peers: Flags, last: Mapping[str, float]) -> Floats:
    """A report much closer to the last round's pooled results than to this round's."""
    columns = [column for column, task in enumerate(sheet.tasks) if label(task) in last]
    if len(columns) < 8:
        return _nothing(sheet)
    values = sheet.values(0)[:, columns]
    before = np.array([last[label(sheet.tasks[column])] for column in columns])
    weights = sheet.counted[peers][:, columns]
    # Liars could drag the mean away from the honest, and skew keeps the median from them.
    now = np.minimum(
        magnitude(values - total(weights * values[peers]) / total(weights)),
        magnitude(values - median(values[peers])),
    )
    grain = 0.5 / sheet.metrics[0].scale / sheet.sizes
    then = magnitude(values - before)
    # Where the models all do alike, a site that lags a round behind is close to them by chance.
    copied = then < magnitude(centred(before[None])) / 4
    return np.asarray(np.minimum(np.sqrt(now / (then + grain) / STALENESS), NOT_AT_ONCE) * copied)
