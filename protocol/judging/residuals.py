"""Noise in a report: results that differ where the models are alike.

A site with unusual data departs from its peers too, and by any amount. But it departs in
proportion: little where the models are alike, much where they differ, and in all metrics together.
Added noise does not. So each test here divides by what the site's other results would excuse.
"""

import numpy as np

from fedjury.protocol.judging.agreement import agreement_shortfall
from fedjury.protocol.judging.arithmetic import (
    Flags,
    Floats,
    centred,
    magnitude,
    mean,
    median,
    total,
    typical,
)
from fedjury.protocol.judging.sheet import Sheet

# What honest sites rarely exceed; measured with the rig.
ROUGH = 0.38
ROUGH_WITHOUT_EXCUSES = 1.5

LEAST_TASKS = 4
LEAST_TASKS_FOR_A_FIT = 6
"""With fewer, a site's loss can stand still by chance, above all where it is weighted by class."""
SPARED = 0.2
"""The share of tasks on which a site may stand out freely, such as those about its own update."""
ACCURACY_PER_NAT = 0.25
"""How far accuracy may always stray for a given change in cross-entropy."""


def sampling_scale(sheet: Sheet, peers: Flags) -> Floats:
    """How widely a site of each size should scatter.

    Sampling error falls with size and unusual data does not. Giving each half is within a factor
    of sqrt(2), or lenient, whichever of them dominates.
    """
    return np.asarray(np.sqrt(1 / sheet.sizes + 1 / median(sheet.sizes[peers])))


