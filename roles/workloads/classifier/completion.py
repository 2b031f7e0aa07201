"""Filling in what a job leaves out, from the submitter's data.

Every site sees the result. So it holds names, sizes and coarse scales, but no example's values and
no counts; and for a private job, nothing but what a `Census` has had through the privacy gate.
"""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import polars as pl
from msgspec.structs import replace

from fedjury.protocol.errors import FedjuryError, PermanentError
from fedjury.protocol.tensors import Array
from fedjury.roles.data import columns, images, pixels, scaling
from fedjury.roles.data.census import KNOWN_NAMES, PAIRS, Census, fine, too_few
from fedjury.roles.data.dictionary import Entry
from fedjury.roles.data.examples import Batches
from fedjury.roles.data.labels import column_key, distinct, is_unstated, label_key, near_miss, tidy
from fedjury.roles.data.problems import DataError, Problem, Problems, quoted
from fedjury.roles.data.scans import HOUNSFIELD
from fedjury.roles.data.table import WHOLE_ROW, Block, Table
from fedjury.roles.workloads.classifier import reading
from fedjury.roles.workloads.classifier.settings import (
    MAX_CLASSES,
    ClassifierSettings,
    OutcomeSettings,
)

CLASS_SAMPLE = 1 << 17
"""Patients. Among so many, noise hides no class of one in five thousand."""
IMAGE_SAMPLE = 500
SAMPLE = 1 << 22
"""Values, of a table or of arrays."""
DEFAULT_SIDE, TIMM_SIDE = 64, 224
DEFAULT_SLICES = 16
DEFAULT_WORDS = 1024

T = TypeVar("T")


def sound(items: Iterable[T | Problem], path: Path) -> Iterator[T]:
    """Yield the items, and then raise DataError if there were problems among them, or nothing."""
    problems, empty = Problems(), True
    for item in problems.reading(items):
        empty = False
        if isinstance(item, Problem):
            problems.add(item)
        else:
            yield item
    problems.check(path, empty)


def _with_classes(
    settings: ClassifierSettings, census: Census, labels: pl.Series, patients: Array
) -> ClassifierSettings:
    if settings.knows_outcomes:
        return settings
    found = [v for v in labels.unique().sort()[: 10 * MAX_CLASSES] if not is_unstated(v)]
    first: dict[str, str] = {}
    for label in found:
        # "Ill" is "ill" and "1.0" is "1", but "Aa" need not be "AA", nor "250.00" "250.0".
        key, spelling = label_key(label), label.strip()
        same = key in KNOWN_NAMES or re.search(r"[^\W\d]{3}", key)
        if first.setdefault(key, spelling) != spelling and not same:
            raise FedjuryError(
                f"the labels {quoted(first[key])} and {quoted(spelling)} may be one class or two; "
                "list the `classes` in the job, with one of them or both"
            )
    if not census.gate:
        return replace(settings, classes=distinct(found))
    own = labels.gather(census.chosen(patients, CLASS_SAMPLE))
    spelled = own.replace({label: tidy(label) for label in own.unique()}).to_list()
    (named,), _ = census.names([spelled], 0.1, 1)
    names = {name for name in named if not is_unstated(name)}
    # A rare class is often known from the common ones: the other of a pair, or a gap in a count.
    for pair, case in itertools.product(PAIRS, (str.lower, str.upper, str.title)):
        if len(names) == 1 and names < (both := set(map(case, pair))):
            names = both
    if len(names) > 2 and all(name.isdecimal() and name == str(int(name)) for name in names):
        span = range(min(map(int, names)), max(map(int, names)) + 1)
        names = set(map(str, span)) if len(span) < 2 * len(names) else names
    if len(classes := distinct(names)) < 2:
        raise too_few("its `classes`")
    return replace(settings, classes=classes)


def _image_column(table: Table, settings: ClassifierSettings, in_folder: bool) -> str:
    rows = [r for r in itertools.islice(table.rows(), 20) if r.place not in r.block.faults]
    taken = set(map(column_key, (*settings.outcomes, *settings.ignore)))
    names = [name for name in table.columns if column_key(name) not in taken]
    finder = images.Finder(table.path.parent)

    def named(column: str) -> int:
        files = [Path(row.text(column)[-99:].replace("\0", "")) for row in rows]
        return sum(file.suffix[1:2].isalpha() and images.is_image(file) for file in files)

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


def labels_and_patients(settings: ClassifierSettings, table: Table) -> tuple[pl.Series, Array]:
    """Each row's label, and a number for its patient."""
    labels, names = [], []
    for block in reading.data_blocks(settings, table):
        labels.append(block.text(settings.label).cast(pl.Categorical))
        names.append(reading.patients(settings, block).hash().to_numpy())
    patients = np.concatenate(names)
    return pl.concat(labels), patients if settings.patient_column else np.arange(len(patients))


