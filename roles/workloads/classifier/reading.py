"""The classifier's examples, from whichever kind of data a site has."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.tensors import Array
from fedjury.roles.data import images, table
from fedjury.roles.data.arrays import read_arrays
from fedjury.roles.data.examples import Example
from fedjury.roles.data.features import Features
from fedjury.roles.data.folders import entries, files_under
from fedjury.roles.data.labels import is_unstated, label_key
from fedjury.roles.data.problems import DataError, Problem, quoted
from fedjury.roles.data.table import Row, Table, column_key
from fedjury.roles.workloads.classifier import ranges
from fedjury.roles.workloads.classifier.settings import ClassifierSettings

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


def _labelled(settings: ClassifierSettings, label: str, where: str) -> str:
    if is_unstated(label) and label_key(label) not in map(label_key, settings.class_names):
        what = quoted(settings.label or "y")
        raise DataError(Problem(where, f"its {what} is empty or unknown; fill it in or remove it"))
    return label


def _label_and_group(settings: ClassifierSettings, row: Row) -> tuple[str, str]:
    label, patient = (
        _labelled(settings, row.text(settings.label), row.where),
        settings.patient_column,
    )
    if patient and is_unstated(row.text(patient)):
        raise row.error(f"its {quoted(patient)} is empty or unknown; fill it in or remove it")
    return label, label_key(row.text(patient)) if patient else ""


def _check_needs_no_patient(settings: ClassifierSettings, path: Path) -> None:
    if settings.patient_column:
        raise FedjuryError(
            f"the job keeps each {quoted(settings.patient_column)} together, but {path} has no "
            "table to name them; give a label table with that column"
        )


def _arrays(
    settings: ClassifierSettings, path: Path, labelled: bool
) -> Iterator[Example | Problem]:
    if settings.columns:
        raise FedjuryError(
            f"the job takes its inputs by column name, and {path} has none; give a table"
        )
    return read_arrays(path, labelled)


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
        _check_needs_no_patient(settings, path)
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
    return each(lambda picture: images.decode(picture, settings.shape, settings.bits), found)


def named_examples(settings: ClassifierSettings, path: Path) -> Iterator[Example | Problem]:
    """With their labels as written. Raises FedjuryError if the path as a whole is unfit."""
    if is_arrays(path):
        arrays = _arrays(settings, path, labelled=True)
        _check_needs_no_patient(settings, path)
        return each(lambda e: e._replace(y=_labelled(settings, e.y, e.where)), arrays)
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
    settings: ClassifierSettings, path: Path, found: Iterable[Example | Problem], singly: bool
) -> Iterator[Example | Problem]:
    return ranges.checked(settings, feature_map(settings).names, path, found, singly)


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

    return each(indexed, _checked(settings, path, named_examples(settings, path), False))


def unlabelled(settings: ClassifierSettings, path: Path) -> Iterator[Example | Problem]:
    """Inputs to predict from: an image, any folder of them, a table or an .npz file."""
    found: Iterator[Example | Problem]
    if is_arrays(path):
        found = _arrays(settings, path, labelled=False)
    elif settings.columns:
        features = feature_map(settings)
        rows = Table(table_at(path, settings.columns[0]) or path, settings.columns)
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
    return _checked(settings, path, found, True)


def notes(settings: ClassifierSettings, path: Path, x: Array) -> Iterator[str]:
    """What was used and what was not. `x` is what was read from the path."""
    if settings.columns:
        yield f"Inputs: {', '.join(settings.columns)}."
        used = (*settings.columns, settings.label, settings.patient_column)
        keys, header = (
            set(map(column_key, used)),
            Table(table_at(path, settings.label) or path, used[:-1]),
        )
        if unused := [name for name in header.columns if column_key(name) not in keys]:
            yield f"Columns left out: {', '.join(unused)}."
        names = np.array(feature_map(settings).names)
        if len(empty := names[np.isnan(np.fmax.reduce(x))]):
            yield f"Empty in every row at this site: {', '.join(empty)}."
    elif settings.image and table_at(path, settings.label):
        yield f"The column {settings.image} names the images."
    elif path.is_dir() and (others := [f for f in files_under(path) if not images.is_image(f)]):
        yield f"Passed over, as not named like images: {len(others)} files, such as {others[0]}."
