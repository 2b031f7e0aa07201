"""The weighted fair sampler of Lo et al., "Blockchain-based Trustworthy Federated Learning
Architecture": a class is drawn in inverse proportion to how common it is in the federation."""

from collections.abc import Sequence

import numpy as np

from fedjury.protocol.tensors import Array

MAX_RATIO = 50
"""No class weighs more than this many times another. Pooled counts cannot be checked, so a site
could otherwise make one class all that the others train on."""


def class_weights(counts: Sequence[int]) -> Array:
    """The sum of the counts over each class's own."""
    clamped = np.maximum(np.array(counts, np.float64), max(max(counts) / MAX_RATIO, 1))
    weights: Array = clamped.sum() / clamped
    return weights


def loss_weights(counts: Sequence[int]) -> Array:
    """The same, scaled so that the average example weighs 1."""
    weights = class_weights(counts)
    scaled: Array = weights / np.average(weights, weights=counts if any(counts) else None)
    return scaled
