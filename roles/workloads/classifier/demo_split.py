"""Partitioning a user's data set among the demo's sites, with a hold-out that none of them gets."""

import csv
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import msgspec
import numpy as np
from msgspec.structs import replace

from fedjury.protocol.errors import FedjuryError
from fedjury.roles.data.arrays import write_arrays
from fedjury.roles.data.columns import names_patient
from fedjury.roles.data.examples import Example, group_of
from fedjury.roles.data.labels import label_key
from fedjury.roles.data.partition import Partition, assign, dirichlet, fit_shares
from fedjury.roles.data.table import Table
from fedjury.roles.workloads.classifier import reading
from fedjury.roles.workloads.classifier.completion import complete, sound
from fedjury.roles.workloads.classifier.settings import ClassifierSettings

HOLDOUT = 0.15
CONCENTRATION = 5.0
"""Mildly uneven, so that no site is left with next to none of a class."""
MIN_PER_SITE = 10
STEPS_PER_ROUND = 25


def _owners(labels: Sequence[str], groups: Sequence[bytes], sites: int, seed: int) -> list[int]:
    """Each example's site, or `sites` for the hold-out."""
    _, y, counts = np.unique(labels, return_inverse=True, return_counts=True)
    random = np.random.default_rng(seed)
    sizes = random.permutation(np.linspace(1, 2, sites))
    shares = fit_shares(dirichlet(CONCENTRATION, sites, len(counts), random), sizes, counts)
    shares = np.vstack([shares * (1 - HOLDOUT), np.full(len(counts), HOLDOUT)])
    owners: list[int] = assign(y, shares, random, np.array(groups)).tolist()
    return owners


def _table_rows(settings: ClassifierSettings, listing: Path) -> Iterator[Sequence[str]]:
    names = [*filter(None, (settings.label, settings.patient_column)), *settings.columns]
    numeric = {name for name, entry in settings.entries.items() if entry.kind == "number"}
    yield names
    for block in reading.data_blocks(settings, Table(listing, names)):
        # With an exponent, since a part may lack the values that showed what "1.234" means.
        columns = [
            [f"{value:.17e}" * (not math.isnan(value)) for value in block.numbers(name)]
            if name in numeric
            else block.text(name)
            for name in names
        ]
        yield from zip(*columns, strict=True)


def _image_rows(settings: ClassifierSettings, examples: Iterable[Example]) -> Iterator[list[str]]:
    width = 3 if settings.patient_column else 2
    yield [settings.image, settings.label, settings.patient_column][:width]
    for example in examples:
        yield [str(Path(example.where).absolute()), example.y, example.group][:width]


def _write_table(path: Path, rows: Iterator[Sequence[str]], wanted: Sequence[bool]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(next(rows))
        writer.writerows(row for row, keep in zip(rows, wanted, strict=True) if keep)


def _tuned(settings: ClassifierSettings, sizes: Sequence[int]) -> ClassifierSettings:
    """Small data gets more testing and more epochs, so that a short demo shows something."""
    fraction = 0.2 if min(sizes) >= 100 else 0.35
    steps = math.ceil(np.mean(sizes) * (1 - fraction) / settings.batch_size)
    return replace(
        settings,
        test_fraction=fraction,
        min_test_examples=max(1, min(settings.min_test_examples, min(sizes) // 6)),
        epochs=min(10, math.ceil(STEPS_PER_ROUND / steps)),
    )


def split_for_demo(
    path: Path, label: str | None, sites: int, seed: int, out: Path, patient: str | None = None
) -> Partition:
    """Write the parts under `out`. Images are listed, not copied. Raises FedjuryError.

    Unless `patient` names the column, one with a name like "patient_id" is taken for it.
    """
    if not path.exists():
        raise FedjuryError(f"there is nothing at {path}; check the path")
    listing = reading.table_at(path, label or "")
    if listing and patient is None:
        columns = Table(listing, [label or "label"]).columns
        patient = next(filter(names_patient, columns), None)
    draft = ClassifierSettings(label=label or "", patient=patient or False)
    settings = complete(draft, path)

    listed, groups = [], []
    for example in sound(reading.named_examples(settings, path), path):
        groups.append(group_of(example))
        listed.append(example._replace(x=None, identity=b"", source=b""))
    owners = _owners([label_key(example.y) for example in listed], groups, sites, seed)
    sizes = Counter(owners)
    if min(sizes[site] for site in range(sites)) < MIN_PER_SITE or not sizes[sites]:
        raise FedjuryError(
            f"the {len(set(groups))} distinct examples or patients in {path} are too few for "
            f"{sites} sites; give more data or fewer nodes"
        )

    out.mkdir(parents=True, exist_ok=True, mode=0o700)
    names = [*(f"site-{site}" for site in range(sites)), "holdout"]
    paths = [out / f"{name}.{'npz' if reading.is_arrays(path) else 'csv'}" for name in names]
    if path.resolve() in [part.resolve() for part in paths]:
        raise FedjuryError(f"the demo would overwrite {path}; choose another folder for its output")
    if not (reading.is_arrays(path) or settings.columns):
        settings = replace(
            settings, image=settings.image or "file", label=settings.label or "label"
        )
    for number, part in enumerate(paths):
        wanted = [owner == number for owner in owners]
        if reading.is_arrays(path):
            found = sound(reading.named_examples(settings, path), path)
            write_arrays(part, itertools.compress(found, wanted), sizes[number])
        elif listing and settings.columns:
            _write_table(part, _table_rows(settings, listing), wanted)
        else:
            _write_table(part, _image_rows(settings, listed), wanted)
    settings = _tuned(settings, [sizes[site] for site in range(sites)])
    return Partition(tuple(paths[:-1]), paths[-1], msgspec.to_builtins(settings))