def some_rows(settings: ClassifierSettings, table: Table, rows: Array) -> tuple[Block, Array]:
    """Those of these rows that are not ragged, and their numbers."""
    parts, start = [], 0
    for block in reading.data_blocks(settings, table):
        parts.append(block.cells[rows[(rows >= start) & (rows < start + len(block))] - start])
        start += len(block)
    cells = pl.concat(parts)
    whole = (cells["cells"] == 0).to_numpy()
    return Block(table, cells.filter(whole), {}), rows[whole]


def _check_not_all_ragged(sample: Block) -> None:
    if not len(sample):
        block = next(sample.table.blocks())
        raise DataError(*(own[WHOLE_ROW] for own in block.faults.values()))


def _with_outcome_scale(
    settings: OutcomeSettings, table: Table | None, census: Census
) -> OutcomeSettings:
    if not table:
        raise FedjuryError(
            "this site has no data to fill in `label_center` and `label_spread` from"
        )
    patients, name = labels_and_patients(settings, table)[1], settings.label
    sample, rows = some_rows(settings, table, census.chosen(patients, 20_000))
    _check_not_all_ragged(sample)
    given = {name: Entry("number", center=settings.label_center, spread=settings.label_spread)}
    size = census.size(len(sample))
    entry = columns.draft(census, sample, patients[rows], given, size, True)[name]
    return replace(settings, label_center=entry.center, label_spread=entry.spread)


