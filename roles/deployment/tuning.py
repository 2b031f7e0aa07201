"""A model as a site uses it: with its own weights, calibration or threshold."""

from collections.abc import Sequence

import numpy as np
import torch

from fedjury.protocol.tensors import Array
from fedjury.protocol.tuning import Adaptation, Tuning
from fedjury.roles.pytorch.evaluator import Evaluator
from fedjury.roles.pytorch.network import Network
from fedjury.roles.runtime.workspace import Workspace

SHIFT_DEVIATION = 4.0
"""Of the prior on each shift. It keeps the shift of a class that the site lacks finite."""


def restore(
    workspace: Workspace, network: Network, job: bytes, model: bytes, tuning: Tuning
) -> None:
    """Raises FedjuryError."""
    local = workspace.local(job)
    if tuning.own:
        network.module.load_state_dict(local.own(tuning.own))
    else:
        workspace.restore(network, model, local.latest())


def logits_of(evaluator: Evaluator, module: torch.nn.Module) -> torch.Tensor:
    batches = [outputs.cpu().double() for outputs, _ in evaluator.outputs(module)]
    return torch.cat(batches).nan_to_num(0, 1e6, -1e6)


def answers(
    logits: torch.Tensor, tuning: Tuning, classes: Sequence[str]
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each example's probabilities, and the index of its answer."""
    weights: Sequence[float] = (1,)
    if adaptation := tuning.adaptation:
        logits = adaptation.scale * logits + logits.new_tensor(adaptation.shifts)
        weights = adaptation.weights
    probabilities = logits.softmax(1)
    votes = probabilities * logits.new_tensor(weights)
    if tuning.threshold is not None:
        is_positive = torch.tensor([name == tuning.positive for name in classes])
        forced = torch.where(probabilities >= tuning.threshold, torch.inf, -1)
        votes = torch.where(is_positive, forced, votes)
    return probabilities, votes.argmax(1)


def metric_values(
    evaluator: Evaluator, module: torch.nn.Module, tuning: Tuning, classes: Sequence[str], y: Array
) -> Array:
    """As in `Results`, with the first metric that of the tuned answers."""
    values = evaluator.results(module).values
    if tuning.rereads_logits and len(y):
        values[0] = answers(logits_of(evaluator, module), tuning, classes)[1].numpy() == y
    return values


def adapt(logits: Array, y: Array, balanced: Sequence[int]) -> Adaptation:
    """Recalibrate by maximum likelihood, and weigh the answers for the headline figure.

    The scale is at most 1, since a model is too sure on the examples that it trained on.
    """
    from scipy.optimize import minimize  # Slow, and every worker imports this module.
    from scipy.special import log_softmax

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