def _scatter(values: Floats, scale: Floats, peers: Flags) -> Floats:
    """By task: the mean departure of the quieter two thirds of the peers."""
    ordered = np.sort(np.abs(values[peers]) / scale[peers, None], axis=0)
    return mean(ordered[: max(2, 2 * len(ordered) // 3)])


def near_and_far(sheet: Sheet, peers: Flags) -> tuple[list[int], list[int]]:
    """The tasks whose models are like the average, and those that are not."""
    near = sheet.columns("global", "loo", "with")
    probes = [c for c in sheet.columns("probe") if sheet.tasks[c].noise]
    mild = []
    if len(near) > 1:
        values = sheet.values(sheet.finest)
        moved = values - median(values[:, near], axis=1)[:, None]
        scatter = _scatter(moved, sampling_scale(sheet, peers), peers)
        same_examples = (sheet.claimed[peers] == sheet.claimed[peers][:, near[:1]]).all(axis=0)
        mild = [c for c in probes if same_examples[c] and scatter[c] <= 2 * median(scatter[near])]
    return near + mild, sheet.columns("solo") + [c for c in probes if c not in mild]


def _relative(own: Floats, floor: Floats, scale: Floats, peers: Flags) -> Floats:
    """As a multiple of what is typical of the peers, or of `floor` if that is next to nothing."""
    usual = typical((own / scale)[peers]) * scale
    return np.asarray(own / np.sqrt(usual * usual + floor * floor))


def _floor(sheet: Sheet, metric: int) -> Floats:
    """What one example in a hundred changing sides, or half of one, would do."""
    unit = 1.0 if sheet.counts(metric) else sheet.top(metric) / 4
    return np.asarray(unit * np.sqrt(0.01 / sheet.sizes + 0.25 / (sheet.sizes * sheet.sizes)))


def _residuals(values: Floats, scale: Floats, peers: Flags) -> Floats:
    """What neither the tester's level nor the task's explains; disputed tasks count for less."""
    values = centred(values)
    residuals = centred(values - median(values[peers]))
    scatter = _scatter(residuals, scale, peers) + 1e-12
    return np.asarray(residuals / np.maximum(scatter / median(scatter), 1))


def roughness(sheet: Sheet, peers: Flags, metric: int) -> Floats:
    """Scatter over like models, against the peers', less all that would excuse it."""
    near, far = near_and_far(sheet, peers)
    if len(near) < LEAST_TASKS:
        return np.zeros(len(sheet.testers))
    scale, floor = sampling_scale(sheet, peers), _floor(sheet, metric)
    values = sheet.values(metric)
    # Close to 0% or 100% a share has no room to move. This stretches both ends.
    level = (np.sqrt(values) - np.sqrt(1 - values)) / 2 if sheet.counts(metric) else values
    rough = _relative(
        magnitude(_residuals(level[:, near], scale, peers), SPARED), floor, scale, peers
    )
    if sheet.counts(metric):
        # One borderline example changing sides is no scatter, however still the peers are.
        moved_examples = magnitude(centred(values[:, near]), SPARED) * sheet.sizes
        rough *= np.clip(moved_examples - 1, 0, 1)
    # The fewer the trainers, the less alike the averages, and the less is known of the scatter.
    doubt = 1 + (6 + 60 / len(near)) / len(near)
    if len(far) < LEAST_TASKS:
        return rough / doubt / ROUGH_WITHOUT_EXCUSES
    moved = values[:, far] - median(values[:, near], axis=1)[:, None]
    unusual = _relative(magnitude(moved - median(moved[peers])), floor, scale, peers)
    rough *= _unmirrored(sheet, peers, level) / np.sqrt(np.maximum(unusual, 1)) / doubt
    rough *= 1 + np.minimum(agreement_shortfall(values, peers), 1)
    return np.asarray(rough / max(ROUGH, 1.6 * float(typical(rough[peers]))))


def _unmirrored(sheet: Sheet, peers: Flags, values: Floats) -> Floats:
    """From 0 to 1. An update that suits a site does well there alone, and is missed when left out.

    So an honest site's departures on those two kinds of task mirror each other. Noise does not.
    """
    solos, left_out = sheet.subjects("solo"), sheet.subjects("loo")
    trainers = [name for name in left_out if name in solos]
    if len(trainers) < 3:
        return np.ones(len(values))

    def departures(columns: list[int]) -> Floats:
        own = values[:, columns] - median(values[peers][:, columns])
        return own - mean(own, axis=1)[:, None]

    alone, without = (departures([kind[name] for name in trainers]) for kind in (solos, left_out))
    norm = np.sqrt(total(alone * alone, 1) * total(without * without, 1)) + 1e-12
    return np.clip(1 + total(alone * without, 1) / norm, 0, 1)


def unexplained_by_loss(sheet: Sheet, peers: Flags) -> Floats:
    """Scatter in accuracy over like models that the site's own loss does not account for."""
    near, _ = near_and_far(sheet, peers)
    loss = sheet.named("loss")
    if loss is None or not sheet.counts(0) or len(near) < LEAST_TASKS_FOR_A_FIT:
        return np.zeros(len(sheet.testers))
    scale, floor = sampling_scale(sheet, peers), _floor(sheet, 0)
    accuracies, losses = centred(sheet.values(0)[:, near]), centred(sheet.values(loss)[:, near])
    squares = losses * losses
    weights = 1 / (squares + median(squares, axis=1)[:, None] + 1e-12)
    slope = total(weights * accuracies * losses, 1) / (total(weights * squares, 1) + 1e-12)
    rest = magnitude(centred(accuracies - np.minimum(slope, 0)[:, None] * losses), SPARED)
    movement = magnitude(losses, SPARED)
    unusual = _relative(movement, np.full(len(rest), 1e-6), scale, peers)
    by_peers = _relative(rest, floor, scale, peers) / np.maximum(unusual, 1)
    excused = ACCURACY_PER_NAT * movement
    by_itself = rest / np.sqrt(excused * excused + floor * floor)
    # A class on the edge of being learnt flips with little change in loss, but not at random.
    at_random = np.minimum(2 * _unmirrored(sheet, peers, sheet.values(0)), 1)
    return np.asarray(np.minimum(by_peers, by_itself) * at_random / (0.75 + 5 / len(near)))
