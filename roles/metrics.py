"""The levelled loss: how well a model tells a site's classes apart, whichever it leans to.

An update leans to the classes that its trainer holds, and under label skew that lean swamps the
plain loss at every other site. So each class's logit is first shifted until the model predicts the
site's own class shares. Classes that the site lacks play no part.
"""

import numpy as np

from fedjury.protocol.evidence import LEVELLED
from fedjury.protocol.tensors import Array

EXAMPLES = 1000
"""More would sharpen no verdict."""
SHIFTS = 3


def levelled_loss(logits: Array, labels: Array) -> int:
    """The mean over the first examples, as `Tally.levelled`. `logits` has a row for each."""
    classes, own, counts = np.unique(labels[:EXAMPLES], return_inverse=True, return_counts=True)
    if len(classes) < 2:
        return 0
    shares = (counts / len(own)).astype(np.float32)[:, None]
    top = LEVELLED.ceiling / LEVELLED.scale
    with np.errstate(all="ignore"):
        scores = logits[:EXAMPLES].T[classes].astype(np.float32, order="C")
        scores += np.log(shares) - scores.mean(axis=1, keepdims=True)
        chances = np.exp(np.maximum(scores - scores.max(axis=0), -60))
        for _ in range(SHIFTS):
            chances /= chances.sum(axis=0)
            chances *= shares / (chances.mean(axis=1, keepdims=True) + 1e-9)
        losses = np.log(chances.sum(axis=0) / chances[own, np.arange(len(own))])
    return round(float(np.fmin(losses, top).mean(dtype=np.float64)) * LEVELLED.scale)
