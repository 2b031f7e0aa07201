"""A table's rows as vectors, by the columns and categories that the job names."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from fedjury.protocol.codec import encode
from fedjury.protocol.tensors import Array
from fedjury.roles.data.labels import distinct, label_key
from fedjury.roles.data.numerals import is_missing, readings
from fedjury.roles.data.problems import quoted
from fedjury.roles.data.table import Row, Table, column_key

OTHER = "*"
"""The category of all values that the job does not list."""
MAX_CATEGORIES = 200
MIN_HOLDERS = 3
"""A value that fewer patients have is not put in the job, where every site would see it."""
LARGEST = float(np.finfo(np.float32).max)

_IDENTIFIER = re.compile(r"(.* )?id|index|row|no|nr|#|mrn|unnamed: \d+")
_DATE_NAME = re.compile(r"(.* )?(date|dob|timestamp)( .*)?")
_DATE = re.compile(r"\d{1,4}[-/. ](\d\d?|[a-z]{3,9})[-/. ]\d{1,4}([ t].*)?")
_UNSTATED = {"", "na", "n/a", "#n/a", "nan", "null", "?"}


class Features:
    """A number for each numeric column, NaN if empty; for the others, a 0 or 1 per category."""

    def __init__(self, columns: Sequence[str], categories: Mapping[str, Sequence[str]]) -> None:
        listed = {column_key(column): values for column, values in categories.items()}
        self.names: list[str] = []
        self.numeric: list[bool] = []
        self._slots: dict[str, int | dict[str, int]] = {}
        for column in columns:
            start, values = len(self.names), listed.get(column_key(column))
            if values is None:
                self._slots[column] = start
                self.names.append(column)
            else:
                self._slots[column] = {label_key(v): start + k for k, v in enumerate(values)}
                self.names += [f"{column}={value}" for value in values]
            self.numeric += [values is None] * (len(self.names) - start)
        self.columns = sorted(columns, key=column_key)

    def cells(self, row: Row) -> list[str | float | None]:
        """The row's values, by the columns' names in order. Raises DataError."""
        return [
            row.number(column) if isinstance(self._slots[column], int) else row.text(column)
            for column in self.columns
        ]

    def read(self, row: Row) -> tuple[Array, bytes]:
        """The vector, and bytes that are equal for duplicates. Raises DataError."""
        x = np.zeros(len(self.names), np.float32)
        identity: list[str | float | None] = []
        for column, value in zip(self.columns, self.cells(row), strict=True):
            slot = self._slots[column]
            if isinstance(slot, dict):
                key = label_key(str(value))
                stated = key in slot or key not in _UNSTATED
                if stated and key not in slot and OTHER not in slot:
                    raise row.error(
                        f"the job has no category {quoted(str(value))} for {quoted(column)}; mend "
                        f'the value, or add it or "{OTHER}" (all others) to the job\'s `categories`'
                    )
                if stated:
                    x[slot[key if key in slot else OTHER]] = 1
                identity.append(key if stated else None)
            elif isinstance(value, float) and abs(value) > LARGEST:
                raise row.error(f"{value:g} in the column {quoted(column)} is too large; mend it")
            else:
                x[slot] = np.nan if value is None else value
                identity.append(value)
        return x, encode(identity)


class _Column:
    """What one column's values look like."""

    def __init__(self) -> None:
        self.rows = self.numbers = self.words = 0
        self.counts: Counter[str] = Counter()
        self.holders: dict[str, set[object]] = defaultdict(set)
        self.spellings: set[str] = set()
        self.counting_up = True
        self._last: float | None = None

    def add(self, text: str, holder: object) -> None:
        meanings = readings(text)
        self.rows += 1
        self.numbers += bool(meanings)
        self.words += not meanings and not is_missing(text)
        value = meanings.get(".")
        self.counting_up &= value is not None and self._last in (None, value - 1)
        self._last = value
        key = label_key(text)
        if key not in _UNSTATED and (key in self.counts or len(self.counts) < 10 * MAX_CATEGORIES):
            self.counts[key] += 1
            self.spellings.add(text)
            if len(self.holders[key]) < MIN_HOLDERS:
                self.holders[key].add(holder)

    def common(self) -> list[str]:
        commonest = self.counts.most_common(MAX_CATEGORIES)
        return [key for key, _ in commonest if len(self.holders[key]) >= MIN_HOLDERS]

    def categories(self) -> tuple[str, ...]:
        common = set(self.common())
        named = distinct(text for text in self.spellings if label_key(text) in common)
        return named if len(common) == len(self.counts) or OTHER in named else (*named, OTHER)

    def informative(self, name: str) -> bool:
        """Not a row number, an identifier, a date, free text, one constant word, or empty."""
        if _IDENTIFIER.fullmatch(column_key(name)) or _DATE_NAME.fullmatch(column_key(name)):
            return False
        if self.numbers > self.words:
            return not (self.counting_up and self.numbers > 20)
        counts = [self.counts[key] for key in self.common() if not _DATE.fullmatch(key)]
        return 2 * sum(counts) > self.words + self.numbers and counts != [self.rows]


def choose_columns(
    table: Table, given: Sequence[str], taken: Iterable[str], patient: str
) -> tuple[tuple[str, ...], dict[str, tuple[str, ...]]]:
    """The input columns, unless they are given, and the categories of those that hold words."""
    left_out = {column_key(name) for name in taken}
    names = given or sorted(
        (name for name in table.columns if column_key(name) not in left_out), key=column_key
    )
    seen = {name: _Column() for name in names}
    for name in names:
        table.index(name)
    for row in table.rows():
        # A ragged row is reported with all other problems, when the examples are read.
        if not row.ragged:
            holder = label_key(row.text(patient)) if patient else row.line
            for name, column in seen.items():
                column.add(row.text(name), holder)
    chosen = tuple(name for name in names if given or seen[name].informative(name))
    worded = [name for name in chosen if seen[name].words >= max(1, seen[name].numbers)]
    return chosen, {name: seen[name].categories() for name in worded}
