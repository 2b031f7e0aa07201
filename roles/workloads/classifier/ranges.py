"""Holding a site's values to the job's terms: its shape, its ranges and, where plain, its units."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from fedjury.protocol.tensors import Array
from fedjury.roles.data.dictionary import OTHER, Entry
from fedjury.roles.data.examples import Example
from fedjury.roles.data.features import Features, respelling
from fedjury.roles.data.problems import DataError, Problem, quoted
from fedjury.roles.data.scaling import CODES, LIMIT, codes
from fedjury.roles.data.table import Block, Table
from fedjury.roles.workloads.classifier.settings import ClassifierSettings

FAR = 100
"""Spreads from the center: no outlier, but a mistake."""
FLAT = 1 / 32
"""Of a spread. Images whose values all lie this close together would look blank."""
ENOUGH = 5
SAMPLE = 1 << 22
"""Values."""
FACTORS = {
    1000: "a prefix such as milli",
    100: "a prefix such as centi, or per cent",
    10: "a prefix such as deci",
    88.4: "creatinine, mg/dL and µmol/L",
    38.67: "cholesterol, mmol/L and mg/dL",
    18.016: "glucose, mmol/L and mg/dL",
    17.1: "bilirubin, mg/dL and µmol/L",
    12: "years and months",
    7.5006: "kPa and mmHg",
    2.54: "inches and cm",
    2.2046: "kg and pounds",
}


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
    if 0 < high - low < FLAT * spread[0] and known[0] >= ENOUGH:
        text = f"its values run only from {low:g} to {high:g}, far less than the job's"
        raise DataError(Problem(str(path), f"{text}; {remedy}"))


class TableCheck:
    """Each row as it is read, and then each column as a whole, by a sample. Raises DataError."""

    def __init__(self, settings: ClassifierSettings, table: Table, features: Features) -> None:
        self._table, self._features = table, features
        width = len(features.names)
        self._center, self._spread = (
            np.broadcast_to(values, width) for values in (settings.center, settings.spread)
        )
        self._sample, self._step, self._rows = np.zeros((0, width), np.float32), 1, 0
        self._held = np.zeros(width, bool)

    def rows(self, block: Block, x: Array, singly: bool) -> None:
        self._rows += len(x)
        self._held |= (x > 0).any(0)
        self._sample = np.concatenate([self._sample, x[:: self._step]])
        if len(self._sample) > min(20_000, max(200, SAMPLE // x.shape[1])):
            self._sample, self._step = self._sample[::2], 2 * self._step
        for column, entry in self._features.entries.items():
            if entry.kind != "number":
                continue
            at = self._features.starts[column]
            values, center, spread = x[:, at], self._center[at], self._spread[at]
            if entry.range:
                low, high = np.array(entry.range, np.float32)
                wrong = (values < low) | (values > high)
                if wrong.any() and (problem := self._number(column, entry, values)):
                    raise DataError(Problem(str(self._table.path), problem))
                text = f"is outside the job's range of {low:g} to {high:g} {entry.unit}".strip()
                block.blame(wrong, column, f"{text}; mend it, or list it as a `missing` code")
            elif singly:
                distance = np.abs(values - center) / spread
                wrong = (distance > FAR) | ((distance > LIMIT) & np.isin(values, CODES))
                wrong |= (0 in entry.missing) & (center > 0) & (values < center / 8)
                text = f"lies far from the job's usual {center:g} {entry.unit}".strip()
                block.blame(wrong, column, f"{text}; check its unit, or list it as `missing`")
        if singly:
            for row in np.flatnonzero(self._features.is_empty(x)).tolist():
                block.faults.setdefault(row, "all of its inputs are empty; fill them in")

    def columns(self) -> None:
        problems = []
        for column, entry in self._features.entries.items():
            at = self._features.starts[column]
            if entry.kind == "number":
                problems.append(self._number(column, entry, self._sample[:, at]))
            elif unlisted := self._features.unlisted.get(column):
                # "*" is for rare values. It must not swallow a site's own spelling of a listed one.
                common = [v for v, n in unlisted.items() if n >= max(ENOUGH, self._rows / 5)]
                lacks = [v for k, v in enumerate(entry.values, at) if not self._held[k]]
                if common and set(lacks) - {OTHER}:
                    problems.append(
                        f"the column {quoted(column)} often has {', '.join(map(quoted, common))}, "
                        f"which the job does not list, and never {quoted(str(lacks[0]))}; "
                        + respelling(self._table, column, sorted(common), entry.values)
                    )
        if any(problems):
            raise DataError(*(Problem(str(self._table.path), text) for text in problems if text))

    def _number(self, column: str, entry: Entry, values: Array) -> str:
        at, own = self._features.starts[column], self._table.own(column)
        center, spread, values = self._center[at], self._spread[at], values[~np.isnan(values)]
        if len(values) < ENOUGH:
            return ""
        least, most = entry.range or (center - LIMIT * spread, center + LIMIT * spread)
        low, middle, high = np.quantile(values, (0.1, 0.5, 0.9)).tolist()
        odd = [code for code in codes(values) if not least <= code <= most]
        if not values.any() and (least > 0 or (center > 10 and center >= 2.5 * spread)):
            odd = [0]
        if odd:
            written = [(code - own.offset) / (own.factor or 1) for code in odd]
            remedy = self._table.advice(column, missing=[*own.missing, *written])
            text = f"{odd[0]:g} in the column {quoted(column)} is far from the job's usual"
            return f"{text} {center:g}; if it means unknown, {remedy}"
        if not entry.range and least <= middle <= most:
            far = values[np.abs(values - center) > FAR * spread]
            if len(far) > max(ENOUGH, len(values) / 10):
                text = (
                    f"many values of {quoted(column)}, such as {far[0]:g}, lie far from the job's"
                )
                return f"{text} usual {center:g}; mend their unit, or give the job a `range` for it"
        # A site's patients may differ by some spreads, but not also by a multiple.
        ratio = center / middle if middle and own.factor is None else 1
        shifted = abs(middle - center) > 4 * spread and not 0.55 < ratio < 1.8 and ratio > 0
        shrunk = 0 < low < high < min(center / 5, low + spread / 4) and center > spread / 2
        unsure = not entry.range and own.factor is None and len(set(values.tolist())) >= ENOUGH
        if least <= middle <= most and not (unsure and (shifted or shrunk)):
            return ""
        known = [*FACTORS.items(), *((1 / factor, why) for factor, why in FACTORS.items())]
        # The column's name settles between factors that are close.
        factor, why = min(
            known,
            key=lambda f: abs(np.log(abs(ratio) / f[0] or 1)) - (f[1][:4] in column.lower()) / 2,
        )
        line: dict[str, object] = {"factor": float(f"{factor:.6g}")}
        if 90 < middle < 106 and 33 < center < 41:
            line, why = {"factor": 0.555556, "offset": -17.7778}, "°F and °C"
        elif not 0.6 < ratio / factor < 1.6:
            line, why = {"factor": float(f"{ratio:.2g}")}, "a guess: find the exact one"
        return (
            f"most values of {quoted(column)} lie far outside the job's range: about {middle:.3g} "
            f"here, and {center:.3g}{f' {entry.unit}'.rstrip()} in the job; if the unit differs, "
            f"{self._table.advice(column, **line)} ({why}), and if it does not, factor = 1"
        )
