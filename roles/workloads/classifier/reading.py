"""The classifier's examples, from whichever kind of data a site has."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np
import polars as pl

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.tensors import Array
from fedjury.roles.data import images, table
from fedjury.roles.data.arrays import read_arrays
from fedjury.roles.data.columns import by_name
from fedjury.roles.data.examples import Batch, Batches, Example
from fedjury.roles.data.features import (
    BLANK,
    UNKNOWN,
    Features,
    bag_of_words,
    keys,
    look_up,
    places,
    respelling,
)
from fedjury.roles.data.folders import entries, files_under
from fedjury.roles.data.labels import UNSTATED, column_key, is_unstated, label_key
from fedjury.roles.data.mapping import mapping_file
from fedjury.roles.data.pixels import Decoder, Frame
from fedjury.roles.data.problems import DataError, Problem, quoted, reading
from fedjury.roles.data.table import WHOLE_ROW, Block, Row, Table
from fedjury.roles.workloads.classifier import ranges
from fedjury.roles.workloads.classifier.settings import ClassifierSettings, OutcomeSettings

A = TypeVar("A")
B = TypeVar("B")
Found = Iterator[Example | Problem]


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
        if path.suffix.lower() not in (*table.SUFFIXES, ".npz"):
            raise FedjuryError(
                f"{path} is not a folder, a .csv, .tsv, .xlsx or .parquet table or an .npz file; "
                "save it as one of them"
            )
        return None if is_arrays(path) else path
    found = [e for e in entries(path) if e.suffix.lower() in (".csv", ".tsv", *table.TYPED)]
    labelled = []
    for candidate in found:
        try:
            labelled.append(Table(candidate, [label or "label"]).path)
        except DataError:
            # Beside class folders a table may be mere notes, unless the job asks for one.
            if label and len(found) == 1:
                raise
    if len(labelled) > 1:
        raise FedjuryError(f"{path} holds several label tables; give the path of one of them")
    return labelled[0] if labelled else None


def feature_map(settings: ClassifierSettings) -> Features:
    described = set(map(column_key, settings.dictionary))
    return Features(settings.entries, [c for c in settings.columns if column_key(c) in described])


def data_blocks(settings: ClassifierSettings, found: Table) -> Iterator[Block]:
    listed = {name: entry.values for name, entry in settings.entries.items()}
    return found.data({**listed, settings.label: settings.class_names})


def patients(settings: ClassifierSettings, block: Block) -> pl.Series:
    """Empty if the job names no column. Adds the rows that lack one to the block's faults."""
    if not (column := settings.patient_column):
        return pl.repeat("", len(block), eager=True)
    names = keys(block.text(column))
    block.refuse(names.is_in(UNSTATED).to_numpy(), column, "empty", lambda _: _unstated(column))
    return names


def _unstated(column: str) -> str:
    return f"its {quoted(column)} is empty or unknown; fill it in or remove it"


def _unknown_class(settings: ClassifierSettings, label: str, remedy: str = "") -> str:
    names = settings.class_names
    known = ", ".join(map(quoted, names[:8])) + ", ..." * (len(names) > 8)
    if is_unstated(label):
        return _unstated(settings.label or "y")
    text = f"its class {quoted(label)} is not among the job's"
    return f"{text}{'' if remedy else f' ({known})'}; add it to `classes`, or {remedy or 'mend it'}"


def open_table(settings: ClassifierSettings, path: Path, inputs: Iterable[str]) -> Table:
    if not settings.label or not (settings.image or settings.columns):
        raise FedjuryError(
            f"{path} is a table, but the job names no columns; "
            "give data of the submitter's kind, or name the columns in the job"
        )
    return Table(path, [*filter(None, (*settings.outcomes, settings.patient_column)), *inputs])


def _classes(settings: ClassifierSettings, block: Block) -> Array:
    """Adds the rows that have none of the job's to the block's faults."""
    column, names = settings.label, settings.class_names
    y = look_up(labels := block.text(column), places(names))
    remedy = respelling(block.table, column, labels.filter(y == UNKNOWN).unique().sort()[:8], names)
    block.refuse(y == BLANK, column, "empty", lambda _: _unstated(column))
    block.refuse(
        y == UNKNOWN, column, "unknown", lambda row: _unknown_class(settings, labels[row], remedy)
    )
    return y


