"""Partitioning one data set among sites, with Dirichlet label skew, for demos and experiments."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedjury.protocol.tensors import Array

FITTING_STEPS = 200


class Partition(NamedTuple):
    sites: tuple[Path, ...]
    holdout: Path | None
    """Examples that no site gets."""
    settings: dict[str, Any]
    """For the workload that is to read these files."""


def dirichlet(concentration: float, rows: int, size: int, random: np.random.Generator) -> Array:
    """Rows that each add up to 1. A lower concentration is more uneven; infinity is even."""
    if math.isinf(concentration):
        return np.full((rows, size), 1 / size)
    return random.dirichlet(np.full(size, min(concentration, 1e9)), rows)


def fit_shares(mixes: Array, sizes: Array, counts: Array) -> Array:
    """By site and class: shares near the `mixes` that give the sites their relative `sizes`.

    This is iterative proportional fitting. `counts` has each class's number of examples.
    """
    shares = mixes + 1e-12
    for _ in range(FITTING_STEPS):
        shares *= (sizes / np.maximum(shares @ counts, 1e-300))[:, None]
        shares /= shares.sum(axis=0)
    return shares


def assign(
    labels: Array, shares: Array, random: np.random.Generator, groups: Array | None = None
) -> Array:
    """Each example's site. `shares` are by site and class, and relative within a class.

    Without `groups`, each example is drawn independently. With them, a group stays whole and goes
    by its first label, and each site gets its share of a class's groups to within one.
    """
    edges = np.cumsum(shares, axis=0)
    if groups is None:
        return _sites_at(edges[:, labels], random.random(len(labels)))
    _, firsts, group_of = np.unique(groups, return_index=True, return_inverse=True)
    sites = np.zeros(len(firsts), np.intp)
    for label in np.unique(labels[firsts]):
        members = np.flatnonzero(labels[firsts] == label)
        positions = (random.permutation(len(members)) + random.random()) / len(members)
        sites[members] = _sites_at(edges[:, [label]], positions)
    return sites[group_of]


def _sites_at(edges: Array, positions: Array) -> Array:
    return np.asarray((edges <= positions * edges[-1]).sum(axis=0))
