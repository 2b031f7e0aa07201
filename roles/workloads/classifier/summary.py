"""A model's confusion matrix and score histograms, as one vector that can be summed over sites.

Sums cannot be checked, so every figure here copes with any integers, and none feeds a verdict.
"""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import astuple

from fedjury.protocol.codec import Value
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.privacy.figures import Figures
from fedjury.protocol.tensors import Array

BINS = 64
"""Even in log-odds, since a good model's probabilities crowd at 0 and 1."""
_EDGES = 1 / (1 + np.exp(-np.linspace(-12, 12, BINS - 1)))


def length(classes: int) -> int:
    return classes * (classes + 2 * BINS)


def cells(probabilities: Array, y: Array) -> Array:
    """For each example, the places in which `count` counts it."""
    classes = probabilities.shape[1]
    probabilities = np.nan_to_num(probabilities)
    confusion = y * classes + probabilities.argmax(axis=1)
    each = np.arange(classes)
    histograms = (2 * each + (y[:, None] == each)) * BINS + np.searchsorted(_EDGES, probabilities)
    return np.column_stack([confusion, classes * classes + histograms])


def count(probabilities: Array, y: Array) -> Array:
    """The confusion matrix by true class; then each class's histogram for others and its own."""
    return np.bincount(cells(probabilities, y).ravel(), minlength=length(probabilities.shape[1]))


class Summary(Value, frozen=True):
    """A figure is None where there are no examples to compute it from."""

    confusion: tuple[tuple[int, ...], ...]
    """A row for each true class, a column for each answer."""
    recall: tuple[float | None, ...]
    balanced_accuracy: float | None
    auc: tuple[float | None, ...]
    """The area under each class's ROC curve against all others."""
    mean_auc: float | None


def _mean(figures: Sequence[float | None]) -> float | None:
    known = [figure for figure in figures if figure is not None]
    return sum(known) / len(known) if known else None


def _auc(others: Sequence[int], own: Sequence[int]) -> float | None:
    # sklearn's roc_auc_score gives the same, but importing it would cost the daemon 1.7 s of CPU.
    negatives, positives = (np.cumsum([0.0, *counts[::-1]]) for counts in (others, own))
    pairs = negatives[-1] * positives[-1]
    return float(np.trapezoid(positives, negatives) / pairs) if pairs else None


def summarise(pooled: Sequence[int], classes: int) -> Summary:
    """Raises InvalidError if the vector is not one for this many classes."""
    if len(pooled) != length(classes) or min(pooled) < 0:
        raise InvalidError(f"the pooled counts are not those of {classes} classes")
    cells = [int(cell) for cell in pooled]
    confusion = tuple(tuple(cells[k * classes : (k + 1) * classes]) for k in range(classes))
    histograms = [cells[at : at + BINS] for at in range(classes * classes, len(cells), BINS)]
    recall = tuple(row[k] / sum(row) if any(row) else None for k, row in enumerate(confusion))
    auc = tuple(map(_auc, histograms[::2], histograms[1::2]))
    return Summary(confusion, recall, _mean(recall), auc, _mean(auc))


def _without_negatives(counts: Sequence[int]) -> list[int]:
    """Have neighbours make up for a negative count. Raising it to 0 would invent examples."""
    sums = np.cumsum(counts)
    rising = (np.maximum.accumulate(sums) + np.minimum.accumulate(sums[::-1])[::-1]) // 2
    total = max(0, sums[-1])
    mended: list[int] = np.diff([0, *rising[:-1].clip(0, total), total]).tolist()
    return mended


def figures(pooled: Sequence[int], classes: tuple[str, ...]) -> Figures:
    """The summary as a site stores it. Counts with noise may be negative. Raises InvalidError."""
    size = len(classes)
    rows = np.split(
        np.array(pooled), [*range(size, size**2, size), *range(size**2, len(pooled), BINS)]
    )
    mended = [cell for row in rows for cell in _without_negatives(row.tolist())]
    return Figures(classes, *astuple(summarise(mended, size)))
