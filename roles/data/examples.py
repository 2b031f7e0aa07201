"""A site's examples, decoded once and split by their content."""

import itertools
import mmap
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from hashlib import sha256
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.tensors import Array
from fedjury.roles.data.problems import Problem, Problems
from fedjury.roles.progress import counted

IN_MEMORY = 128 << 20
COINCIDENCE = 0.5
"""If more test examples than this have a twin in another group, the values are merely coarse."""

PLAIN_BITS = 20
MAX_COPIES = 10
"""Equal rows beyond so many are no duplicates, whatever their values."""

_HEAD = (32).to_bytes(8)
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
"""Multiples of the golden ratio spread evenly, however few they are."""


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


@dataclass(frozen=True, eq=False)
class Reference:
    """An `x` that stays in a learner's data set. Its example has an `identity`."""

    data: Any
    index: int
    example: Callable[[Any], Example]


@dataclass(frozen=True)
class Batch:
    """Many examples at once, which spares a large table most of the work for each row."""

    x: Array
    y: Array
    groups: Sequence[str]
    identities: Callable[[], Sequence[bytes]]
    faults: dict[int, dict[str, Problem]]
    """By row and column."""
    where: Callable[[int], str]

    def problems(self) -> Iterator[Problem]:
        return (problem for row in sorted(self.faults) for problem in self.faults[row].values())

    def __iter__(self) -> Iterator[Example | Problem]:
        for row, own in enumerate(zip(self.x, self.y, self.groups, strict=True)):
            if row in self.faults:
                yield next(iter(self.faults[row].values()))
            else:
                yield Example(*own, self.where(row), identity=self.identities()[row])


@dataclass(frozen=True)
class Batches:
    """What a reader may return in place of single examples."""

    batches: Iterable[Batch]

    def __iter__(self) -> Iterator[Example | Problem]:
        return itertools.chain.from_iterable(self.batches)


@dataclass(frozen=True)
class Dataset:
    x: Array
    """For a learner, a `Reference` for each example."""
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
    """No patient's side depends on any other patient."""
    twins: Array
    """Whether an example's input also stands, under another patient, on an earlier side."""

    @cached_property
    def all_tested(self) -> "Dataset":
        every, twins = np.concatenate([self.test, self.final, self.train]), self.twins & False
        return replace(self, train=every[:0], test=every, final=every[:0], twins=twins)

    def unseen(self, indexes: Array) -> Array:
        """Without twins. This depends on other patients, so it is not for a private release."""
        return np.asarray(indexes[~self.twins[indexes]])

    def count_patients(self, indexes: Array) -> int:
        # Sorting is ten times as fast as np.unique, which hashes.
        return int(np.count_nonzero(np.diff(np.sort(self.patients[indexes])))) + bool(len(indexes))


def _input_hash(example: Example) -> bytes:
    return sha256(example.identity or np.asarray(example.x).tobytes()).digest()


def _tail(y: bytes, group: str, source: bytes) -> bytes:
    name = group.encode()
    return len(y).to_bytes(8) + y + len(name).to_bytes(8) + name + len(source).to_bytes(8) + source


def content_of(example: Example, input_hash: bytes = b"") -> bytes:
    """What a data version commits to: the input, its label, its group and its source."""
    tail = _tail(np.asarray(example.y).tobytes(), example.group, example.source)
    return sha256(_HEAD + (input_hash or _input_hash(example)) + tail).digest()


def group_of(example: Example, input_hash: bytes = b"") -> bytes:
    """Equal for examples that must not be parted."""
    if example.group:
        return sha256(example.group.encode()).digest()
    return input_hash or _input_hash(example)


def _hashes(batch: Batch) -> tuple[bytes, bytes, bytes]:
    """The same three hashes for each of a batch's examples."""
    inputs = [sha256(identity).digest() for identity in batch.identities()]
    tail = cache(lambda y, group: _tail(np.array(y, batch.y.dtype).tobytes(), group, b""))
    labels = map(tuple, batch.y.tolist()) if batch.y.ndim > 1 else batch.y.tolist()
    tails = map(tail, labels, batch.groups)
    contents = [sha256(_HEAD + own + end).digest() for own, end in zip(inputs, tails, strict=True)]
    groups = [sha256(name.encode()).digest() for name in batch.groups if name] or inputs
    return b"".join(inputs), b"".join(contents), b"".join(groups)


def _is_plain(x: Array) -> Array:
    """Whether each row holds so few bits that two patients may well share it."""
    if x.ndim != 2:
        return np.zeros(len(x), bool)
    size = np.abs(np.nan_to_num(x.astype(np.float32)))
    return np.asarray((np.log2(1 + size) + 8 * (size != np.rint(size))).sum(1) < PLAIN_BITS)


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