def _with_dictionary(
    settings: ClassifierSettings, table: Table | None, census: Census
) -> ClassifierSettings:
    taken = set(map(column_key, (*settings.outcomes, settings.patient_column, *settings.ignore)))
    inputs = [name for name, entry in settings.dictionary.items() if entry.kind != "ignore"]
    for name in (*settings.columns, *settings.categories, *inputs):
        if column_key(name) in taken:
            raise FedjuryError(
                f"{quoted(name)} is the label, the patient or ignored, so it is no input; "
                "take it out of `columns`, `categories` and the dictionary"
            )
    if not settings.columns and max(len(settings.center), len(settings.spread)) > 1:
        raise FedjuryError(
            "a `center` or `spread` for each input needs their order; give `columns`"
        )
    # The short form gives the inputs one by one, so it gets no others, such as for missing values.
    short = bool(settings.center or settings.spread or settings.shape) and not settings.dictionary
    given = settings.given_entries()
    found = sorted(table.columns if table else (), key=column_key)
    undescribed = [n for n in found if column_key(n) not in given and column_key(n) not in taken]
    for name in () if settings.columns else settings.dictionary:
        if table and not table.has(name) and (meant := near_miss(name, undescribed)):
            raise FedjuryError(
                f"the dictionary has {quoted(name)}, but the table has {quoted(meant)}; mend the "
                "name, or give that column an entry too"
            )
    names = {
        column_key(name): name for name in (*settings.columns, *([] if settings.columns else found))
    }
    names |= {column_key(name): name for name in (*settings.categories, *settings.dictionary)}
    entries: dict[str, Entry | None] = {
        name: given.get(key) or (Entry() if settings.columns else columns.by_name(name, found))
        for key, name in names.items()
        if key not in taken
    }
    blank = {name: entry for name, entry in entries.items() if not (entry and entry.is_whole)}
    if short and settings.center and settings.spread and settings.columns and not table:
        blank = {}
    if blank or not settings.knows_outcomes:
        if not table:
            what = f"`center` and `spread`, `range` or `values` of {quoted(next(iter(blank), ''))}"
            raise FedjuryError(
                f"this site has no data to fill in the {what if blank else '`classes`'} from; "
                "give that in the job, or pool it with `fedjury stats`"
            )
        labels, patients = labels_and_patients(settings, table)
        names_of, count = labels.cast(pl.String), len(labels)
        if not (settings.classes or census.gate) and count >= 20:
            # A figure below the table, such as a mean, is no class. Reading then names its line.
            figures = names_of[-3:].filter(names_of[-3:].str.contains(r"\d$"))
            rare = [v for v in figures if (names_of == v).sum() == 1]
            common = names_of.filter(~names_of.is_in(rare))
            names_of = common if 2 <= common.n_unique() <= count / 10 else names_of
        settings = _with_classes(settings, census, names_of, patients)
        most = min(20_000, max(500, SAMPLE // len(table.columns)))
        sample, rows = some_rows(settings, table, census.chosen(patients, most))
        if blank:
            _check_not_all_ragged(sample)
            entries |= columns.draft(
                census, sample, patients[rows], blank, census.size(len(sample)), short
            )
    whole = {name: entry for name, entry in entries.items() if entry}
    used = {name: entry for name, entry in whole.items() if entry.kind != "ignore"}
    if not used:
        raise FedjuryError("the table has no column of numbers or categories; name its `columns`")
    if short:
        categories = {name: entry.values for name, entry in used.items() if entry.values}
        settings = replace(settings, columns=tuple(used), categories=categories)
    else:
        settings = replace(settings, columns=tuple(used), categories={}, dictionary=whole)
    features = reading.feature_map(settings)
    center, spread = np.zeros(len(features.names)), np.ones(len(features.names))
    for name, entry in used.items():
        at = features.starts[name]
        center[at], spread[at] = entry.scaling or ((0.5, 0.5) if entry.kind == "flag" else (0, 1))
    return _scaled(replace(settings, shape=settings.shape or center.shape), (center, spread))


def _scaled(settings: ClassifierSettings, found: scaling.Scaling) -> ClassifierSettings:
    center, spread = (tuple(values.tolist()) for values in found)
    return replace(settings, center=settings.center or center, spread=settings.spread or spread)


def _with_form(
    settings: ClassifierSettings, census: Census, forms: Sequence[pixels.Form], size: float
) -> ClassifierSettings:
    each = [[str(value) for value in column] for column in zip(*forms, strict=True)]
    if census.gate:
        (common, channels, depths), least = census.names(each, 0.08, fine(size) / 3)
        if not channels:
            raise too_few("what kind its images are")
        sizes = {name for name, n in common.items() if " " in name and n + least / 2 > size}
    else:
        sizes, channels, depths = set(each[0]), dict.fromkeys(each[1], 1), dict.fromkeys(each[2], 1)
    sides = [tuple(map(int, text.split())) for text in sizes] or [(DEFAULT_SIDE + 1,)]
    longest = max(map(max, sides))
    side = settings.image_size or TIMM_SIDE * settings.model.startswith("timm:")
    own = not side and len(sides) == 1 and longest <= DEFAULT_SIDE
    plane = sides[0] if own else (side or min(longest, DEFAULT_SIDE),) * 2
    slices = settings.slices or DEFAULT_SLICES * ("0" in channels)
    depth = slices if slices > 1 else settings.channels or (3 if "3" in channels else 1)
    bits = max((int(name) for name in depths if name in ("8", "10", "12", "14", "16")), default=0)
    return replace(
        settings,
        shape=settings.shape or (depth, *plane),
        slices=slices,
        bits=settings.bits or bits,
        window=settings.window or (HOUNSFIELD if "signed" in depths else None),
    )


def _with_files(settings: ClassifierSettings, path: Path, census: Census) -> ClassifierSettings:
    if not (settings.image or settings.words or any(images.images_under(path))):
        texts = any(images.images_under(path, images.is_text))
        settings = replace(settings, words=DEFAULT_WORDS * texts)
    found = list(sound(reading.pictures(settings, path), path))
    owners = [picture.group or str(picture.path) for picture in found]
    patients = np.unique(owners, return_inverse=True)[1]
    settings = _with_classes(settings, census, pl.Series([p.label for p in found]), patients)
    if settings.words:
        return _scaled(replace(settings, shape=(settings.words,)), (np.zeros(1), np.ones(1)))
    sample = [found[row] for row in census.chosen(patients, IMAGE_SAMPLE)]
    size = census.size(len(sample))
    if not settings.shape:
        forms = list(sound(reading.each(pixels.form, sample), path))
        settings = _with_form(settings, census, forms, size)
    if settings.center and settings.spread:
        return settings
    values = np.prod(settings.shape)
    some = np.sort(census.random.permutation(values)[: SAMPLE // IMAGE_SAMPLE])
    decoded = sound(reading.each(reading.decoder(settings), sample), path)
    x = np.stack([example.x.ravel()[some] for example in decoded])
    return _scaled(settings, scaling.of_pixels(census, x, size))


def _with_arrays(settings: ClassifierSettings, path: Path, census: Census) -> ClassifierSettings:
    labels, shape = [], settings.shape
    for example in sound(reading.named_examples(settings, path), path):
        shape = shape or example.x.shape
        labels.append(example.y)
    patients, values = np.arange(len(labels)), int(np.prod(shape))
    settings = _with_classes(replace(settings, shape=shape), census, pl.Series(labels), patients)
    if settings.center and settings.spread:
        return settings
    vectors = len(shape) == 1
    some = np.arange(values) if vectors else np.sort(census.random.permutation(values)[:1024])
    rows = set(census.chosen(patients, max(500, SAMPLE // len(some))).tolist())
    x = []
    for row, example in enumerate(sound(reading.named_examples(settings, path), path)):
        if example.x.shape != shape:
            raise DataError(
                Problem(example.where, f"its shape is not {list(shape)}; make them alike")
            )
        if row in rows:
            x.append(example.x.ravel()[some].astype(np.float32))
    return _scaled(settings, scaling.of_arrays(census, np.stack(x), census.size(len(x)), vectors))


def _filled_in(
    settings: ClassifierSettings, path: Path | None, census: Census
) -> ClassifierSettings:
    settings, table = replace(settings, lookalikes=True), None
    listing = reading.table_at(path, settings.label) if path else None
    if path and not listing:
        reading.check_has_classes(settings, path)
        return (_with_files if path.is_dir() else _with_arrays)(settings, path, census)
    settings = replace(settings, label=settings.label or "label")
    if listing:
        inputs = [name for name, entry in settings.dictionary.items() if entry.kind != "ignore"]
        given = (*settings.columns, *settings.ignore, *settings.categories, *inputs)
        named = (*settings.outcomes, *given, settings.patient_column, settings.image)
        table = Table(listing, list(filter(None, named)))
    elif not (settings.columns or settings.dictionary):
        raise FedjuryError(
            "this site has no data of that name to fill in the job from; give its path under "
            "[data] in node.toml, or a job with `classes`, `shape`, `center` and `spread`"
        )
    if settings.patient is None or settings.patient is True:
        raise FedjuryError(
            f"a job on a table such as {listing or 'this'} must say which column names the "
            'patient, so that no patient is both trained and tested on; set patient = "COLUMN" '
            "or patient = false"
        )
    if isinstance(settings, OutcomeSettings) and not settings.knows_outcomes:
        settings = _with_outcome_scale(settings, table, census)
    if table and path and not (settings.image or settings.columns or settings.dictionary):
        settings = replace(settings, image=_image_column(table, settings, path.is_dir()))
    if settings.image and path:
        return _with_files(settings, path, census)
    return _with_dictionary(settings, table, census)


def _read_through(settings: ClassifierSettings, path: Path) -> None:
    """Raises DataError. Of files, only the names are read: decoding them all takes long."""
    found = reading.examples(settings, path)
    if isinstance(found, Batches):
        found = (problem for batch in found.batches for problem in batch.problems())
    elif isinstance(settings, OutcomeSettings):
        found = (p for p in reading.pictures(settings, path) if isinstance(p, Problem))
    elif not reading.is_arrays(path):
        known = distinct(settings.class_names)
        listed = {
            p.label: p for p in reading.pictures(settings, path) if not isinstance(p, Problem)
        }
        odd = (p for name, p in listed.items() if len(distinct([*known, name])) > len(known))
        found = (Problem(str(p.path), "its class is not among the job's `classes`") for p in odd)
    if problem := next((item for item in found if isinstance(item, Problem)), None):
        raise DataError(problem)


def _privately(given: ClassifierSettings, path: Path, census: Census) -> ClassifierSettings:
    settings = given
    try:
        settings = _filled_in(given, path, census)
        if census.spent:
            _read_through(settings, path)
    except (DataError, PermanentError) as error:
        _read_through(exact := complete(given, path), path)  # A fault of the data is named as such.
        if not isinstance(error, DataError):
            raise
        hidden = {
            name: entry
            for name, entry in exact.dictionary.items()
            if (own := settings.dictionary.get(name, entry)).kind == "number"
            and (entry.kind != "number" or {*entry.missing} - {0, *own.missing})
        }
        if hidden:
            raise columns.disclose(hidden) from None
        raise too_few(f"all that it must ({error.problems[0].text.split(';')[0]})") from None
    return settings


def complete(
    settings: ClassifierSettings, path: Path | None, census: Census | None = None
) -> ClassifierSettings:
    """Raises FedjuryError. Complete settings stay as they are, and no data is read for them."""
    if not (settings.knows_outcomes and settings.shape and settings.center and settings.spread):
        settings = (
            _privately(settings, path, census)
            if census and path
            else _filled_in(settings, path, Census())
        )
    if isinstance(settings, OutcomeSettings):
        return settings
    if not 2 <= len(settings.class_names) <= MAX_CLASSES:
        some = ", ".join(map(quoted, settings.class_names[:3]))
        raise FedjuryError(
            f"a classifier takes 2 to {MAX_CLASSES} classes, not {len(settings.class_names)} "
            f"({some}); check the labels or folders in {path}, or list the `classes` in the job"
        )
    return replace(settings, classes=settings.class_names)
