"""The classifier's examples, from whichever kind of data a site has."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from fedjury.protocol.errors import FedjuryError
from fedjury.roles.classifier.settings import ClassifierSettings
from fedjury.roles.data import images, table
from fedjury.roles.data.arrays import read_arrays
from fedjury.roles.data.examples import Example
from fedjury.roles.data.features import Features
from fedjury.roles.data.folders import entries
from fedjury.roles.data.labels import label_key
from fedjury.roles.data.problems import DataError, Problem, quoted
from fedjury.roles.data.table import Row, Table

FAR = 100
"""Spreads from the center. If most examples lie further out, their units are not the job's."""
SAMPLE = 200

A = TypeVar("A")
B = TypeVar("B")


def each(read: Callable[[A], B], items: Iterable[A | Problem]) -> Iterator[B | Problem]:
    """One bad item does not hide the next."""
    for item in items:
        try:
            yield item if isinstance(item, Problem) else read(item)
        except DataError as error:
            yield from error.problems


def is_arrays(path: Path) -> bool:
    return path.suffix.lower() == ".npz" and not path.is_dir()


def table_at(path: Path, label: str) -> Path | None:
    """The table that the path is or holds. Raises FedjuryError if it is no known kind of data."""
    if not path.is_dir():
        if path.suffix.lower() in table.SUFFIXES:
            return path
        if is_arrays(path):
            return None
        raise FedjuryError(
            f"{path} is not a folder of images, a .csv or .tsv table or an .npz file; "
            "save it as one of them"
        )
    found = [entry for entry in entries(path) if entry.suffix.lower() in (".csv", ".tsv")]
    labelled = []
    for candidate in found:
        try:
            Table(candidate, [label or "label"])
            labelled.append(candidate)
        except DataError:
            # Beside class folders a table may be mere notes, unless the job asks for one.
            if label and len(found) == 1:
                raise
    if len(labelled) > 1:
        raise FedjuryError(f"{path} holds several label tables; give the path of one of them")
    return labelled[0] if labelled else None


def feature_map(settings: ClassifierSettings) -> Features:
    categories = {name: tuple(map(str, values)) for name, values in settings.categories.items()}
    return Features(settings.columns, categories)


def _label_and_group(settings: ClassifierSettings, row: Row) -> tuple[str, str]:
    patient = settings.patient_column
    for column in filter(None, (settings.label, patient)):
        if not row.text(column):
            raise row.error(f"its {quoted(column)} is empty; fill it in or remove the line")
    return row.text(settings.label), label_key(row.text(patient)) if patient else ""


def _open_table(settings: ClassifierSettings, path: Path, inputs: Iterable[str]) -> Table:
    if not settings.label or not (settings.image or settings.columns):
        raise FedjuryError(
            f"{path} is a table, but the job names no columns; "
            "give data of the submitter's kind, or name the columns in the job"
        )
    return Table(path, [*filter(None, (settings.label, settings.patient_column)), *inputs])


def pictures(settings: ClassifierSettings, path: Path) -> Iterator[images.Picture | Problem]:
    listing = table_at(path, settings.label) if settings.image or not path.is_dir() else None
    if not listing:
        return images.class_folders(path)
    finder = images.Finder(listing.parent)

    def picture(row: Row) -> images.Picture:
        label, group = _label_and_group(settings, row)
        return images.Picture(finder.find(row.text(settings.image), row.where), label, group)

    return each(picture, _open_table(settings, listing, [settings.image]).rows())


def _decoded(
    settings: ClassifierSettings, path: Path, found: Iterable[images.Picture | Problem]
) -> Iterator[Example | Problem]:
    if len(settings.shape) != 3 or settings.shape[0] not in (1, 3):
        raise FedjuryError(
            f"the job's inputs are not images, which is all that {path} could give; "
            "give a table or an .npz file like the submitter's"
        )
    return each(lambda picture: images.decode(picture, settings.shape, settings.bits or 16), found)


def named_examples(settings: ClassifierSettings, path: Path) -> Iterator[Example | Problem]:
    """With their labels as written. Raises FedjuryError if the path as a whole is unfit."""
    if is_arrays(path):
        return read_arrays(path)
    if not settings.columns:
        return _decoded(settings, path, pictures(settings, path))
    features = feature_map(settings)

    def example(row: Row) -> Example:
        label, group = _label_and_group(settings, row)
        x, identity = features.read(row)
        return Example(x, label, group, row.where, identity=identity)

    listing = table_at(path, settings.label) or path
    return each(example, _open_table(settings, listing, settings.columns).rows())


def _checked(
    settings: ClassifierSettings, path: Path, found: Iterable[Example | Problem]
) -> Iterator[Example | Problem]:
    """Refuse inputs of another shape or, where that is plain, in other units."""
    center, spread = np.array(settings.center), np.array(settings.spread)
    far_features, seen = [], 0
    for example in found:
        if isinstance(example, Example) and example.x.shape != settings.shape:
            text = f"its shape is {list(example.x.shape)}, not {list(settings.shape)} as in the job"
            raise DataError(Problem(example.where, f"{text}; save it like the submitter's data"))
        if isinstance(example, Example) and seen < SAMPLE:
            seen += 1
            far = np.abs(example.x - center) > FAR * spread
            far_features += [int(far.argmax())] * bool(far.any())
        yield example
    if 2 * len(far_features) > max(seen, 4):
        commonest = max(far_features, key=far_features.count)
        what = quoted(feature_map(settings).names[commonest]) if settings.columns else "x"
        yield Problem(
            str(path),
            f"most values of {what} lie far outside the job's range; convert them to the "
            "submitter's units, or set `center` and `spread` in the job",
        )


def examples(settings: ClassifierSettings, path: Path) -> Iterator[Example | Problem]:
    """With each label as its class's index in the job."""
    names = settings.class_names
    indexes = {label_key(name): np.int64(index) for index, name in enumerate(names)}

    def indexed(example: Example) -> Example | Problem:
        if (key := label_key(example.y)) in indexes:
            return example._replace(y=indexes[key])
        known = ", ".join(map(quoted, names[:8])) + ", ..." * (len(names) > 8)
        text = f"its class {quoted(example.y)} is not among the job's ({known})"
        return Problem(example.where, f"{text}; mend it, or add it to `classes` in the job")

    return each(indexed, _checked(settings, path, named_examples(settings, path)))


def unlabelled(settings: ClassifierSettings, path: Path) -> Iterator[Example | Problem]:
    """Inputs to predict from: an image, any folder of them, a table or an .npz file."""
    found: Iterator[Example | Problem]
    if is_arrays(path):
        found = read_arrays(path, labelled=False)
    elif settings.columns:
        features = feature_map(settings)
        rows = Table(path, settings.columns)
        patient = settings.patient_column if rows.has(settings.patient_column) else ""

        def example(row: Row) -> Example:
            return Example(features.read(row)[0], "", patient and row.text(patient), row.where)

        found = each(example, rows.rows())
    elif settings.image and path.suffix.lower() in table.SUFFIXES:
        finder = images.Finder(path.parent)
        listed = each(
            lambda row: images.Picture(finder.find(row.text(settings.image), row.where)),
            Table(path, [settings.image]).rows(),
        )
        found = _decoded(settings, path, listed)
    else:
        files = images.images_under(path) if path.is_dir() else [path]
        found = _decoded(settings, path, map(images.Picture, files))
    return _checked(settings, path, found)
