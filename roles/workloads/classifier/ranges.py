"""Holding a site's values to the job's terms: its shape, its ranges and, where plain, its units."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from fedjury.protocol.tensors import Array
from fedjury.roles.data.columns import lacks_zero
from fedjury.roles.data.dictionary import OTHER, Entry
from fedjury.roles.data.examples import Example
from fedjury.roles.data.features import UNKNOWN, Features, bare, look_up, places, respelling
from fedjury.roles.data.problems import DataError, Problem, quoted
from fedjury.roles.data.scaling import CODES, LIMIT, codes
from fedjury.roles.data.table import WHOLE_ROW, Block, Row, Table
from fedjury.roles.workloads.classifier.settings import ClassifierSettings, OutcomeSettings

FAR = 100
"""Spreads from the center: no outlier, but a mistake."""
FLAT = 1 / 32
"""Of a spread. Images whose values all lie this close together would look blank."""
ENOUGH = 5
SAMPLE = 1 << 22
"""Values."""
UNITS = (
    ("[ck]reat", 88.4, 0, "mg/dL and µmol/L"),
    (r"\bhg?b\b|moglobin", 1.611, 0, "mmol/L and g/dL"),
    ("trigl", 88.57, 0, "mmol/L and mg/dL"),
    ("[ck]al[cz]ium", 4.008, 0, "mmol/L and mg/dL"),
    ("chol|[hl]dl", 38.67, 0, "mmol/L and mg/dL"),
    ("glu[ck]|sugar", 18.016, 0, "mmol/L and mg/dL"),
    ("bili", 17.1, 0, "mg/dL and µmol/L"),
    ("a1c", 10.929, -23.497, "per cent and mmol/mol"),
    (r"\bage\b|alter", 12, 0, "years and months"),
    ("pressure|bp|o2", 7.5006, 0, "kPa and mmHg"),
    ("height", 2.54, 0, "inches and cm"),
    ("weight|gewicht", 2.2046, 0, "kg and pounds"),
    ("temp", 1.8, 32, "°C and °F"),
)
"""What a column's name holds, the factor and offset from one unit to the other, and the units."""


def _conversion(column: str, usual: float, center: float) -> tuple[dict[str, float], str, bool]:
    """The mapping that takes a usual value to the center, its reason, and whether it is known."""
    for name, factor, offset, why in UNITS:
        for a, b in ((factor, offset), (1 / factor, -offset / factor)):
            there = a * usual + b
            closer = abs(center - there) < min(abs(center - usual) / 3, max(center, there) / 2)
            if closer and re.search(name, column.lower().replace("_", " ")):
                line = {"factor": a, "offset": b} if b else {"factor": a}
                return {key: float(f"{v:.6g}") for key, v in line.items()}, why, True
    ratio = abs(center / usual) if center and usual else 1
    if (power := round(np.log10(ratio))) and 0.5 < ratio / 10**power < 2:
        return {"factor": 10**power}, "if a prefix such as milli differs", False
    return {"factor": float(f"{ratio:.2g}")}, "a guess: find the exact one", False


def of_arrays(
    settings: ClassifierSettings, path: Path, found: Iterable[Example | Problem], singly: bool
) -> Iterator[Example | Problem]:
    """With `singly`, each example must be fit to predict from."""
    center, spread = np.array(settings.center), np.array(settings.spread)
    vectors = len(settings.shape) == 1
    far, known = np.zeros((2, settings.shape[0] if vectors else 2), np.int64)
    low, high = np.inf, -np.inf
    for example in found:
        if isinstance(example, Example):
            if (x := example.x).shape != settings.shape:
                text = f"its shape is {list(x.shape)}, not {list(settings.shape)} as in the job"
                raise DataError(
                    Problem(example.where, f"{text}; save it like the submitter's data")
                )
            if not vectors:
                x = np.array([np.fmin.reduce(x, None), np.fmax.reduce(x, None)], np.float64)
                low, high = np.fmin(low, x[0]), np.fmax(high, x[1])
            beyond = np.abs(x - center) > FAR * spread
            far, known = far + beyond, known + ~np.isnan(x)
            if singly and (beyond.any() or np.isnan(x).all()):
                example = Problem(example.where, "it is empty or far outside the job's range")
        yield example
    remedy = "convert them to the submitter's units, or set `center` and `spread` in the job"
    if (lost := 2 * far > np.maximum(known, ENOUGH)).any():
        text = f"most values of {f'x[:, {lost.argmax()}]' if vectors else 'x'} lie far outside"
        raise DataError(Problem(str(path), f"{text} the job's range; {remedy}"))
    if 0 <= high - low < FLAT * spread[0] and known[0] >= ENOUGH:
        text = f"its values run only from {low:g} to {high:g}, far less than the job's"
        raise DataError(Problem(str(path), f"{text}; {remedy}"))


