"""Choosing a table's input columns and their categories, where the job does not name them."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from fedjury.roles.data.features import OTHER
from fedjury.roles.data.labels import distinct, is_unstated, label_key
from fedjury.roles.data.numerals import is_missing, readings
from fedjury.roles.data.problems import quoted
from fedjury.roles.data.table import Row, Table, column_key

MAX_CATEGORIES = 200
MIN_HOLDERS = 3
"""A value that fewer patients have is not put in the job, where every site would see it."""
MAX_BANDS = 12
"""Up to this many values such as "5 mg" are categories; more are a measurement."""

_PERSON = "patient|subject|person|participant"
_PATIENT = re.compile(rf"({_PERSON}) ?(id|no|nr|number)?|case ?id|mrn|pid")
_IDENTIFIER = re.compile(
    rf"(.* )?(id|mrn|pid|name|surname)|.+ (no|nr)|index|row|#|unnamed: \d+"
    rf"|({_PERSON}|case|record|accession|encounter|sample|serial) ?(id|number)"
    r"|(.* )?(date|dob|timestamp)( .*)?"
)
_DATE = re.compile(r"\d{1,4}[-/. ](\d\d?|[a-z]{3,9})[-/. ]\d{1,4}([ t].*)?")
_QUANTITY = re.compile(r"[<>≤≥~]?=? ?-?\d[\d.,]* ?(/ ?\d+|[%°a-zμ/]{1,8})?")


def _words(column: str) -> str:
    return column_key(re.sub(r"(?<=[a-z])(?=[A-Z])|-", " ", column))


def names_patient(column: str) -> bool:
    return bool(_PATIENT.fullmatch(_words(column)))


class _Column:
    """What one column's values look like."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.rows = self.numbers = self.words = self.quantities = 0
        self.first_quantity: Row | None = None
        self.counts: Counter[str] = Counter()
        self.holders: dict[str, set[object]] = defaultdict(set)
        self.spellings: set[str] = set()
        self.counting_up = True
        self._last = -1.0

    def add(self, row: Row, holder: object) -> None:
        text = row.text(self.name)
        meanings, key = readings(text), label_key(text)
        self.rows += 1
        self.numbers += bool(meanings)
        if not meanings and not is_missing(text):
            self.words += 1
            if _QUANTITY.fullmatch(key):
                self.quantities += 1
                self.first_quantity = self.first_quantity or row
        value = meanings.get(".", -1.0)
        self.counting_up &= value > self._last and value.is_integer()
        self._last = value
        if not is_unstated(key) and (key in self.counts or len(self.counts) < 10 * MAX_CATEGORIES):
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

    def check_is_no_measurement(self) -> None:
        """Values such as "70 kg" or "<5" must not pass for categories or for free text."""
        row = self.first_quantity
        if row and 2 * self.quantities > self.words and len(self.counts) > MAX_BANDS:
            raise row.error(
                f"{quoted(row.text(self.name))} in the column {quoted(self.name)} is not a plain "
                "number; mend such values, or put the column under `ignore` or `categories`"
            )

    def informative(self) -> bool:
        """Not a row number, dates, free text, one constant word, or empty."""
        if self.numbers > self.words:
            return not (self.counting_up and self.numbers > 20)
        counts = [self.counts[key] for key in self.common() if not _DATE.fullmatch(key)]
        return 2 * sum(counts) > self.words + self.numbers and counts != [self.rows]


def choose_columns(
    table: Table, given: Sequence[str], taken: Iterable[str], patient: str
) -> tuple[tuple[str, ...], dict[str, tuple[str, ...]]]:
    """The input columns, unless they are given, and the categories of those that hold words.

    Columns that are `taken` are not looked at. Raises DataError.
    """
    left_out = {column_key(name) for name in taken}
    names = given or [name for name in table.columns if not _IDENTIFIER.fullmatch(_words(name))]
    seen = [_Column(name) for name in names if column_key(name) not in left_out]
    for row in table.rows():
        # A ragged row is reported with all other problems, when the examples are read.
        if not row.ragged:
            holder = label_key(row.text(patient)) if patient else row.line
            for column in seen:
                column.add(row, holder)
    worded = [column for column in seen if column.words >= max(1, column.numbers)]
    for column in worded:
        column.check_is_no_measurement()
    chosen = given or sorted((c.name for c in seen if c.informative()), key=column_key)
    return tuple(chosen), {c.name: c.categories() for c in worded if c.name in chosen}
