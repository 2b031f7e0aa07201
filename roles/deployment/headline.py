"""The one figure by which a model is judged at a site."""

from collections.abc import Sequence

from fedjury.protocol.job import WorkloadSpec

FEW = 5
"""A figure over fewer patients of a class says next to nothing."""
RARE = 4
"""A class is rare if another is more than so many times as common."""


def is_classifier(spec: WorkloadSpec) -> bool:
    """Whether it has classes, and is first of all measured by its right answers."""
    return bool(spec.classes) and [
        (m.ceiling, m.scale, m.higher_is_better) for m in spec.metrics[:1]
    ] == [(1, 1, True)]


def has_rare_class(counts: Sequence[int]) -> bool:
    return any(count > 0 and RARE * count < max(counts) for count in counts)


def balanced_classes(counts: Sequence[int], balance: bool = False) -> list[int]:
    """Those whose mean recall is the headline, for a site with these counts; none for accuracy.

    Plain accuracy would reward a model that never finds a rare class. A mean that took in a class
    of one or two patients would turn on them.
    """
    present = [k for k, count in enumerate(counts) if count >= FEW]
    uneven = balance or has_rare_class([counts[k] for k in present])
    return present if uneven and len(present) > 1 else []
