"""The one reader of CSV and TSV files, as people and spreadsheets save them.

It streams. What is untidy but plain in meaning is read; what is ambiguous raises DataError.
"""

import csv
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from pathlib import Path

from fedjury.roles.data.labels import label_key
from fedjury.roles.data.numerals import is_missing, readings
from fedjury.roles.data.problems import DataError, Problem, quoted

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
SEPARATORS = ",;\t|"
HEADER_WITHIN = 50
"""Lines."""
MAX_LINE = 4 << 20

_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|summe:?|gesamt:?")


@lru_cache(maxsize=1 << 16)
def column_key(name: str) -> str:
    """Equal for "Patient ID" and "patient_id"."""
    return label_key(name.replace("_", " "))


class Row:
    """Its methods raise DataError, which names the file and the line."""

    def __init__(self, table: "Table", line: int, cells: list[str]) -> None:
        self._table, self.line, self._cells = table, line, cells
        self.ragged = len(cells) < table.width or any(cells[table.width :])

    @property
    def where(self) -> str:
        return f"{self._table.path}, line {self.line}"

    def error(self, text: str) -> DataError:
        return DataError(Problem(self.where, text))

    def text(self, column: str) -> str:
        """Without the spaces around it."""
        if self.ragged:
            raise self.error(
                f"it has {len(self._cells)} cells but the header has {self._table.width}; "
                f"remove the line, or put quotes around values that hold {self._table.separator!r}"
            )
        return self._cells[self._table.index(column)]

    def number(self, column: str) -> float | None:
        """A finite number, or None if the cell is empty or says "n/a" or the like."""
        text = self.text(column)
        meanings = readings(text)
        if not meanings:
            if is_missing(text):
                return None
            raise self.error(
                f"{quoted(text)} in the column {quoted(column)} is not a number; "
                "mend it, or remove the line if it is not data"
            )
        value, *others = meanings.values()
        if others and others[0] != value:
            mark = self._table.decimal_mark(column, "," if "," in text else ".")
            if not mark:
                raise self.error(
                    f"{quoted(text)} in the column {quoted(column)} may mean {value:g} or "
                    f"{others[0]:g}; save the file with decimal points and no thousands "
                    "separators, and with other than three decimals"
                )
            value = meanings[mark]
        if math.isinf(value):
            raise self.error(f"{quoted(text)} in the column {quoted(column)} is too large; mend it")
        return value

    def integer(self, column: str) -> int | None:
        """Like `number`, for a count: here "1,234" and "1.234" can only mean 1234."""
        whole = {value for value in readings(self.text(column)).values() if value.is_integer()}
        value = whole.pop() if len(whole) == 1 else self.number(column)
        if value is not None and not value.is_integer():
            raise self.error(
                f"{quoted(self.text(column))} in the column {quoted(column)} "
                "is not a whole number; mend it"
            )
        return None if value is None else int(value)


