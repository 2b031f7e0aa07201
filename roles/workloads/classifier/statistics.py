"""A job that only pools statistics: what each site adds to the sum, and what it makes of the total.

The vector has a 1 for the site, a histogram for the label and for each column, and a place for each
site's names of classes and categories. One row stands for each patient.
"""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import polars as pl
from msgspec.structs import replace

from fedjury.protocol.codec import Value
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.privacy.secure_sum import MAX_VALUES
from fedjury.protocol.tensors import Array
from fedjury.roles.data import columns, scaling
from fedjury.roles.data.arrays import read_arrays
from fedjury.roles.data.census import NAME_COST, Census, Noise
from fedjury.roles.data.dictionary import OTHER, Entry
from fedjury.roles.data.histograms import Bins, denoised, shape, sparks
from fedjury.roles.data.labels import column_key, distinct, is_unstated, label_key
from fedjury.roles.data.numerals import readings
from fedjury.roles.data.table import Table
from fedjury.roles.workloads.classifier import completion, reading
from fedjury.roles.workloads.classifier.settings import ClassifierSettings

NAMES = 4000
"""Places in the vector, of three bytes each."""
HISTOGRAMS_SHARE = 0.6
"""Of a private job's cost. The names get the rest."""


def drafted(settings: ClassifierSettings, path: Path | None) -> ClassifierSettings:
    """With the names of the columns, which tell of no patient. Raises FedjuryError."""
    listing = reading.table_at(path, settings.label) if path else None
    given = settings.given_entries()
    if settings.image or not (listing or settings.columns or given):
        return settings
    if settings.patient in (None, True):
        raise FedjuryError('say which column names the patient: patient = "COLUMN" or false')
    settings = replace(settings, label=settings.label or "label")
    header = Table(listing, [settings.label]).columns if listing else ()
    found = [name for name in sorted(header) if not columns.by_name(name, header)]
    names = {column_key(n): n for n in (*(settings.columns or found), *settings.dictionary)}
    left_out = {*map(column_key, (settings.label, settings.patient_column, *settings.ignore))}
    left_out |= {key for key, entry in given.items() if entry.kind == "ignore"}
    return replace(settings, columns=tuple(n for k, n in names.items() if k not in left_out))


class Layout:
    """Raises FedjuryError."""

    def __init__(self, settings: ClassifierSettings) -> None:
        self.label = settings.label or "class"
        self.entries = {self.label: Entry("category", values=settings.class_names)}
        self.entries |= settings.entries
        for detail in (4, 2, 1):
            self.bins = {name: Bins(entry, detail) for name, entry in self.entries.items()}
            self.width = self.bins[self.label].width
            if (end := 1 + self.width * len(self.entries)) + NAMES <= MAX_VALUES:
                self.histograms, self.length = slice(1, end), end + NAMES
                return
        most = (MAX_VALUES - NAMES) // self.width - 1
        raise FedjuryError(f"statistics are pooled for {most} columns at most; list some `columns`")

    def noise(self, cost: float) -> float:
        return float(len(self.entries) / (HISTOGRAMS_SHARE * cost)) ** 0.5 if cost else 0.0

    def bin_of(self, name: str, value: str) -> int:
        cell = pl.Series([value])
        return int(self.bins[name].of(cell, readings(cell)[0])[0])


def _cells(
    settings: ClassifierSettings, path: Path, census: Census
) -> tuple[list[pl.Series], list[Array]]:
    """The label's and each column's, as text and as numbers."""
    if settings.columns:
        listing = reading.table_at(path, settings.label) or path
        table = reading.open_table(settings, listing, settings.columns)
        _, patients = completion.labels_and_patients(settings, table)
        block, _ = completion.some_rows(settings, table, census.one_each(patients))
        entries = {settings.label: Entry()} | settings.entries
        texts = [block.text(name, entry.missing) for name, entry in entries.items()]
        numbers = [block.numbers(name, entry.missing) for name, entry in entries.items()]
        # A number that a code or a mapping has made unknown is no word.
        blank = [
            np.isnan(n) & ~np.isnan(np.fmax(*readings(t)))
            for t, n in zip(texts, numbers, strict=True)
        ]
        return [t.set(pl.Series(b), "") for t, b in zip(texts, blank, strict=True)], numbers
    if reading.is_arrays(path):
        found = [(e.y, e.where) for e in completion.sound(read_arrays(path), path)]
    else:
        listed = completion.sound(reading.pictures(settings, path), path)
        found = [(picture.label, picture.group or str(picture.path)) for picture in listed]
    labels, owners = zip(*found, strict=True)
    cells = pl.Series(labels).gather(census.one_each(np.array(owners)))
    return [cells], [readings(cells)[0]]


def _binned(layout: Layout, texts: list[pl.Series], numbers: list[Array]) -> Array:
    each = zip(layout.bins.values(), texts, numbers, strict=True)
    return np.stack([bins.of(text, values) for bins, text, values in each], 1)