class TableCheck:
    """Each row as it is read, and then each column as a whole, by a sample."""

    def __init__(self, settings: ClassifierSettings, table: Table, features: Features) -> None:
        self._table, self._features = table, features
        width = len(features.names)
        self._center, self._spread = (
            np.broadcast_to(values, width) for values in (settings.center, settings.spread)
        )
        self._sample, self._step, self._rows = np.zeros((0, width), np.float32), 1, 0
        self._held = np.zeros(width, bool)
        self._unfit: dict[str, str] = {}
        """By column: a problem of all of it, which one block has shown."""

    def rows(self, block: Block, x: Array, singly: bool) -> None:
        self._rows += len(x)
        self._held |= (x > 0).any(0)
        self._sample = np.concatenate([self._sample, x[:: self._step]])
        if len(self._sample) > min(20_000, max(200, SAMPLE // x.shape[1])):
            self._sample, self._step = self._sample[::2], 2 * self._step
        for column, entry in self._features.entries.items():
            if singly and OTHER in entry.values:
                self._numbers_for_words(block, column, entry)
            if entry.kind != "number":
                continue
            at = self._features.starts[column]
            values, center, spread = x[:, at], self._center[at], self._spread[at]
            if entry.range:
                low, high = np.array(entry.range, np.float32)
                wrong = (values < low) | (values > high)
                if wrong.any() and (problem := self._number(column, entry, values)):
                    self._unfit.setdefault(column, problem)
                    continue
                text = f"is outside the job's range of {low:g} to {high:g} {entry.unit}".strip()
                block.blame(wrong, column, f"{text}; mend it, or list it as a `missing` code")
            elif singly:
                distance = np.abs(values - center) / spread
                tight = center >= 3 * spread and self._table.own(column).factor is None
                wrong = distance > (2 * LIMIT if tight else FAR)
                wrong |= (distance > LIMIT) & np.isin(values, CODES)
                named = any(f > 15 and re.search(n, column.lower()) for n, f, *_ in UNITS)
                if 0 in entry.missing and center > 0:
                    # A small whole number, such as a child's age, is likelier true than converted.
                    wrong |= (values < center / 8) & (named | (values != np.rint(values)))
                elif named and center >= spread and self._table.own(column).factor is None:
                    wrong |= (values > 0) & (values < center / 12)
                text = f"lies far from the job's usual {center:g} {entry.unit}".strip()
                block.blame(wrong, column, f"{text}; check its unit, or list it as `missing`")
        if singly:
            empty, text = self._features.is_empty(x), "all of its inputs are empty; fill them in"
            block.refuse(empty, WHOLE_ROW, "empty", lambda _: text)

    def _numbers_for_words(self, block: Block, column: str, entry: Entry) -> None:
        """Such a cell is another coding, not a rare value, and a few rows cannot show that."""
        if not re.search(r"\d", "".join(map(str, entry.values))):
            cells = block.text(column, entry.missing)
            coded = cells.str.contains(r"^[\d.,]*\d$").to_numpy()
            if (coded := coded & (look_up(cells, places(entry.values)) == UNKNOWN)).any():
                own = cells.filter(coded).unique().sort()[:8]
                remedy = respelling(self._table, column, own, entry.values)
                block.blame(coded, column, f"is a number where the job has words; {remedy}")

    def columns(self) -> list[Problem]:
        """After the last block."""
        problems = []
        for column, entry in self._features.entries.items():
            at = self._features.starts[column]
            if entry.kind == "number":
                problems.append(
                    self._unfit.get(column) or self._number(column, entry, self._sample[:, at])
                )
            elif unlisted := self._features.unlisted.get(column):
                # "*" is for rare values. It must not swallow a site's own spelling of a listed one.
                listed = {v: self._held[k] for k, v in enumerate(entry.values, at) if v != OTHER}
                lacks = [value for value, held in listed.items() if not held]
                respelled, many = set(map(bare, lacks)), max(ENOUGH, self._rows / 5)
                foreign = len(lacks) > 0.75 * len(listed) and unlisted.total() >= 2.5 * many
                own = [
                    value
                    for value, count in unlisted.most_common()
                    if foreign or count >= many or bare(value) in respelled
                ][:30]
                if own and lacks:
                    problems.append(
                        f"the column {quoted(column)} has {', '.join(map(quoted, own[:3]))}, "
                        f"which the job does not list, and never {quoted(str(lacks[0]))}; "
                        + respelling(self._table, column, sorted(own), entry.values)
                    )
        return [Problem(str(self._table.path), text) for text in problems if text]

    def _number(self, column: str, entry: Entry, values: Array) -> str:
        at, own = self._features.starts[column], self._table.own(column)
        center, spread, values = self._center[at], self._spread[at], values[np.isfinite(values)]
        if len(values) < ENOUGH:
            return ""
        least, most = entry.range or (center - LIMIT * spread, center + LIMIT * spread)
        low, middle, high = np.quantile(values, (0.1, 0.5, 0.9)).tolist()
        unsure, distinct = not entry.range and own.factor is None, set(values.tolist())
        near = (center - 3 * spread, center + 3 * spread) if unsure else (least, most)
        odd = [code for code in codes(values) if not near[0] <= code <= near[1]]
        if distinct == {0} and (least > 0 or (unsure and lacks_zero(center, 1.25 * spread))):
            odd = [0]
        first = 0 if 0 <= center < 0.75 else 1 if 1.25 < center <= 2 else None
        if unsure and first is not None and spread < 0.8 and distinct == {1 - first, 2 - first}:
            spellings = {str(1 - first + k): first + k for k in (0, 1)}
            return (
                f"the column {quoted(column)} has {1 - first} and {2 - first} where the job seems "
                f"to have {first} and {first + 1}; if they mean the same in that order, "
                f"{self._table.advice(column, values=spellings)}, or else factor = 1"
            )
        if odd:
            written = [(code - own.offset) / (own.factor or 1) for code in odd]
            remedy = self._table.advice(column, missing=[*own.missing, *written])
            text = f"{odd[0]:g} in the column {quoted(column)} is far from the job's usual"
            return (
                f"{text} {center:g}; if it means unknown, {remedy}{', or else factor = 1' * unsure}"
            )
        if not entry.range and least <= middle <= most:
            far = values[np.abs(values - center) > FAR * spread]
            if len(far) > max(ENOUGH, len(values) / 10):
                text = (
                    f"many values of {quoted(column)}, such as {far[0]:g}, lie far from the job's"
                )
                return f"{text} usual {center:g}; mend their unit, or give the job a `range` for it"
        # A site's patients may differ by some spreads, but not also by a multiple.
        usual = float(values.clip(*np.quantile(values, (0.02, 0.98))).mean())
        ratio, width = center / usual if usual else 1, (high - low) / spread
        line, why, known = _conversion(column, usual, center)
        shifted = abs(middle - center) > 4 * spread and not 0.55 < ratio < 1.8 and ratio > 0
        shrunk = 0 < low < high and ratio > 5 and width < 0.5 and center >= spread / 2
        grown = low > center > 0 and ratio < 0.2 and width > 6
        named = known and not low - spread / 2 < center < high + spread / 2
        suspect = unsure and len(distinct) >= ENOUGH and (shifted or shrunk or grown or named)
        if least <= middle <= most and not suspect:
            return ""
        otherwise = "factor = 1" if least <= middle <= most else "the job needs a wider `range`"
        remedy = f"if the unit differs, {self._table.advice(column, **line)} ({why}), and if not, "
        return (
            f"most values of {quoted(column)} lie far outside the job's range: about {usual:.3g} "
            f"here, and {center:.3g}{f' {entry.unit}'.rstrip()} in the job; "
            f"{remedy * bool(center)}{otherwise}"
        )


class Outcomes:
    """Reads a table's targets. A measurement gets an input's checks for other units and codes."""

    def __init__(self, settings: OutcomeSettings, table: Table) -> None:
        self._settings, self._check = settings, None
        self._last: tuple[Block, Array] | None = None
        if settings.label_center is not None and settings.label_spread:
            scaled = replace(
                settings, center=(settings.label_center,), spread=(settings.label_spread,)
            )
            self._check = TableCheck(scaled, table, Features({settings.label: Entry()}))

    @classmethod
    def of(cls, settings: ClassifierSettings, table: Table) -> "Outcomes | None":
        return cls(settings, table) if isinstance(settings, OutcomeSettings) else None

    def read(self, block: Block) -> Array:
        if not (self._last and self._last[0] is block):
            self._last = block, self._settings.targets(block).astype(np.float32)
            if self._check:
                self._check.rows(block, self._last[1][:, :1], singly=False)
        return self._last[1]

    def as_text(self, row: Row) -> str:
        """The form in which a picture carries its label."""
        return " ".join(map(str, self.read(row.block)[row.place].tolist()))

    def columns(self) -> list[Problem]:
        """After the last block."""
        return self._check.columns() if self._check else []