class Table:
    """A file whose header is the line that names the `required` columns. Raises DataError."""

    def __init__(self, path: Path, required: Sequence[str]) -> None:
        self.path = path
        self.separator, self._header_line, self._header = self._find_header(required)
        self.width = len(self._header)
        self.columns = tuple(name for name in self._header if name)
        self._indexes: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(self._header):
            self._indexes[column_key(name)].append(index)
        for name in required:
            self.index(name)

    def _error(self, text: str, line: int = 0) -> DataError:
        return DataError(Problem(f"{self.path}, line {line}" if line else str(self.path), text))

    def _lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding="utf-8-sig", newline="") as file:
                while line := file.readline(MAX_LINE):
                    if len(line) == MAX_LINE:
                        raise self._error("a line is longer than 4 MiB; check that it is a table")
                    yield line
        except UnicodeDecodeError:
            raise self._error('it is not UTF-8 text; save it as "CSV UTF-8"') from None
        except OSError as error:
            raise self._error(f"it cannot be read ({error.strerror}); check the path") from None

    def _find_header(self, required: Sequence[str]) -> tuple[str, int, list[str]]:
        """The separator, the header's last line and its cells."""
        top = list(itertools.islice(self._lines(), HEADER_WITHIN))
        wanted = {column_key(name) for name in required}
        candidates = []
        for separator in SEPARATORS:
            # Each line is tried as a start, since a title above need not be well-formed CSV.
            for start in range(len(top)):
                reader = csv.reader(top[start:], delimiter=separator, skipinitialspace=True)
                try:
                    cells = [cell.strip() for cell in next(reader)]
                except csv.Error:
                    continue  # a cell past the library's limit: not a header, with this separator
                names = {column_key(cell) for cell in cells if cell}
                words = sum(not readings(cell) for cell in cells if cell)
                rank = (len(wanted & names), words)
                candidates.append((rank, -start, separator, start + reader.line_num, cells))
        if not any(cell for *_, cells in candidates for cell in cells):
            raise self._error("it is empty; export it again")
        *_, separator, line, cells = max(candidates, key=lambda candidate: candidate[:2])
        while cells and not cells[-1]:
            cells.pop()
        return separator, line, cells

    def has(self, column: str) -> bool:
        return column_key(column) in self._indexes

    def index(self, column: str) -> int:
        indexes = self._indexes.get(column_key(column), ())
        if len(indexes) == 1:
            return indexes[0]
        if indexes:
            raise self._error(f"two columns are named {quoted(column)}; rename one of them")
        names = ", ".join(map(quoted, self.columns[:12])) + ", ..." * (len(self.columns) > 12)
        raise self._error(f"it has no column {quoted(column)}; add it or rename one of: {names}")

    def _records(self) -> Iterator[tuple[int, list[str]]]:
        """Each with the line on which it starts. Blank rows and repeated headers are left out."""
        lines = itertools.islice(self._lines(), self._header_line, None)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=True)
        line = self._header_line + 1
        try:
            for record in reader:
                # Files that were joined end to end leave their byte-order marks inside.
                cells = [cell.strip().lstrip("\ufeff") for cell in record]
                if any(cells) and cells[: self.width] != self._header and cells != ["```"]:
                    yield line, cells
                line = self._header_line + reader.line_num + 1
        except csv.Error as error:
            raise self._error(f"it is not valid CSV ({error}); check its quotes", line) from None

    def rows(self) -> Iterator[Row]:
        """Raises DataError, also if there are none."""
        last: tuple[int, list[str]] | None = None
        total_is_a_value = False
        for record in self._records():
            if last:
                total_is_a_value = total_is_a_value or _says_total(last[1])
                yield Row(self, *last)
            last = record
        if not last:
            raise self._error("it has a header but no rows; export it again")
        if total_is_a_value or not _says_total(last[1]):
            yield Row(self, *last)

    @cached_property
    def _habits(self) -> dict[int, set[str]]:
        """By column: the marks seen as decimal marks, and "whole" if there are bare integers."""
        habits: dict[int, set[str]] = defaultdict(set)
        for _, cells in self._records():
            for index, cell in enumerate(cells):
                meanings = readings(cell)
                if len(meanings) == 1:
                    habits[index].update(meanings)
                elif meanings and meanings["."] == meanings[","] != 0:
                    habits[index].add("whole")
        return dict(habits)

    def decimal_mark(self, column: str, written: str) -> str:
        """For a value such as "1,234" that holds the mark `written`; empty if none can tell."""
        habits = self._habits.get(self.index(column), set())
        marks = habits - {"whole"}
        if not marks:
            marks = set[str]().union(*self._habits.values()) - {"whole"}
            if not marks and written == "." and self.separator != ";":
                marks = {"."}
            # Three decimals or none at all is how thousands look, whatever other columns do.
            if "whole" in habits and marks == {written}:
                return ""
        return next(iter(marks)) if len(marks) == 1 else ""


def _says_total(cells: list[str]) -> bool:
    return bool(_TOTAL.fullmatch(next(cell for cell in cells if cell).casefold()))
