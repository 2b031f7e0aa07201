"""The one reader of tables, as people and spreadsheets save them: a block of rows at a time.

What is untidy but plain in meaning is read, and what is ambiguous is a problem. Text files are cut
into cells by `csv`, since polars takes a row that is too short for one that ends in empty cells.
"""

import csv
import itertools
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import polars as pl

from fedjury.protocol.tensors import Array
from fedjury.roles.data.labels import column_key, label_key, near_miss
from fedjury.roles.data.mapping import Column, advice, mapping_file, read_mapping
from fedjury.roles.data.numerals import is_missing, readings
from fedjury.roles.data.problems import DataError, Problem, quoted, reading

TYPED = (".xlsx", ".xlsm", ".parquet")
SUFFIXES = (".csv", ".tsv", ".tab", ".txt", *TYPED)
HEADER_WITHIN = 50
"""Lines."""
MAX_LINE = 4 << 20
BLOCK = 1 << 18
"""Cells."""
KEPT = 128 << 20
"""Bytes. A large table is kept as cells up to this size, since drafting reads it thrice."""
WHOLE_ROW = ""
"""In place of a column, for a fault that makes the row's cells meaningless."""
_last: dict[object, list[pl.DataFrame]] = {}

_TOTAL = re.compile(
    r"((grand )?totals?|sum|summe|gesamt|mean|average|median|mittelwert):?( ?\(.*\))?"
)
_FIGURE = re.compile(r"[-+(]?[\d.,' ]*(e[-+]?\d+)?[)%]?")


def _written(value: object) -> str:
    """A typed cell as text. A fourth decimal keeps 1.234 from looking like thousands."""
    text = "" if value is None else str(value)
    return text + "0" * (isinstance(value, float) and text[-4:-3] == ".")


class Block:
    """Consecutive rows. Reading a column adds what is wrong to `faults`, by row and column."""

    def __init__(
        self, table: "Table", cells: pl.DataFrame, faults: dict[int, dict[str, Problem]]
    ) -> None:
        self.table, self.cells, self.faults = table, cells, faults

    def __len__(self) -> int:
        return len(self.cells)

    def where(self, row: int) -> str:
        return f"{self.table.path}, line {self._lines[row]}"

    @cached_property
    def _lines(self) -> list[int]:
        return self.cells["line"].to_list()

    def refuse(self, wrong: Array, column: str, kind: str, text: Callable[[int], str]) -> None:
        """A cell keeps its first fault. `text` takes the row."""
        kind = f"{column}: {kind}"
        for row in np.flatnonzero(wrong).tolist():
            own = self.faults.setdefault(row, {})
            if column not in own and WHOLE_ROW not in own:
                own[column] = Problem(self.where(row), text(row), kind)

    def blame(self, wrong: Array, column: str, text: str) -> None:
        """The text goes on from the cell's value, and may end in a semicolon and a remedy."""
        cells = self.cells.to_series(self.table.index(column))
        rest, kind = f"in the column {quoted(column)} {text}", text.partition(";")[0]
        self.refuse(wrong, column, kind, lambda row: f"{quoted(cells[row])} {rest}")

    def text(self, column: str, missing: Sequence[object] = ()) -> pl.Series:
        """In the job's spelling, and empty in place of a code for a missing value."""
        cells, own = self.cells.to_series(self.table.index(column)), self.table.own(column)
        codes = {label_key(str(code)): "" for code in (*missing, *own.missing)}
        if not (spellings := codes | {label_key(k): str(v) for k, v in own.values.items()}):
            return cells
        found = (cell for cell in cells.unique() if label_key(cell) in spellings)
        return cells.replace({c: str(own.values.get(c, spellings[label_key(c)])) for c in found})

    def numbers(self, column: str, missing: Sequence[object] = (), whole: bool = False) -> Array:
        """In the job's unit, and NaN if missing. If `whole`, "1,234" and "1.234" mean 1234."""
        own = self.table.own(column)
        codes = (*missing, *own.missing)
        cells = self.cells.to_series(self.table.index(column))
        if own.values or any(isinstance(code, str) for code in codes):
            cells = self.text(column, missing)
        point, comma = readings(cells)
        values = np.where(np.isnan(point) | (whole & (np.rint(comma) == comma)), comma, point)
        if len(blank := np.flatnonzero(wrong := np.isnan(values))):
            wrong[blank] = ~is_missing(cells.gather(blank))
            text = "is not a number; mend it, list it as `missing` or give its number in `values`"
            self.blame(wrong, column, f"{text}, in {mapping_file(self.table.path)}")
        twofold = (point != comma) & ~np.isnan(point + comma) & (not whole)

        def ambiguous(file: Path, row: int) -> str:
            return (
                f"{quoted(cells[row])} in the column {quoted(column)} may mean {point[row]:g} or "
                f'{comma[row]:g}; write decimal = "." or "," in {file}'
            )

        for written in ".," if twofold.any() else "":
            rows = twofold & cells.str.contains(written, literal=True).to_numpy()
            if rows.any() and (mark := self.table.decimal_mark(column, written)):
                values[rows] = (point if mark == "." else comma)[rows]
            elif rows.any():
                file = mapping_file(self.table.path)
                self.refuse(rows, column, "ambiguous", partial(ambiguous, file))
        values[np.isin(values, [code for code in codes if isinstance(code, int | float)])] = np.nan
        if own.factor is not None or own.offset:
            # Rounded, so that a value that was converted there and back is what it was.
            scaled = pl.Series(values * (1 if own.factor is None else own.factor) + own.offset)
            values = scaled.round_sig_figs(12).to_numpy(writable=True)
        self.blame(np.abs(values) > np.finfo(np.float32).max, column, "is too large; mend it")
        return values


