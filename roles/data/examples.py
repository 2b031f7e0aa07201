"""A site's examples, decoded once and split by their content."""

import hashlib
import mmap
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.tensors import Array
from fedjury.roles.data.problems import DataError, Problem

IN_MEMORY = 128 << 20
MAX_PROBLEMS = 200
COINCIDENCE = 0.5
"""If more test examples than this have a twin in another group, the values are merely coarse."""

_TRAIN, _TEST, _FINAL = range(3)


class Example(NamedTuple):
    x: Any
    """An array or a number. Every example's has the same shape and dtype; so has every `y`."""
    y: Any
    group: str = ""
    """Examples of one group, such as a patient, stay on one side of the split."""
    where: str = ""
    """The file and row, for messages."""
    test: bool | None = None
    """Set this only if the site has made its own split."""
    identity: bytes = b""
    """What makes two inputs duplicates, if not the bytes of `x`."""
    source: bytes = b""
    """Whatever else a data version should bind, such as the hash of a file that was resized."""


@dataclass(frozen=True)
class Dataset:
    x: Array
    y: Array
    contents: Array
    """One row of 32 bytes for each example: `content_of` it."""
    groups: Array
    """A number for each example, which it shares with those that it must stay with."""
    patients: Array
    """The same, but an example that names no patient is a patient of its own."""
    train: Array
    """Indexes, like the next two, in an order that depends on content alone."""
    test: Array
    final: Array

    def count_patients(self, indexes: Array) -> int:
        return len(np.unique(self.patients[indexes]))


def _input_hash(example: Example) -> bytes:
    return hashlib.sha256(example.identity or np.asarray(example.x).tobytes()).digest()


def _content(example: Example, input_hash: bytes) -> bytes:
    parts = (input_hash, np.asarray(example.y).tobytes(), example.group.encode(), example.source)
    return hashlib.sha256(b"".join(len(part).to_bytes(8) + part for part in parts)).digest()


def content_of(example: Example) -> bytes:
    """What a data version commits to: the input, its label, its group and its source."""
    return _content(example, _input_hash(example))


def _group(example: Example, input_hash: bytes) -> bytes:
    return hashlib.sha256(example.group.encode()).digest() if example.group else input_hash


def group_of(example: Example) -> bytes:
    """Equal for examples that must not be parted."""
    return _group(example, _input_hash(example))


class _Spool:
    """Rows of one shape. They move to a nameless file once they outgrow `IN_MEMORY`."""

    def __init__(self, first: Array, folder: Path) -> None:
        self.shape, self.dtype = first.shape, first.dtype
        self._folder = folder
        self._buffer = bytearray()
        self._file: IO[bytes] | None = None

    def fault(self, row: Array) -> str:
        if row.dtype.kind not in "biuf":
            return "it is not numeric; have the workload turn it into numbers"
        if (row.shape, row.dtype) != (self.shape, self.dtype):
            return (
                f"it is {row.dtype}{list(row.shape)} but the first example is "
                f"{self.dtype}{list(self.shape)}; make them alike"
            )
        return ""

    def add(self, row: Array) -> None:
        self._buffer += row.tobytes()
        if len(self._buffer) > IN_MEMORY:
            self._spill()

    def _spill(self) -> None:
        try:
            if self._file is None:
                self._folder.mkdir(parents=True, exist_ok=True, mode=0o700)
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._file.write(self._buffer)
            self._file.flush()
        except OSError as error:
            raise FedjuryError(
                f"cannot keep the decoded data in {self._folder}: {error.strerror}; free some space"
            ) from error
        self._buffer.clear()

    def rows(self) -> Array:
        if self._file is None:
            return np.frombuffer(self._buffer, self.dtype).reshape(-1, *self.shape)
        self._spill()
        with self._file:
            mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.frombuffer(mapped, self.dtype).reshape(-1, *self.shape)


def _side(example: Example, group: bytes, test_fraction: float, final_fraction: float) -> int:
    # The same at every site, and whatever else the data holds.
    position = int.from_bytes(group[:6]) / 2**48
    if example.test is None:
        if position < test_fraction:
            return _TEST
        return _FINAL if position >= 1 - final_fraction else _TRAIN
    if not example.test:
        return _TRAIN
    return _FINAL if position * (test_fraction + final_fraction) < final_fraction else _TEST


def _without_twins(side: Array, others: Array, inputs: Array, coarse: bool) -> Array:
    """Leave out examples whose input also stands, under another group, on the other side.

    Moving them across would split a group, or move old examples when new ones arrive.
    """
    twins = np.isin(inputs[side], inputs[others])
    return side if coarse and twins.sum() > COINCIDENCE * len(side) else side[~twins]


def gather(
    examples: Iterable[Example | Problem],
    source: Path,
    scratch: Path,
    test_fraction: float,
    final_fraction: float = 0.0,
) -> Dataset:
    """Raises DataError."""
    problems: list[Problem] = []
    coarse = True
    spools: list[_Spool] = []
    hashes, sides, named = bytearray(), bytearray(), bytearray()
    for number, example in enumerate(examples, 1):
        if len(problems) >= MAX_PROBLEMS:
            break
        if isinstance(example, Problem):
            problems.append(example)
            continue
        x, y = np.asarray(example.x), np.asarray(example.y)
        spools = spools or [_Spool(x, scratch), _Spool(y, scratch)]
        if fault := spools[0].fault(x) or spools[1].fault(y):
            problems.append(Problem(example.where or f"{source}, example {number}", fault))
            continue
        # Only rows of a table can be equal by chance.
        coarse = coarse and x.ndim <= 1 and example.test is None
        spools[0].add(x)
        spools[1].add(y)
        input_hash = _input_hash(example)
        group = _group(example, input_hash)
        hashes += input_hash + _content(example, input_hash) + group
        named.append(bool(example.group))
        sides.append(_side(example, group, test_fraction, final_fraction))
    if problems or not spools:
        raise DataError(*problems or [Problem(str(source), "it holds no examples; check the path")])

    table = np.frombuffer(hashes, np.uint8).reshape(-1, 3, 32)
    inputs, contents, groups = (
        table[:, column, :8].copy().view(">u8")[:, 0] for column in range(3)
    )
    order = np.argsort(contents, kind="stable")
    ordered_sides = np.frombuffer(sides, np.uint8)[order]
    train, test, final = (order[ordered_sides == side] for side in (_TRAIN, _TEST, _FINAL))
    return Dataset(
        x=spools[0].rows(),
        y=spools[1].rows(),
        contents=table[:, 1],
        groups=groups,
        patients=np.where(np.frombuffer(named, bool), groups, np.arange(len(groups), dtype="u8")),
        train=train,
        test=_without_twins(test, train, inputs, coarse),
        final=_without_twins(final, np.concatenate([train, test]), inputs, coarse),
    )