def _batches(settings: ClassifierSettings, path: Path, labelled: bool) -> Iterator[Batch]:
    features = feature_map(settings)
    listing = table_at(path, settings.label if labelled else settings.columns[0]) or path
    inputs = list(features.entries)
    found = open_table(settings, listing, inputs) if labelled else Table(listing, inputs)
    found.step = max(1, ranges.SAMPLE // len(features.names))
    check = ranges.TableCheck(settings, found, features)
    outcomes = ranges.Outcomes.of(settings, found) if labelled else None
    for block in data_blocks(settings, found) if labelled else found.blocks():
        y, groups = np.zeros(len(block), np.int64), pl.repeat("", len(block), eager=True)
        if outcomes:
            y, groups = outcomes.read(block), patients(settings, block)
        elif labelled:
            y, groups = _classes(settings, block), patients(settings, block)
        else:
            groups = block.text(p) if found.has(p := settings.patient_column) else groups
            if found.is_total(block, {n: e.values for n, e in features.entries.items()}):
                last, text = len(block) - 1, "it looks like a row of totals; remove it"
                block.faults[last] = {WHOLE_ROW: Problem(block.where(last), text)}
        x, identities = features.read(block)
        check.rows(block, x, singly=not labelled)
        yield Batch(x, y, groups.to_list(), identities, block.faults, block.where)
    if problems := check.columns() + (outcomes.columns() if outcomes else []):
        raise DataError(*problems)


def check_has_classes(settings: ClassifierSettings, path: Path) -> None:
    if isinstance(settings, OutcomeSettings):
        raise FedjuryError(
            f"the job predicts the column {quoted(settings.label)}, and {path} has no table "
            "with it; give a table, which may name images"
        )


def _check_needs_no_table(settings: ClassifierSettings, path: Path, labelled: bool = True) -> None:
    if labelled:
        check_has_classes(settings, path)
    if settings.columns:
        raise FedjuryError(
            f"the job takes its inputs by column name, and {path} has none; give a table"
        )
    if settings.patient_column and labelled:
        raise FedjuryError(
            f"the job keeps each {quoted(settings.patient_column)} together, but {path} has no "
            "table to name them; give a label table with that column"
        )


def pictures(settings: ClassifierSettings, path: Path) -> Iterator[images.Picture | Problem]:
    """The files of a folder or of a label table, be they images or texts."""
    listing = table_at(path, settings.label) if settings.image or not path.is_dir() else None
    if listing:
        finder, patient = images.Finder(listing.parent), settings.patient_column

        labels = open_table(settings, listing, [settings.image])
        outcomes = ranges.Outcomes.of(settings, labels)

        def picture(row: Row) -> images.Picture:
            numbers = outcomes.as_text(row) if outcomes else ""
            if patient and is_unstated(row.text(patient)):
                raise row.error(_unstated(patient))
            file = finder.find(row.text(settings.image), row.block.where(row.place))
            label = numbers or row.text(settings.label)
            if not numbers and is_unstated(label) and label not in settings.class_names:
                raise row.error(_unstated(settings.label))
            return images.Picture(file, label, patient and label_key(row.text(patient)))

        found = iter([*each(picture, labels.rows()), *(outcomes.columns() if outcomes else ())])
    else:
        _check_needs_no_table(settings, path)
        found = images.class_folders(path, images.is_text if settings.words else images.is_image)
    own_ids = settings.patient is not False and not settings.patient_column
    listed = list(images.identified(found, settings.slices != 1, own_ids))
    groups = [picture.group for picture in listed if isinstance(picture, images.Picture)]
    if own_ids and len(groups) >= 20 and len(set(groups)) == 1 and groups[0]:
        text = "all its DICOM files have one patient id, as anonymised ones may; name the patients"
        listed.append(Problem(str(path), f"{text} in a label table, or set patient = false"))
    return iter(listed)


def listed_files(settings: ClassifierSettings, path: Path) -> Iterator[Path]:
    """Those beyond the path itself on which its examples depend."""
    if (settings.image or settings.columns) and (listing := table_at(path, settings.label)):
        yield mapping_file(listing)
        finder = images.Finder(listing.parent)
        for block in Table(listing, [settings.image]).blocks() if settings.image else ():
            yield from (
                file for cell in block.text(settings.image) for file in finder.matches(cell)
            )


def terms(settings: ClassifierSettings, path: Path) -> list[object]:
    """The settings that decide what is read and refused, and how it is split."""
    is_files = not (settings.columns or is_arrays(path))
    names = ["test_fraction", "final_fraction", "classes", "label", "patient", "image", "columns"]
    names += ["categories", "dictionary", "lookalikes", "words", "bits", "window", "slices"]
    # Image files are on one scale, whatever a job makes of it afterwards.
    names += ["spacing", "shape", *(("center", "spread") if not is_files else ())]
    names += ["model", "lora", "tokens"] * bool(settings.model_hash)
    names += settings.__struct_fields__[len(ClassifierSettings.__struct_fields__) :]
    return [getattr(settings, name) for name in names]


def decoder(settings: ClassifierSettings, frame: Frame | None = None) -> Decoder:
    s = settings
    return Decoder(s.shape, s.bits, s.window, s.slices > 1, s.spacing, frame)


def _decoded(
    settings: ClassifierSettings,
    path: Path,
    found: Iterable[images.Picture | Problem],
    frame: Frame | None,
) -> Found:
    def text(file: images.Picture) -> Example:
        with reading(file.path, "save it as UTF-8 text"):
            content = " ".join(file.path.read_text("utf-8-sig").split())
        x = bag_of_words(content, settings.words)
        return Example(x, file.label, "", str(file.path), file.test, content.encode())

    if settings.words:
        yield from each(text, found)
        return
    if len(settings.shape) != 3 or (settings.shape[0] not in (1, 3) and settings.slices < 2):
        raise FedjuryError(
            f"the job's inputs are not images, which is all that {path} could give; "
            "give a table or an .npz file like the submitter's"
        )
    yield from each(decode := decoder(settings, frame), found)
    decode.check_depth()


def named_examples(settings: ClassifierSettings, path: Path, frame: Frame | None = None) -> Found:
    """With their labels as text. Raises FedjuryError if the path as a whole is unfit."""
    if is_arrays(path):
        _check_needs_no_table(settings, path)
        return read_arrays(path)
    if settings.columns:
        names = settings.class_names
        return each(lambda e: e._replace(y=names[e.y]), examples(settings, path))
    return _decoded(settings, path, pictures(settings, path), frame)


def examples(
    settings: ClassifierSettings, path: Path, frame: Frame | None = None
) -> Iterable[Example | Problem]:
    """With each label as its class's index in the job."""
    if settings.columns and not is_arrays(path):
        return Batches(_batches(settings, path, labelled=True))
    classes = places(settings.class_names)

    def indexed(example: Example) -> Example | Problem:
        if isinstance(settings, OutcomeSettings):
            return example._replace(y=np.array(example.y.split(), np.float32))
        if (place := classes.get(example.y, classes.get(label_key(example.y)))) is None:
            return Problem(example.where, _unknown_class(settings, example.y), "unknown class")
        return example._replace(y=np.int64(place))

    return each(
        indexed, ranges.of_arrays(settings, path, named_examples(settings, path, frame), False)
    )


def unlabelled(
    settings: ClassifierSettings, path: Path, frame: Frame | None = None
) -> Iterable[Example | Problem]:
    """Inputs to predict from: an image or a text, any folder of them, a table or an .npz file."""
    listed: Iterable[images.Picture | Problem]
    if is_arrays(path):
        _check_needs_no_table(settings, path, labelled=False)
        return ranges.of_arrays(settings, path, read_arrays(path, labelled=False), True)
    if settings.columns:
        return Batches(_batches(settings, path, labelled=False))
    if settings.image and path.suffix.lower() in table.SUFFIXES:
        finder, blocks = images.Finder(path.parent), Table(path, [settings.image]).blocks()
        listed = each(
            lambda r: images.Picture(finder.find(r.text(settings.image), r.block.where(r.place))),
            (Row(block, place) for block in blocks for place in range(len(block))),
        )
    else:
        wanted = images.is_text if settings.words else images.is_image
        listed = map(images.Picture, images.images_under(path, wanted) if path.is_dir() else [path])
    found = _decoded(settings, path, images.identified(listed, settings.slices != 1, True), frame)
    return ranges.of_arrays(settings, path, found, True)


def notes(settings: ClassifierSettings, path: Path, x: Array) -> Iterator[str]:
    """What was used and what was not. `x` is what was read from the path."""
    if settings.columns:
        features = feature_map(settings)
        yield f"Inputs: {', '.join(features.entries)}."
        used = (*features.entries, *settings.outcomes, settings.patient_column)
        header = Table(table_at(path, settings.label) or path, used[:-1])
        known = set(map(column_key, used))
        if unused := [n for n in header.columns if column_key(n) not in known]:
            yield f"Columns left out: {', '.join(unused)}."
        low, high = np.fmin.reduce(x), np.fmax.reduce(x)
        for name, entry in settings.dictionary.items():
            at = features.starts.get(name)
            surprise = header.has(name) and entry != by_name(name, header.columns)
            if entry.note and (surprise if at is None else np.isnan(x[:, at]).any()):
                yield f"{name}: {entry.note} If not as you want it, see `fedjury draft`."
        for name, at in features.starts.items():
            entry = features.entries[name]
            if np.isnan(high[at]):
                codes = "".join(f" or {code}" for code in entry.missing)
                yield f"{name} is empty{codes} in every row at this site, so it is read as unknown."
            elif entry.kind == "number" and low[at] == high[at] and len(x) > 1:
                remedy = header.advice(name, missing=[float(f"{low[at]:.7g}")])
                yield f"{name} is always {low[at]:g} at this site. If that means unknown, {remedy}."
    elif settings.image and table_at(path, settings.label):
        yield f"The column {settings.image} names the images."
    elif path.is_dir():
        found = (p for p in pictures(settings, path) if isinstance(p, images.Picture))
        read = {file for picture in found for file in (picture.path, *picture.series)}
        if others := [file for file in files_under(path) if file not in read]:
            yield f"Passed over, as masks or no examples: {len(others)} files, such as {others[0]}."
