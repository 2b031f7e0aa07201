"""Dealing a scenario's data to its sites, uneven in size and in the mix of classes."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from fedjury.node.simulation.pool import (
    Pool,
    completed,
    for_arrays,
    read_pool,
    write_digits,
    write_part,
)
from fedjury.node.simulation.scenario import BUNDLED, Scenario
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.tensors import Array
from fedjury.roles.data.labels import label_key
from fedjury.roles.runtime.workspace import existing
from fedjury.roles.workloads.classifier.settings import ClassifierSettings

SMALLEST = 0.2
"""Of the mean size. A Dirichlet draw alone would leave some sites with nothing."""
FITTINGS = 200


@dataclass(frozen=True)
class Partition:
    sites: tuple[Path, ...]
    holdout: Path | None
    settings: dict[str, Any]


def deal(scenario: Scenario, folder: Path) -> Partition:
    """Write each site's part into the folder. Raises FedjuryError."""
    data = scenario.data
    given = Path(data.holdout) if data.holdout and isinstance(data.holdout, str) else None
    if data.parts:
        parts = tuple(existing(Path(part)) for part in data.parts)
        return Partition(parts, given and existing(given), scenario.job.spec.settings)

    source = write_digits(folder / "digits.npz") if data.source == BUNDLED else Path(data.source)
    settings = completed(scenario.job.spec.settings, source)
    random = np.random.default_rng(scenario.seed)
    train = read_pool(settings, source)
    if 0 < data.limit < len(train):
        train = _split(train, data.limit / len(train), random)[0]
    held = read_pool(settings, given) if given else None
    if not isinstance(data.holdout, str) and data.holdout:
        held, train = _split(train, data.holdout, random)
        if not len(held):
            raise FedjuryError("the hold-out would be empty; raise `holdout`, or set it to 0")
    if data.test:
        test = read_pool(settings, Path(data.test))
    else:
        test, train = _split(train, settings.test_fraction + settings.final_fraction, random)

    classes = np.bincount(np.concatenate([train.y, test.y]), minlength=len(settings.class_names))
    shares = _shares(scenario, settings, classes, random)
    trainers, testers = _owners(train, shares, random), _owners(test, shares, random)
    paths = []
    for number, name in enumerate(scenario.sites.names):
        own = train[trainers == number], test[testers == number]
        if not any(own):
            raise FedjuryError(
                f"{len(train) + len(test)} examples leave {name} with none; "
                "give more data, fewer sites or a higher `size_concentration`"
            )
        paths.append(write_part(folder / f"{name}.npz", settings, *own))
    if scenario.job.testing:
        sizes = np.bincount(testers, minlength=len(paths))[-len(scenario.sites.having("tester")) :]
        if sizes.max() < settings.min_test_examples:
            raise FedjuryError(
                f"no tester gets the {settings.min_test_examples} test examples that it needs to "
                "report; give more data or fewer sites, or lower `min_test_examples`"
            )
    holdout = write_part(folder / "holdout.npz", settings, held, None) if held else None
    return Partition(tuple(paths), holdout, for_arrays(settings))


def _split(pool: Pool, share: float, random: np.random.Generator) -> tuple[Pool, Pool]:
    """That share of the groups, and the rest."""
    groups = random.permutation(np.unique(pool.groups))
    chosen = np.isin(pool.groups, groups[: round(share * len(groups))])
    return pool[chosen], pool[~chosen]


def _dirichlet(concentration: float, rows: int, size: int, random: np.random.Generator) -> Array:
    if math.isinf(concentration):
        return np.full((rows, size), 1 / size)
    return random.dirichlet(np.full(size, min(concentration, 1e9)), rows)


def _shares(
    scenario: Scenario, settings: ClassifierSettings, classes: Array, random: np.random.Generator
) -> Array:
    """By site and class: the site's share of that class."""
    data, names = scenario.data, scenario.sites.names
    sizes = _dirichlet(data.size_concentration, 1, len(names), random)[0]
    sizes = np.maximum(sizes, SMALLEST / len(names))
    mixes = _dirichlet(data.label_concentration, len(names), len(classes), random) + 1e-12
    labels = [label_key(name) for name in settings.class_names]
    held: dict[int, int] = {}
    for holder in data.sole_holders:
        if (label := label_key(str(holder.label))) not in labels:
            raise FedjuryError(f"the data has no class {holder.label!r}; mend the sole holder's")
        if labels.index(label) in held:
            raise FedjuryError(f"the class {holder.label!r} has two sole holders; remove one")
        held[labels.index(label)] = names.index(holder.site)
        if holder.nothing_else:
            sizes[names.index(holder.site)] = 0
    common = [label for label, count in enumerate(classes) if count and label not in held]
    if common and not sizes.any():
        raise FedjuryError("no site is left to take the other classes; add one")
    # Scale rows and columns in turn, until the sites have their sizes and every class is used up.
    fitted = mixes[:, common]
    for _ in range(FITTINGS if common else 0):
        fitted *= (sizes / np.maximum(fitted @ classes[common], 1e-300))[:, None]
        fitted /= fitted.sum(axis=0)
    shares = np.zeros(mixes.shape)
    shares[:, common] = fitted
    shares[list(held.values()), list(held)] = 1
    return shares


def _owners(pool: Pool, shares: Array, random: np.random.Generator) -> Array:
    """Each example's site. A group goes by its first example's class."""
    _, firsts, places = np.unique(pool.groups, return_index=True, return_inverse=True)
    owners = np.zeros(len(firsts), np.intp)
    for label in np.unique(pool.y[firsts]):
        members = np.flatnonzero(pool.y[firsts] == label)
        positions = (random.permutation(len(members)) + random.random()) / len(members)
        edges = np.cumsum(shares[:, label])
        owners[members] = np.searchsorted(edges, positions * edges[-1], side="right")
    return owners[places]