def _is_measured(named: dict[str, float], filled: float) -> bool:
    """Whether a column with some words, such as "<5", is one of numbers for all that."""
    stated = pl.Series([name for name in named if not is_unstated(name)], dtype=pl.String)
    numbers = stated.filter(~np.isnan(np.fmax(*readings(stated))))
    if numbers.str.contains(r"^0\d").any():
        return False
    words = sum(named[name] for name in {*stated} - {*numbers})
    covered = sum(named[name] for name in stated) > 0.8 * filled
    return 2 * words < filled and not (words and covered and len(stated) <= columns.MAX_BANDS)


def count_patients(settings: ClassifierSettings, path: Path) -> int:
    """Raises FedjuryError if the site cannot take part."""
    return len(_cells(settings, path, Census())[0][0])


def contribution(
    settings: ClassifierSettings,
    path: Path,
    seat: tuple[int, int],
    min_patients: int,
    gate: Noise,
    cost: float,
) -> Array:
    """`seat` is the site's place and the number of sites. With a `cost`, it is private."""
    layout, census = Layout(settings), Census(gate if cost else None, cost)
    texts, numbers = _cells(settings, path, census)
    vector = np.zeros(layout.length, np.int64)
    if not cost and len(texts[0]) < min_patients:
        return vector
    counts, noise = census.counts(
        _binned(layout, texts, numbers), layout.width, HISTOGRAMS_SHARE, 1e-9
    )
    vector[0], vector[layout.histograms] = 1, np.rint(counts).ravel()

    first_word = layout.bins[layout.label].first_word
    sure = [
        entry.kind == "category" or (entry == Entry() and columns.names_codes(name))
        for name, entry in layout.entries.items()
    ]
    worded = [
        at
        for at, entry in enumerate(layout.entries.values())
        if sure[at] or (not entry.type and counts[at, first_word:].max() > 4 * noise)
    ]
    share = 1 - HISTOGRAMS_SHARE - (NAME_COST / cost if cost else 0)
    found = (
        census.names([texts[at].to_list() for at in worded], share, 1e-9)[0] if share > 0 else []
    )
    names = [
        (at, name)
        for at, own in zip(worded, found, strict=False)
        if sure[at] or not _is_measured(own, sum(found[0].values()) - counts[at, 0] - 3 * noise)
        for name in sorted(own)
        if len(name) <= 100 and not is_unstated(name) and (cost or own[name] >= min_patients)
    ]
    room = NAMES // seat[1]
    while len(text := msgspec.json.encode(names)) > 3 * room:
        names.pop()
    packed = np.frombuffer(text.ljust(3 * room), np.uint8).reshape(-1, 3) @ [1 << 16, 1 << 8, 1]
    vector[len(vector) - NAMES + seat[0] * room :][:room] = packed
    return vector


class Line(Value, frozen=True, omit_defaults=False):
    """One figure, at this site and in the pool. Shares run from 0 to 1."""

    column: str
    figure: str
    here: float | str | None
    pool: float | str | None
    stands_out: str = ""


def _united(lists: list[set[str]]) -> set[str]:
    """Letter case is each site's habit, and the first list's counts, unless one has both forms."""
    if any(len(set(map(label_key, own))) < len(own) for own in lists):
        return set[str]().union(*lists)
    return set({label_key(name): name for own in reversed(lists) for name in own}.values())


