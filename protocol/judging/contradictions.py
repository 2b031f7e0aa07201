"""Signs that a tester contradicts itself, which no data can make it do.

Each rests on something that most workloads obey, and is off unless the peers' reports obey it.
"""

from collections.abc import Mapping

import numpy as np

from fedjury.protocol.judging.arithmetic import Flags, Floats, mean, median
from fedjury.protocol.judging.plan import RUINOUS
from fedjury.protocol.judging.reputation import NOT_AT_ONCE
from fedjury.protocol.judging.sheet import Sheet

Results = dict[str, tuple[bytes, tuple[float, ...]]]
"""By tester: its data's mark, and the mean of each metric."""

LEAST_LOSS = 0.693
"""A wrong answer gives the true class a half at most, so its cross-entropy is at least log 2."""
SURPLUS = 0.005
"""Honest sites show a fifth of this at most; measured with the rig."""


def results_for(sheet: Sheet, weights: Mapping[str, int], data: Mapping[str, bytes]) -> Results:
    """What the testers said of this average of the updates, if it was one of the tasks."""
    for column, task in enumerate(sheet.tasks):
        if task.weights == weights and not (task.noise or task.examples):
            rows = zip(sheet.testers, _means(sheet, column).tolist(), strict=True)
            return {name: (data[name], tuple(means)) for name, means in rows if name in data}
    return {}


def _means(sheet: Sheet, column: int) -> Floats:
    return np.stack([sheet.values(n)[:, column] for n in range(len(sheet.metrics))], axis=1)


def recanted(sheet: Sheet, peers: Flags, before: Results, data: Mapping[str, bytes]) -> Floats:
    """Each tester reported on the committed model a round ago too, as that round's average."""
    said = {name: means for name, (mark, means) in before.items() if data.get(name) == mark}
    base, known = sheet.first("base"), np.array([name in said for name in sheet.testers])
    if base is None or not known.any():
        return np.zeros(len(sheet.testers))
    now = _means(sheet, base)
    then = np.array([said.get(name, own) for name, own in zip(sheet.testers, now, strict=True)])
    tops = np.array([sheet.top(metric) for metric in range(len(sheet.metrics))])
    gaps = (np.abs(now - then) / tops).max(axis=1)
    # Some workloads test at random. A site that gets all right or all wrong cannot show that.
    telling = known & peers & ((now > 0) & (now < tops)).all(axis=1)
    repeating = int((telling & (gaps < 1e-5)).sum())
    if repeating < 2 or 2 * repeating <= telling.sum():
        return np.zeros(len(sheet.testers))
    return np.asarray(np.minimum(gaps / (2 / sheet.sizes + 0.002), NOT_AT_ONCE))


def _accuracy_and_loss(sheet: Sheet) -> tuple[Floats, Floats, float] | None:
    loss = sheet.named("loss")
    if loss is None or sheet.named("accuracy") != 0 or not sheet.counts(0):
        return None
    return sheet.values(0), sheet.values(loss), sheet.top(loss)


def surplus(sheet: Sheet, peers: Flags) -> Floats:
    """A ruined model is sure of itself, so its loss is at the ceiling wherever it is wrong.

    Accuracy and the loss's share of the ceiling then add up to 1, and inflated ones to more.
    """
    ruined = [column for column, task in enumerate(sheet.tasks) if task.noise >= RUINOUS]
    if len(ruined) < 4 or not (figures := _accuracy_and_loss(sheet)):
        return np.zeros(len(sheet.testers))
    accuracy, loss, ceiling = figures
    # A narrow win costs some loss too.
    over = accuracy * (1 - LEAST_LOSS / ceiling) + loss / ceiling - 1
    over = np.sort(over[:, ruined], axis=1)[:, 1]
    sure = -0.1 < median(over[peers]) <= 0
    return np.asarray(np.clip(over / SURPLUS, 0, NOT_AT_ONCE) * sure)


def too_little_loss(sheet: Sheet, peers: Flags) -> Floats:
    """More wrong answers than the loss can pay for, and most of them where the loss is least.

    A loss that is weighted by class can show the first, and a site with unusual data the second.
    """
    third = len(sheet.tasks) // 3
    if third < 2 or not (figures := _accuracy_and_loss(sheet)):
        return np.zeros(len(sheet.testers))
    accuracy, loss, _ = figures
    unpaid = np.sort(1 - accuracy - loss / LEAST_LOSS, axis=1)[:, -2]
    by_loss = np.take_along_axis(accuracy, np.argsort(loss, axis=1, kind="stable"), axis=1)
    rise = mean(by_loss[:, -third:], axis=1) - mean(by_loss[:, :third], axis=1)
    strength = np.clip(np.minimum(unpaid / 0.01, rise / 0.03), 0, NOT_AT_ONCE)
    return np.asarray(strength * (median(unpaid[peers]) <= 0))
