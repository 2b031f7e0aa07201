"""A table's rows as vectors, strictly by the job's dictionary."""

import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache
from itertools import pairwise

import msgspec
import numpy as np
import polars as pl

from fedjury.protocol.tensors import Array
from fedjury.roles.data.dictionary import OTHER, Entry
from fedjury.roles.data.labels import column_key, is_unstated, label_key
from fedjury.roles.data.problems import quoted
from fedjury.roles.data.table import Block, Table

FLAGS = dict.fromkeys(("0", "no", "n", "false", "unchecked", "nein", "non"), 0)
FLAGS |= dict.fromkeys(("1", "yes", "y", "true", "checked", "ja", "oui"), 1)
BLANK, UNKNOWN = -1, -2


def bag_of_words(text: str, size: int) -> Array:
    """Words and pairs of words, hashed: a vocabulary would put patients' words in the job."""
    words, x = re.findall(r"\w+", label_key(text)), np.zeros(size, np.float32)
    for term in {*words, *map(" ".join, pairwise(words))}:
        code = zlib.crc32(term.encode())
        x[(code >> 1) % size] += 1 if code & 1 else -1
    return x * np.float32(4 / max(1.0, float(np.linalg.norm(x))))


def places(values: Sequence[object]) -> dict[str, int]:
    """By spelling; and by `label_key`, where that fits only one of the values.

    If the values are a yes and a no, so are all other ways to say that.
    """
    keys = Counter(label_key(str(value)) for value in values)
    loose = {key: at for at, v in enumerate(values) if keys[key := label_key(str(v))] == 1}
    answers = {FLAGS.get(key, BLANK): at for key, at in loose.items() if key != OTHER}
    if answers.keys() == {0, 1} and keys.total() - keys[OTHER] == 2:
        loose |= {word: answers[yes] for word, yes in FLAGS.items()}
    return loose | {str(value): at for at, value in enumerate(values)}


def look_up(cells: pl.Series, known: Mapping[str, int]) -> Array:
    """Each cell's place, or else BLANK or UNKNOWN."""
    found = {
        cell: known.get(cell, known.get(label_key(cell), BLANK if is_unstated(cell) else UNKNOWN))
        for cell in cells.unique()
    }
    return cells.replace_strict(found, return_dtype=pl.Int64).to_numpy(writable=True)


def keys(cells: pl.Series) -> pl.Series:
    """Each cell's `label_key`."""
    odd = cells.filter(cells.str.contains("[^a-z0-9_-]")).unique()
    return cells.replace({cell: label_key(cell) for cell in odd})