@lru_cache(maxsize=16)
def _texts(block: Block, column: str) -> list[str]:
    return block.text(column).to_list()


@lru_cache(maxsize=16)
def _numbers(block: Block, column: str, whole: bool) -> tuple[list[float], Block]:
    apart = Block(block.table, block.cells, {})
    values = apart.numbers(column, whole=whole)
    apart.blame(whole & (np.floor(values) < values), column, "is not a whole number")
    return values.tolist(), apart


class Row(NamedTuple):
    """For small tables. Its methods raise DataError, which names the file and the line."""

    block: Block
    place: int

    def error(self, text: str) -> DataError:
        return DataError(Problem(self.block.where(self.place), text))

    def _check(self, *blocks: Block) -> None:
        for block in blocks:
            if self.place in block.faults:
                raise DataError(*block.faults[self.place].values())

    def text(self, column: str) -> str:
        self._check(self.block)
        return _texts(self.block, column)[self.place]

    def number(self, column: str, whole: bool = False) -> float | None:
        values, apart = _numbers(self.block, column, whole)
        self._check(self.block, apart)
        return None if np.isnan(values[self.place]) else values[self.place]

    def integer(self, column: str) -> int | None:
        return None if (value := self.number(column, whole=True)) is None else int(value)


class Table:
    """A file whose header is the line that names the `required` columns. Raises DataError."""

    def __init__(self, path: Path, required: Sequence[str]) -> None:
        self.path, self._mapping = path, read_mapping(path)
        self.step = BLOCK
        """The most rows in a block."""
        self._suffix = path.suffix.lower()
        self._own = {
            column_key(name): Column(own) if isinstance(own, str) else own
            for name, own in self._mapping.columns.items()
        }
        self._renamed = {column_key(self.own(name).name): name for name in self._mapping.columns}
        self._renamed.pop("", None)
        self._find_header({column_key(self.own(name).name or name) for name in required})
        # A name that the mapping gives to another column no longer means this one.
        taken = set(map(column_key, self._renamed.values()))
        self._names = [
            self._renamed.get(key := column_key(name), "" if key in taken else name)
            for name in self._header
        ]
        self._keys = list(map(column_key, self._names))
        self.columns = tuple(filter(None, self._names))
        if absent := [name for name in required if not self.has(name)]:
            used = set(map(column_key, required))
            spare = [
                quoted(n) for n, k in zip(self._header, self._keys, strict=True) if k not in used
            ]
            remedy = advice(path, **dict.fromkeys(absent[:20], "NAME"))
            raise self._error(
                f"it has no column {', '.join(map(quoted, absent[:20]))}; "
                f"{remedy}, where NAME is "
                f"the right one of: {', '.join(spare[:30]) or '(it has no others)'}; "
                "or add an empty column for an input that this site lacks"
            )
        # A mapping may serve several tables, so only a near miss is a slip.
        idle = [key for key, own in self._own.items() if key not in self._keys and not own.name]
        for name in (name for name in required if idle and column_key(name) not in self._own):
            if slip := near_miss(name, idle):
                text = f"{path.name} has no column {quoted(slip)}; is {quoted(name)} meant?"
                raise DataError(Problem(str(mapping_file(path)), text))

    def _error(self, text: str, line: int = 0) -> DataError:
        return DataError(Problem(f"{self.path}, line {line}" if line else str(self.path), text))

    def own(self, column: str) -> Column:
        return self._own.get(column_key(column)) or Column()

    def advice(self, column: str, **more: object) -> str:
        """What the site's mapping should say of a column, with what it says already."""
        return advice(self.path, **{column: msgspec.to_builtins(self.own(column)) | more})

    def has(self, column: str) -> bool:
        return bool(column) and column_key(column) in self._keys

    def index(self, column: str) -> int:
        if self._keys.count(key := column_key(column)) > 1:
            raise self._error(f"two columns are named {quoted(column)}; rename one of them")
        return self._keys.index(key)

    def _lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding=self._mapping.encoding, newline="") as file:
                yield from iter(partial(file.readline, MAX_LINE), "")
        except UnicodeError:
            raise self._error(
                'it is not UTF-8 text; save it as "CSV UTF-8", or write its encoding in '
                f'{mapping_file(self.path)}: encoding = "cp1252" for a CSV file from Excel in '
                'the West, or "utf-16" for its "Unicode text"'
            ) from None
        except OSError as error:
            raise self._error(f"it cannot be read ({error.strerror}); check the path") from None

    def _sheets(self) -> Iterator[tuple[str, Iterator[list[str]]]]:
        import openpyxl  # Slow, and most tables do without.

        with self.path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            for sheet in openpyxl.load_workbook(file, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # Some programs write wrong ones.
                if self._mapping.sheet in ("", sheet.title):
                    rows = sheet.iter_rows(values_only=True)
                    yield sheet.title, (list(map(_written, r)) for r in rows)

    def _starts(self) -> Iterator[tuple[str, int, list[str]]]:
        """Whatever might be the header: its separator or sheet, its last line and its cells."""
        if self._suffix == ".parquet":
            yield "", 0, list(pl.read_parquet_schema(self.path.absolute()))
        elif self._suffix in TYPED:
            for title, rows in self._sheets():
                for line, cells in enumerate(itertools.islice(rows, HEADER_WITHIN), 1):
                    yield title, line, cells
        else:
            top = [line.lstrip("\ufeff") for line in itertools.islice(self._lines(), HEADER_WITHIN)]
            if MAX_LINE in map(len, top):
                raise self._error("a line is longer than 4 MiB; check that it is a table")
            # Each line is tried as a start, since a title above need not be well-formed CSV.
            for start, text in enumerate(top):
                for separator in ",;\t|" + " " * ('" "' in text):
                    reader = csv.reader(top[start:], delimiter=separator, skipinitialspace=True)
                    try:
                        cells = next(reader)
                    except csv.Error:
                        continue  # A cell past the library's limit: no header, with this separator.
                    yield separator, start + reader.line_num, cells

    def _find_header(self, wanted: set[str]) -> None:
        def rank(start: tuple[str, int, list[str]]) -> tuple[int, int]:
            cells = [cell.strip() for cell in start[2]]
            words = sum(not _FIGURE.fullmatch(cell) for cell in cells)
            return len(wanted & set(map(column_key, cells))), words

        with reading(self.path, "export it again"):
            starts = sorted(self._starts(), key=rank, reverse=True)
        if not starts or rank(starts[0]) == (0, 0):
            raise self._error("it is empty; export it again")
        self._part, self._header_line, cells = starts[0]
        found = rank(starts[0])[0]
        sheets = sorted({start[0] for start in starts if rank(start)[0] == found > 0})
        if self._suffix in TYPED and len(sheets) > 1:
            file = mapping_file(self.path)
            raise self._error(f'the sheets {sheets} all fit; write sheet = "NAME" in {file}')
        self._header = [cell.strip() for cell in cells]
        while not self._header[-1]:
            self._header.pop()
        # R leaves the column of row names out of the header. Stray commas must not pass for that.
        if self._suffix not in TYPED:
            below = list(itertools.islice(self._lines(), self._header_line, HEADER_WITHIN + 9))
            rows = [row for _, row in itertools.islice(self._records(), 9) if row]
            longer = all(len(row) == len(cells) + 1 for row in rows) and any(r[-1] for r in rows)
            named = len({row[0] for row in rows}) == len(rows)
            if longer and named and (self._part != "," or below[0].startswith('"')):
                self._header.insert(0, "")

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Each with the line on which it starts."""
        line = self._header_line + 1
        if self._suffix in TYPED:
            for title, rows in self._sheets():
                if title == self._part:
                    for number, row in enumerate(itertools.islice(rows, line - 1, None), line):
                        yield number, row + [""] * (len(self._header) - len(row))
            return
        lines = itertools.islice(self._lines(), line - 1, None)
        reader = csv.reader(lines, delimiter=self._part, skipinitialspace=True, strict=True)
        first = line
        try:
            for record in reader:
                yield line, record
                line = first + reader.line_num
        except csv.Error as error:
            raise self._error(f"it is not valid CSV ({error}); check its quotes", line) from None

    def _frames(self) -> Iterator[pl.DataFrame]:
        """A column of text for each in the header, then "line", and "cells" if a row is ragged."""
        width = len(self._header)
        step = max(64, BLOCK // width)
        if self._suffix == ".parquet":
            scan = pl.scan_parquet(self.path.absolute(), glob=False)
            named = []
            for place, kind in enumerate(scan.collect_schema().dtypes()):
                text = pl.lit("") if kind.is_nested() or kind == pl.Binary else pl.nth(place)
                text = text.dt.to_string() if kind == pl.Duration else text.cast(pl.String)
                text = text.str.replace(r"\.\d{3}$", "${0}0") if kind.is_numeric() else text
                named.append(text.fill_null("").alias(str(place)))
            lines = pl.int_range(1, pl.len() + 1).alias("line")
            yield from scan.select(*named, lines, cells=0).collect_batches(chunk_size=step)
            return
        records = self._records()
        while True:
            # One flat list, since the garbage collector would walk a list for each row many times.
            flat, numbers, ragged = list[str](), list[int](), np.zeros(step, np.int32)
            for number, row in itertools.islice(records, step):
                if len(row) != width:
                    odd = "".join(row[width:] or row).strip(" `\t\x1a")
                    ragged[len(numbers)] = len(row) * bool(odd)
                    row = ((row if odd or len(row) > width else []) + [""] * width)[:width]
                flat += row
                numbers.append(number)
            if not numbers:
                return
            columns = {str(at): pl.Series(flat[at::width], dtype=pl.String) for at in range(width)}
            yield pl.DataFrame(columns | {"line": numbers, "cells": ragged[: len(numbers)]})

    def _tidy_frames(self) -> Iterator[pl.DataFrame]:
        status = self.path.stat()
        key = (self.path, status.st_size, status.st_ctime_ns, self._mapping.encoding, *self._header)
        if key in _last:
            yield from _last[key]
            return
        _last.clear()
        cells = [pl.nth(place) for place in range(len(self._header))]
        kept, size = list[pl.DataFrame](), 0
        # Files that were joined end to end leave their byte-order marks inside.
        tidy = [cell.str.strip_chars().str.strip_chars_start("\ufeff") for cell in cells]
        header = pl.all_horizontal(c == name for c, name in zip(cells, self._header, strict=True))
        filled = pl.any_horizontal(cell != "" for cell in cells) | (pl.col("cells") > 0)
        for frame in self._frames():
            frame = frame.with_columns(tidy).filter(filled & ~header)
            size += 16 * frame.height * frame.width + int(frame.estimated_size()) // 2
            kept = [*kept, frame] if size < KEPT else []
            yield frame
        if size > KEPT // 64 and kept:
            _last[key] = kept

    def _ragged(self, counts: Array, row: int) -> str:
        return (
            f"it has {counts[row]} cells but the header has {len(self._header)}; remove the "
            f"line, or put quotes around values that hold {self._part!r}"
        )

    def blocks(self) -> Iterator[Block]:
        """Without blank rows and repeated headers. Raises DataError, also if there are no rows."""
        empty = True
        with reading(self.path, "export it again"):
            for frame in (f for part in self._tidy_frames() for f in part.iter_slices(self.step)):
                empty, block, counts = False, Block(self, frame, {}), frame["cells"].to_numpy()
                block.refuse(counts > 0, WHOLE_ROW, "ragged", partial(self._ragged, counts))
                yield block
        if empty:
            raise self._error("it has a header but no rows; export it again")

    def data(self, values: dict[str, Sequence[object]] | None = None) -> Iterator[Block]:
        """The same without last rows of totals: the word, and nothing else but figures.

        It is data after all where the word is among its column's `values`.
        """
        blocks = self.blocks()
        last = next(blocks)
        for block in blocks:
            yield last
            last = block
        while len(last) and self.is_total(last, values or {}):
            last.faults.pop(len(last) - 1, None)
            last = Block(self, last.cells[:-1], last.faults)
        if len(last):
            yield last

    def is_total(self, block: Block, values: dict[str, Sequence[object]]) -> bool:
        row = zip(self._keys, block.cells.row(-1), strict=False)
        words = [(key, cell.casefold()) for key, cell in row if not _FIGURE.fullmatch(cell)]
        listed = {(column_key(n), label_key(str(v))) for n, own in values.items() for v in own}
        return len(words) == 1 and bool(_TOTAL.fullmatch(words[0][1])) and words[0] not in listed

    def rows(self) -> Iterator[Row]:
        return (Row(block, place) for block in self.data() for place in range(len(block)))

    @cached_property
    def _habits(self) -> list[set[str]]:
        """By column: the marks seen as decimal marks, and "whole" if there are bare integers."""
        habits: list[set[str]] = [set() for _ in self._header]
        for block in self.blocks():
            for own, cells in zip(habits, block.cells.iter_columns(), strict=False):
                point, comma = readings(cells)
                seen = {
                    ".": np.isnan(comma) > np.isnan(point),
                    ",": np.isnan(point) > np.isnan(comma),
                }
                seen["whole"] = (point == comma) & (point != 0)
                own.update(habit for habit, rows in seen.items() if rows.any())
        return habits

    def decimal_mark(self, column: str, written: str) -> str:
        """For a value such as "1,234" that holds the mark `written`; empty if none can tell."""
        if self._mapping.decimal or self._suffix in TYPED:
            return self._mapping.decimal
        habits = self._habits[self.index(column)]
        marks = habits - {"whole"}
        if not marks:
            marks = set[str]().union(*self._habits) - {"whole"}
            if not marks and written == "." and self._part != ";":
                marks = {"."}
            # Three decimals or none at all is how thousands look, whatever other columns do.
            if "whole" in habits and marks == {written}:
                return ""
        return next(iter(marks)) if len(marks) == 1 else ""