def _leading(hashes: bytes) -> bytes:
    return np.frombuffer(hashes, ">u8")[::4].astype("u8").tobytes()


def _twins(side: Array, others: Array, inputs: Array, coarse: bool) -> Array:
    """Moving them across would split a group, or move old examples when new ones arrive."""
    known, own = np.sort(inputs[others]), inputs[side]
    twins = np.searchsorted(known, own) < np.searchsorted(known, own, "right")
    return side[:0] if coarse and twins.sum() > COINCIDENCE * len(side) else side[twins]


def gather(
    examples: Iterable[Example | Problem],
    source: Path,
    scratch: Path,
    test_fraction: float,
    final_fraction: float = 0.0,
    lookalikes: bool = False,
) -> Dataset:
    """With `lookalikes`, equal rows of a few small values are different patients.

    Raises DataError.
    """
    problems = Problems()
    spools: list[_Spool] = []
    references: list[Reference] = []
    leading, hashes, grouping, named, own_sides, plain = (bytearray() for _ in range(6))
    items = examples.batches if isinstance(examples, Batches) else examples
    for number, item in enumerate(problems.reading(counted(items, "reading the data: part")), 1):
        if isinstance(item, Problem):
            problems.add(item)
        elif isinstance(item, Batch) and item.faults:
            for problem in item.problems():
                problems.add(problem)
        else:
            x, y = np.asarray(item.x), np.asarray(item.y)
            if isinstance(item.x, Reference):
                references.append(item.x)
                x = np.zeros(())
            if isinstance(item, Batch):
                three, patient, test = _hashes(item), item.groups[0], None
            else:
                x, y, own = x[None], y[None], _input_hash(item)
                three = own, content_of(item, own), group_of(item, own)
                patient, test = item.group, item.test
            spools = spools or [_Spool(x[0], scratch), _Spool(y[0], scratch)]
            if fault := spools[0].fault(x[0]) or spools[1].fault(y[0]):
                problems.add(Problem(str(item.where) or f"{source}, example {number}", fault))
            else:
                spools[0].add(x)
                spools[1].add(y)
                leading += _leading(three[0])
                hashes += three[1]
                grouping += _leading(three[2])
                named += bytes([bool(patient)]) * len(x)
                own_sides += bytes([2 if test is None else bool(test)]) * len(x)
                plain += (_is_plain(x) if lookalikes else np.zeros(len(x), bool)).tobytes()
    problems.check(source, is_empty=not spools)

    inputs, groups = (np.frombuffer(part, "u8") for part in (leading, grouping))
    contents = np.frombuffer(hashes, ">u8")[::4].astype("u8")
    has_patient, is_plain = np.frombuffer(named, bool), np.frombuffer(plain, bool)
    order = np.argsort(contents, kind="stable")
    # Equal examples take turns. One more of them adds one to a side, and moves none of the others.
    alike = order[~has_patient[order] & (lookalikes and len(spools[0].shape) == 1)]
    turns = np.arange(len(alike)) - np.searchsorted(contents[alike], contents[alike])
    is_plain[alike[turns >= MAX_COPIES]] = True
    alike, turns = alike[is_plain[alike]], turns[is_plain[alike]]
    groups[alike] = contents[alike] + turns.astype("u8") * _GOLDEN

    # The same at every site, and whatever else the data holds.
    position, given = ((groups >> 16) / 2**48)[order], np.frombuffer(own_sides, np.uint8)[order]
    drawn, held = given == 2, given == 1
    is_final = held & (position * (test_fraction + final_fraction) < final_fraction)
    is_test = (held & ~is_final) | (drawn & (position < test_fraction))
    is_final |= drawn & ~is_test & (position >= 1 - final_fraction)
    train, test_side, final = order[~is_test & ~is_final], order[is_test], order[is_final]

    # Only rows of a table can be equal by chance.
    coarse, twins = len(spools[0].shape) <= 1 and bool(drawn.all()), np.zeros(len(order), bool)
    twins[_twins(test_side, train, inputs, coarse)] = True
    twins[_twins(final, order[~is_final], inputs, coarse)] = True
    return Dataset(
        x=np.array(references) if references else spools[0].rows(),
        y=spools[1].rows(),
        contents=np.frombuffer(hashes, np.uint8).reshape(-1, 32),
        groups=groups,
        patients=np.where(has_patient, groups, np.arange(len(groups), dtype="u8")),
        train=train,
        test=test_side,
        final=final,
        twins=twins & ~is_plain,
    )
