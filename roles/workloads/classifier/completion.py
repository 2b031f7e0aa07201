"""Filling in what a job leaves out, from the submitter's data.

Every site sees the result, so it holds names, sizes and coarse scales, but no example's values
and no counts.
"""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import TypeVar

from msgspec.structs import replace

from fedjury.protocol.errors import FedjuryError
from fedjury.roles.data import images
from fedjury.roles.data.columns import choose_columns
from fedjury.roles.data.examples import MAX_PROBLEMS
from fedjury.roles.data.labels import distinct
from fedjury.roles.data.problems import DataError, Problem, quoted
from fedjury.roles.data.scaling import Moments
from fedjury.roles.data.table import Table, column_key
from fedjury.roles.workloads.classifier import reading
from fedjury.roles.workloads.classifier.settings import MAX_CLASSES, ClassifierSettings

IMAGE_SAMPLE = 500
DEFAULT_SIDE, TIMM_SIDE = 64, 224

T = TypeVar("T")


def sound(items: Iterable[T | Problem], path: Path) -> Iterable[T]:
    """Yield the items, and then raise DataError if there were problems among them, or nothing."""
    problems: list[Problem] = []
    empty = True
    for item in items:
        empty = False
        if isinstance(item, Problem):
            problems.append(item)
        else:
            yield item
        if len(problems) >= MAX_PROBLEMS:
            break
    if empty:
        problems.append(Problem(str(path), "it holds no examples; check the path"))
    if problems:
        raise DataError(*problems)


def _image_column(table: Table, settings: ClassifierSettings, in_folder: bool) -> str:
    rows = [row for row in itertools.islice(table.rows(), 20) if not row.ragged]
    taken = set(map(column_key, (settings.label, *settings.ignore)))
    names = [name for name in table.columns if column_key(name) not in taken]
    finder = images.Finder(table.path.parent)

    def named(column: str) -> int:
        return sum(images.is_image(Path(row.text(column))) for row in rows)

    def found(column: str) -> int:
        entries = {row.text(column) for row in rows}
        return sum(len(finder.matches(entry)) == 1 for entry in entries)

    # Bare names are looked up only where images are to be expected: a table may lie anywhere.
    expected = in_folder or (table.path.parent / "images").is_dir()
    for count in (named, found) if expected else (named,):
        fitting = [name for name in names if 2 * count(name) > len(rows)]
        if len(fitting) > 1:
            raise FedjuryError(
                f"both {quoted(fitting[0])} and {quoted(fitting[1])} in {table.path} could name "
                'the images; set image = "COLUMN" in the job'
            )
        if fitting:
            return fitting[0]
    return ""


def _with_columns(settings: ClassifierSettings, path: Path, listing: Path) -> ClassifierSettings:
    label, patient = settings.label or "label", settings.patient_column
    given = (*settings.columns, *settings.ignore, *settings.categories, patient, settings.image)
    table = Table(listing, [label, *filter(None, given)])
    if settings.patient is None or settings.patient is True:
        raise FedjuryError(
            f"a job on a table such as {listing} must say which column names the patient, so that "
            'no patient is both trained and tested on; set patient = "COLUMN" or patient = false'
        )
    settings = replace(settings, label=label)
    if settings.image:
        return settings
    if not settings.columns and (image := _image_column(table, settings, path.is_dir())):
        return replace(settings, image=image)
    taken = (label, patient, *settings.ignore)
    for name in (*settings.columns, *settings.categories):
        if column_key(name) in map(column_key, taken):
            raise FedjuryError(
                f"{quoted(name)} is the label, the patient or ignored, so it is no input; "
                "take it out of `columns` and `categories`"
            )
    if not settings.columns and max(len(settings.center), len(settings.spread)) > 1:
        raise FedjuryError(
            "a `center` or `spread` for each input needs their order; give `columns`"
        )
    columns, found = choose_columns(
        table, settings.columns, (*taken, *settings.categories), patient
    )
    columns += tuple(
        name for name in settings.categories if column_key(name) not in map(column_key, columns)
    )
    if not columns:
        raise FedjuryError(f"{listing} has no column of numbers or categories; name its `columns`")
    return replace(settings, columns=columns, categories={**found, **settings.categories})


def _with_images(settings: ClassifierSettings, path: Path) -> ClassifierSettings:
    found = list(sound(reading.pictures(settings, path), path))
    sample = found[:: -(-len(found) // IMAGE_SAMPLE)]
    each = reading.each(lambda picture: images.image_format(picture.path), sample)
    formats = list(sound(each, path))
    sizes = {image.size for image in formats}
    longest = max(max(size) for size in sizes)
    if settings.image_size or settings.model.startswith("timm:"):
        size = (settings.image_size or TIMM_SIDE,) * 2
    elif len(sizes) == 1 and longest <= DEFAULT_SIDE:
        size = sizes.pop()
    else:
        size = (min(longest, DEFAULT_SIDE),) * 2
    channels = settings.channels or (3 if any(image.coloured for image in formats) else 1)
    deepest = max(image.bits for image in formats)
    bits = next((depth for depth in (0, 8, 10, 12, 14) if deepest <= depth), 16)
    settings = replace(
        settings, shape=settings.shape or (channels, *size), bits=settings.bits or bits
    )

    moments = Moments()
    decoded = reading.each(
        lambda picture: images.decode(picture, settings.shape, settings.bits), sample
    )
    for example in sound(decoded, path):
        moments.add(example.x)
    return _with_statistics(settings, (picture.label for picture in found), *moments.scaling())


def _with_values(settings: ClassifierSettings, path: Path) -> ClassifierSettings:
    labels, moments, shape = set(), Moments(), None
    for example in sound(reading.named_examples(settings, path), path):
        shape = shape or example.x.shape
        if example.x.shape != shape:
            raise DataError(
                Problem(example.where, "its shape is not that of x[0]; make them alike")
            )
        moments.add(example.x)
        labels.add(example.y)
        if len(labels) > 10 * MAX_CLASSES:
            break
    center, spread = moments.scaling()
    if settings.columns:
        # A category's mean would tell how common it is.
        numeric = reading.feature_map(settings).numeric
        center = tuple(value if own else 0.0 for value, own in zip(center, numeric, strict=True))
        spread = tuple(value if own else 1.0 for value, own in zip(spread, numeric, strict=True))
    return _with_statistics(
        replace(settings, shape=settings.shape or shape or ()), labels, center, spread
    )


def _with_statistics(
    settings: ClassifierSettings,
    labels: Iterable[str],
    center: tuple[float, ...],
    spread: tuple[float, ...],
) -> ClassifierSettings:
    return replace(
        settings,
        classes=settings.classes or distinct(labels),
        center=settings.center or center,
        spread=settings.spread or spread,
    )


def complete(settings: ClassifierSettings, path: Path) -> ClassifierSettings:
    """Raises FedjuryError. Complete settings stay as they are, and no data is read for them."""
    if not (settings.classes and settings.shape and settings.center and settings.spread):
        if listing := reading.table_at(path, settings.label):
            settings = _with_columns(settings, path, listing)
        of_images = settings.image if listing else path.is_dir()
        settings = _with_images(settings, path) if of_images else _with_values(settings, path)
    if not 2 <= len(settings.class_names) <= MAX_CLASSES:
        some = ", ".join(map(quoted, settings.class_names[:3]))
        raise FedjuryError(
            f"a classifier takes 2 to {MAX_CLASSES} classes, not {len(settings.class_names)} "
            f"({some}); check the labels or folders in {path}, or list the `classes` in the job"
        )
    return replace(settings, classes=settings.class_names)
