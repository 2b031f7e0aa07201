"""The final model, class by class."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedjury.node.deployment.pooled import class_auc
from fedjury.protocol.privacy.figures import Figures
from fedjury.roles.deployment.rates import Figure, Rates, rates

MOST_IN_MATRIX = 16


@dataclass(frozen=True)
class Class:
    index: int
    name: str
    examples: int
    recall: float | None
    auc: Figure | None
    rates: Rates


@dataclass(frozen=True)
class Cell:
    count: int
    is_right: bool
    shade: int
    """From 0 to 4."""


class Classes:
    def __init__(self, figures: Figures, noise: float = 0) -> None:
        """`noise` is the variance in each count."""
        confusion = figures.confusion
        every = [
            Class(
                k,
                name,
                sum(confusion[k]),
                figures.recall[k],
                class_auc(figures, k, noise),
                rates(confusion, k, noise=noise),
            )
            for k, name in enumerate(figures.classes)
        ]
        self.count = len(every)
        self.examples = sum(c.examples for c in every)
        self.balanced_accuracy = figures.balanced_accuracy
        self.weakest = sorted(every, key=lambda c: (c.recall is None, c.recall))
        self.in_matrix = [every[k] for k in _most_confused(confusion)]
        longest = max((len(c.name) for c in self.in_matrix), default=0)
        self.numbered = longest > (12 if self.count <= 4 else 3)
        """Whether the matrix's columns have no room for the names."""
        self.matrix = [
            [_cell(true, answer, confusion[true.index][answer.index]) for answer in self.in_matrix]
            for true in self.in_matrix
        ]


def _most_confused(confusion: Sequence[Sequence[int]]) -> list[int]:
    """All classes if they fit; else both sides of the commonest mistakes."""
    if len(confusion) <= MOST_IN_MATRIX:
        return list(range(len(confusion)))
    mistakes = [
        (count, true, answer)
        for true, row in enumerate(confusion)
        for answer, count in enumerate(row)
        if count and true != answer
    ]
    chosen: set[int] = set()
    for _, true, answer in sorted(mistakes, key=lambda mistake: -mistake[0]):
        if len(chosen | {true, answer}) > MOST_IN_MATRIX:
            break
        chosen |= {true, answer}
    return sorted(chosen)


def _cell(true: Class, answer: Class, count: int) -> Cell:
    """Mistakes are shaded on a finer scale: one case in ten is already a lot."""
    bounds = (0, 0.5, 0.75, 0.9) if true is answer else (0, 0.03, 0.1, 0.25)
    return Cell(count, true is answer, sum(count > bound * true.examples for bound in bounds))
