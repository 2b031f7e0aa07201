"""A classifier's answers under a site's own calibration and threshold."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax

from fedjury.protocol.tensors import Array
from fedjury.roles.deployment.findings import Adaptation, Tuning
from fedjury.roles.pytorch.evaluator import Evaluator

SHIFT_DEVIATION = 4.0
"""Of the prior on each shift. It keeps the shift of a class that the site lacks finite."""


def logits_of(evaluator: Evaluator, module: torch.nn.Module) -> Array:
    batches = [outputs.double().cpu() for outputs, _ in evaluator.outputs(module)]
    return torch.cat(batches).nan_to_num(0, 1e6, -1e6).numpy()


def answers(logits: Array, tuning: Tuning, classes: Sequence[str]) -> tuple[Array, Array]:
    """Each example's probabilities, and the index of its answer."""
    weights: Sequence[float] = (1,)
    if adaptation := tuning.adaptation:
        logits, weights = adaptation.scale * logits + adaptation.shifts, adaptation.weights
    probabilities = softmax(logits, axis=1)
    votes = probabilities * weights
    if tuning.threshold is not None:
        positive = classes.index(tuning.positive)
        votes[:, positive] = np.where(probabilities[:, positive] >= tuning.threshold, np.inf, -1)
    return probabilities, votes.argmax(axis=1)


def adapt(logits: Array, y: Array, balanced: Sequence[int]) -> Adaptation:
    """Recalibrate by maximum likelihood, and weigh the answers for the headline figure.

    The scale is at most 1, since a model is too sure on the examples that it trained on.
    """
    classes = logits.shape[1]

    def cost(point: Array) -> tuple[float, Array]:
        logs, pull = (
            log_softmax(point[0] * logits + point[1:], axis=1),
            point[1:] / SHIFT_DEVIATION**2,
        )
        errors = np.exp(logs)
        errors[np.arange(len(y)), y] -= 1
        loss = pull @ point[1:] / 2 - logs[np.arange(len(y)), y].sum()
        return loss, np.append((errors * logits).sum(), errors.sum(axis=0) + pull)

    bounds = [(0, 1), *[(None, None)] * classes]
    best = minimize(cost, np.append(1.0, np.zeros(classes)), jac=True, bounds=bounds).x.tolist()
    counts = np.bincount(y, minlength=classes).clip(1)
    weights = [float(counts.max() / counts[k]) if k in balanced else 1.0 for k in range(classes)]
    return Adaptation(best[0], tuple(best[1:]), tuple(weights))