class Features:
    """A number or flag is one input, NaN if missing; a category has a 0 or 1 for each value.

    After them comes a 0 or 1 for each of the `watched` numbers and flags: whether it is missing.
    """

    def __init__(self, entries: Mapping[str, Entry], watched: Collection[str] = ()) -> None:
        self.entries = entries
        self.names: list[str] = []
        self.starts: dict[str, int] = {}
        for column, entry in entries.items():
            self.starts[column] = len(self.names)
            words = [f"{column}#{place}" for place in range(entry.size * (entry.kind == "text"))]
            self.names += [f"{column}={value}" for value in entry.values] or words or [column]
        self._watched = [c for c in watched if entries[c].kind in ("number", "flag")]
        self.names += [f"{column} is missing" for column in self._watched]
        self.unlisted: dict[str, Counter[str]] = defaultdict(Counter)
        """By column, the values that have been read as OTHER."""

    def read(self, block: Block) -> tuple[Array, Callable[[], list[bytes]]]:
        """The vectors, and a way to get bytes for each that are equal for duplicates."""
        x, cells = np.zeros((len(block), len(self.names)), np.float32), {}
        for column, entry in self.entries.items():
            start = self.starts[column]
            if entry.kind in ("number", "flag"):
                flag = entry.kind == "flag"
                values = (
                    self._flags(block, column) if flag else block.numbers(column, entry.missing)
                )
                with np.errstate(over="ignore"):
                    x[:, start], cells[column] = values, pl.Series(values).fill_nan(None)
            elif entry.kind == "text":
                cells[column] = block.text(column, entry.missing)
                x[:, start : start + entry.size] = [
                    bag_of_words(t, entry.size) for t in cells[column]
                ]
            else:
                text = block.text(column, entry.missing)
                at = self._categories(block, column, text)
                x[at >= 0, start + at[at >= 0]] = 1
                cells[column] = keys(text).set(pl.Series(at < 0), None)
        for place, column in enumerate(self._watched, len(self.names) - len(self._watched)):
            x[:, place] = np.isnan(x[:, self.starts[column]])
        ordered = (cells[name].to_list() for name in sorted(cells, key=column_key))
        encode = msgspec.msgpack.Encoder().encode
        return x, cache(lambda: list(map(encode, zip(*ordered, strict=True))))

    def is_empty(self, x: Array) -> Array:
        single = [self.starts[c] for c, e in self.entries.items() if e.kind in ("number", "flag")]
        others = np.delete(x[:, : x.shape[1] - len(self._watched)], single, 1)
        return np.asarray(np.isnan(x[:, single]).all(1) & ~others.any(1))

    def _flags(self, block: Block, column: str) -> Array:
        cells = block.text(column, self.entries[column].missing)
        at = look_up(cells, FLAGS)
        self._name_unknown(block, column, cells, at, ("yes", "no"))
        return np.where(at < 0, np.nan, at)

    def _categories(self, block: Block, column: str, cells: pl.Series) -> Array:
        known = places(self.entries[column].values)
        at = look_up(cells, known)
        if OTHER in known:
            others = cells.filter(at == UNKNOWN)
            self.unlisted[column].update(dict(others.value_counts(sort=True).head(1000).rows()))
            alike = [cell for cell in others.unique() if _likely(cell, self.entries[column].values)]
            at[(at == UNKNOWN) & ~cells.is_in(alike).to_numpy()] = known[OTHER]
        self._name_unknown(block, column, cells, at, self.entries[column].values)
        return at

    def _name_unknown(
        self, block: Block, column: str, cells: pl.Series, at: Array, values: Sequence[object]
    ) -> None:
        if len(rows := np.flatnonzero(at == UNKNOWN)):
            remedy = respelling(block.table, column, cells.gather(rows).unique().sort()[:8], values)

            def text(row: int) -> str:
                fault = f"the job has no category {quoted(cells[row])} for {quoted(column)}"
                return f"{fault}; mend it, or {remedy}"

            block.refuse(at == UNKNOWN, column, "unknown", text)


def _likely(cell: str, values: Sequence[object]) -> str:
    """The one value of which the cell is the initial, or another way to say yes or no."""
    key, names = label_key(cell), {label_key(str(value)): str(value) for value in values}
    words = [own for own in names if key.isalpha() and own.isalpha() and len(key + own) > 3]
    fit = [own for own in words if key == own[0] or own == key[0]]
    fit += [own for own in names if FLAGS.get(own, 2) == FLAGS.get(key) and own not in fit]
    return names[fit[0]] if len(fit) == 1 else ""


def bare(value: object) -> str:
    """Without the leading zeros and the punctuation that exports drop."""
    return re.sub(r"(?<=\w)[ ._-](?=\w)", "", label_key(str(value))).lstrip("0")


def respelling(table: Table, column: str, own: Collection[str], values: Sequence[object]) -> str:
    """What to write so that a site's `own` spellings become the job's `values`."""
    alike = {bare(value): str(value) for value in values}
    spellings = {cell[:60]: _likely(cell, values) or alike.get(bare(cell), "VALUE") for cell in own}
    listed = ", ".join(quoted(str(value)) for value in values[:12]) + ", ..." * (len(values) > 12)
    advice = table.advice(column, values=table.own(column).values | spellings)
    return f"{advice} (the job has {listed})"