class Pool:
    """The total. No part of it can be checked, so this copes with any integers."""

    def __init__(self, settings: ClassifierSettings, total: Array, sites: int, cost: float) -> None:
        self.settings, self.layout = settings, Layout(settings)
        self.sites = int(np.clip(total[0], 1, sites))
        self.noise = self.layout.noise(cost) * self.sites**0.5
        rows = total[self.layout.histograms].reshape(-1, self.layout.width).astype(float)
        self._counts = dict(zip(self.layout.entries, rows, strict=True))
        names, room = list(self.layout.entries), NAMES // sites
        lists = {n: [set(map(str, e.values))] for n, e in self.layout.entries.items()}
        for part in total[-NAMES:][: sites * room].reshape(sites, room):
            for own in lists.values():
                own.append(set())
            text = (part[:, None] >> [16, 8, 0]).astype(np.uint8).tobytes()
            with suppress(msgspec.DecodeError, UnicodeError, IndexError):
                for at, name in msgspec.json.decode(text, type=list[tuple[int, str]]):
                    lists[names[at]][-1].add(name)
        self._names = {name: _united(own) for name, own in lists.items()}
        self.patients = max(1, round(float(np.median([self._clean(n).sum() for n in names]))))

    def _clean(self, name: str, less: Array | int = 0) -> Array:
        counts, end = self._counts[name] - less, self.layout.bins[name].first_word
        clean = np.where(counts > 4 * self.noise, counts, 0)
        if self._names[name]:
            named = [self.layout.bin_of(name, value) for value in self._names[name]]
            clean[named] = np.maximum(counts[named], 0)
        else:
            clean[1:end] = denoised(counts[1:end], self.noise)
            # These are expected, so less evidence will do.
            usual = [0, self.layout.bin_of(name, "0"), self.layout.bin_of(name, "1")]
            clean[usual] = np.where(counts[usual] > 3 * self.noise, counts[usual], clean[usual])
        return clean

    def _values(self, name: str) -> tuple[str, ...]:
        given = tuple(map(str, self.layout.entries[name].values))
        return given + tuple(
            v for v in columns.spellings(dict.fromkeys(self._names[name], 1)) if v not in given
        )

    def lines(self, path: Path | None) -> Iterator[Line]:
        """With this site's data at `path` beside the pool. That stays at the site."""
        texts, numbers = _cells(self.settings, path, Census()) if path else ([], [])
        binned = (
            _binned(self.layout, texts, numbers) if path else np.zeros((0, len(self._counts)), int)
        )
        size, rest = len(binned), max(1, self.patients - len(binned))
        yield Line("", "patients", size or None, self.patients)
        for at, (name, bins) in enumerate(self.layout.bins.items()):
            own = np.bincount(binned[:, at], minlength=bins.width)
            pool, others = self._clean(name), self._clean(name, own)
            shown = {value: self.layout.bin_of(name, value) for value in self._values(name)}
            shown.pop(OTHER, None)
            if not shown:
                yield from self._number(
                    name, numbers[at] if size else np.zeros(0), own, pool, others
                )
            elif size:
                unnamed = texts[at].filter(~np.isin(binned[:, at], [0, *shown.values()]))
                for value, count in unnamed.value_counts(sort=True).head(3).rows():
                    yield Line(name, value, count / size, None, "the pool does not name it")
            for value, place in (shown | ({"missing": 0} if own[0] or pool[0] else {})).items():
                gap = own[place] / max(1, size) - others[place] / rest
                odd = size and abs(gap) > 0.25 + 2 * self.noise / rest
                remark = f"far {'more' if gap > 0 else 'less'} often than elsewhere" if odd else ""
                here = float(own[place] / size) if size else None
                yield Line(name, value, here, min(1, float(pool[place]) / self.patients), remark)

    def _number(self, name: str, values: Array, *counts: Array) -> Iterator[Line]:
        points, values = self.layout.bins[name].points, values[np.isfinite(values)]
        own, pool, others = (row[1 : 1 + len(points)] for row in counts)
        pooled, rest, remark = shape(points, pool), shape(points, others), ""
        if len(values) > 1 and rest:
            (low, usual, high), middle = rest.quantiles, float(np.median(values))
            if not np.ptp(values) and high > low:
                remark = f"always {middle:g}: does that mean unknown?"
            elif high > low and abs(middle - usual) > 0.75 * (high - low) and len(set(values)) > 5:
                remark = f"typically {middle:.3g}, and {usual:.3g} elsewhere: is the unit the same?"
            elif codes := scaling.codes(values):
                remark = f"does {codes[0]:g} mean unknown?"
        mean, deviation = (
            (float(values.mean()), float(values.std())) if len(values) else (None, None)
        )
        yield Line(name, "mean", mean, pooled and pooled.mean, remark)
        yield Line(name, "deviation", deviation, pooled and pooled.deviation)
        yield Line(name, "histogram", *sparks(own, pool))

    def job_settings(self) -> dict[str, Any]:
        """The classes and the dictionary, as the pool gives them."""
        dictionary = dict(self.settings.dictionary)
        for name, entry in self.settings.entries.items():
            bins, counts = self.layout.bins[name], self._clean(name)
            numbers = counts[1 : 1 + len(bins.points)]
            found = shape(bins.points, numbers)
            values = self._values(name)
            usual = list(values) or [f"{value:.0f}" for value in (found.quantiles if found else ())]
            if entry == Entry() and usual and (dates := columns.by_values(usual)):
                entry = dates
            elif values:
                entry = replace(
                    entry, type="category", values=tuple(dict.fromkeys((*values, OTHER)))
                )
            elif not entry.scaling and found and found.quantiles[1] == bins.points[-1]:
                note = "Left out, as it looks like an identifier. If not, give it a `range`."
                entry = Entry("ignore", note=note)
            elif entry.kind == "number" and found:
                measured = shape(bins.points, numbers * (bins.points != 0)) or found
                lacks = not entry.type and columns.lacks_zero(
                    measured.mean, 1.4 * measured.deviation
                )
                mean, deviation, _ = measured if lacks else found
                center, spread = scaling.rounded(
                    np.array([mean]), np.array([deviation or abs(mean) or 1])
                )
                entry = replace(entry, type="number", center=center.item(), spread=spread.item())
                if lacks:
                    entry = replace(entry, missing=(*entry.missing, 0), note="Does 0 mean unknown?")
            elif not entry.is_whole:
                entry = Entry(
                    "ignore", note="Left out, as the pool shows no usual values. Is it text?"
                )
            dictionary[name] = entry
        given = self.settings.class_names
        classes = given + distinct(self._names[self.layout.label] - set(given))
        return {"classes": classes, "dictionary": msgspec.to_builtins(dictionary)}
