"""A run's trace: all that its judge saw, beside the truth. It holds no example and no model.

The file is a gzipped msgpack stream: a tag with the format, the header, and then each round.
"""

import gzip
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import msgpack

from fedjury.protocol.codec import Value, decode, encode
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.evidence import Evidence, Tally, Verdict
from fedjury.protocol.job import Job

TAG = "fedjury trace"
FORMAT = 1
MAX_ROUND_BYTES = 512 * 2**20


class InjectedAttack(Value, frozen=True):
    attack: str
    sides: tuple[Literal["tester", "trainer"], ...]
    sites: tuple[str, ...]
    first_round: int
    last_round: int

    @property
    def rounds(self) -> range:
        return range(self.first_round, self.last_round + 1)


class Header(Value, frozen=True):
    job: Job
    planted: tuple[InjectedAttack, ...]


class TracedRound(Value, frozen=True):
    """One committed round."""

    evidence: Evidence
    verdict: Verdict
    model: bytes
    measured: dict[str, tuple[Tally, ...]]
    """What the testers whose report differs from it had really measured."""
    holdout: tuple[Tally | None, ...]
    """The hold-out's result for each task, if it ran that one."""
    committed: Tally | None
    """The hold-out's result for the model that the round committed."""


@dataclass(frozen=True)
class Trace:
    header: Header
    rounds: tuple[TracedRound, ...]


@contextmanager
def writing(path: Path, header: Header) -> Iterator[Callable[[TracedRound], None]]:
    """A run that is interrupted leaves the rounds that it has finished."""
    with gzip.GzipFile(path, "wb", mtime=0) as file:

        def write(value: Header | TracedRound) -> None:
            file.write(msgpack.packb(encode(value)))

        file.write(encode((TAG, FORMAT)))
        write(header)
        yield write


def read_trace(path: Path) -> Trace:
    """Raises FedjuryError."""
    try:
        with gzip.open(path) as file:
            items = msgpack.Unpacker(file, max_buffer_size=MAX_ROUND_BYTES, max_array_len=2)
            tag, version = next(items)
            if tag != TAG:
                raise ValueError("no tag")
            if version > FORMAT:
                raise FedjuryError(f"{path} was written by a newer fedjury; upgrade to read it")
            header = decode(Header, next(items))
            rounds = tuple(_checked(decode(TracedRound, item)) for item in items)
    except (
        gzip.BadGzipFile,
        zlib.error,
        EOFError,
        StopIteration,
        TypeError,
        ValueError,
        msgpack.UnpackException,
        InvalidError,
    ):
        raise FedjuryError(
            f"{path} is not a whole trace; give the one that `fedjury simulate` left in its folder"
        ) from None
    if not rounds:
        raise FedjuryError(f"{path} holds no finished round; run its scenario again")
    return Trace(header, rounds)


def _checked(traced: TracedRound) -> TracedRound:
    evidence = traced.evidence
    for report in (*evidence.reports.values(), *traced.measured.values()):
        if [len(tally.sums) for tally in report] != [len(evidence.metrics)] * len(evidence.tasks):
            raise ValueError("a report does not fit the tasks")
    if len(traced.holdout) != len(evidence.tasks):
        raise ValueError("the hold-out's results do not fit the tasks")
    return traced
