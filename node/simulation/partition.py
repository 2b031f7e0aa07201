"""Partitioning a scenario's data among its sites, uneven in size and in the mix of classes."""

from pathlib import Path

import numpy as np

from fedjury.node.demo.digits import read_digits
from fedjury.node.simulation.examples import (
    Examples,
    completed,
    for_arrays,
    read_examples,
    write_part,
)
from fedjury.node.simulation.scenario import BUNDLED, Scenario
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.tensors import Array
from fedjury.roles.data.labels import label_key
from fedjury.roles.data.partition import Partition, assign, dirichlet, fit_shares
from fedjury.roles.runtime.workspace import existing
from fedjury.roles.workloads.classifier.settings import ClassifierSettings

SMALLEST = 0.2
"""Of the mean size. A Dirichlet draw alone would leave some sites with nothing."""


def partition_data(scenario: Scenario, folder: Path) -> Partition:
    """Write each site's part into the folder. Raises FedjuryError."""
    data = scenario.data
    given = Path(data.holdout) if data.holdout and isinstance(data.holdout, str) else None
    if data.parts:
        parts = tuple(existing(Path(part)) for part in data.parts)
        return Partition(parts, given and existing(given), scenario.job.spec.settings)

    source = Path(data.source)
    if data.source == BUNDLED:
        source, (x, y) = folder / "digits.npz", read_digits()
        np.savez(source, x=x, y=y)
    settings = completed(scenario.job.spec.settings, source)
    random = np.random.default_rng(scenario.seed)
    train = read_examples(settings, source)
    if 0 < data.limit < len(train):
        train = _split(train, data.limit / len(train), random)[0]
    held = read_examples(settings, given) if given else None
    if not isinstance(data.holdout, str) and data.holdout:
        held, train = _split(train, data.holdout, random)
        if not len(held):
            raise FedjuryError("the hold-out would be empty; raise `holdout`, or set it to 0")
    if data.test:
        test = read_examples(settings, Path(data.test))
    else:
        test, train = _split(train, settings.test_fraction + settings.final_fraction, random)

    classes = np.bincount(np.concatenate([train.y, test.y]), minlength=len(settings.class_names))
    shares = _shares(scenario, settings, classes, random)
    trainers, testers = (assign(part.y, shares, random, part.groups) for part in (train, test))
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
    return Partition(tuple(paths), holdout, for_arrays(settings, scenario.job.settings))


def _split(
    examples: Examples, share: float, random: np.random.Generator
) -> tuple[Examples, Examples]:
    """That share of the groups, and the rest."""
    groups = random.permutation(np.unique(examples.groups))
    chosen = np.isin(examples.groups, groups[: round(share * len(groups))])
    return examples[chosen], examples[~chosen]


def _shares(
    scenario: Scenario, settings: ClassifierSettings, classes: Array, random: np.random.Generator
) -> Array:
    """By site and class: the site's share of that class."""
    data, names = scenario.data, scenario.sites.names
    sizes = dirichlet(data.size_concentration, 1, len(names), random)[0]
    sizes = np.maximum(sizes, SMALLEST / len(names))
    mixes = dirichlet(data.label_concentration, len(names), len(classes), random)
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
    shares = np.zeros(mixes.shape)
    shares[:, common] = fit_shares(mixes[:, common], sizes, classes[common])
    shares[list(held.values()), list(held)] = 1
    return shares
