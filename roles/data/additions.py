"""Newly labelled data outside a site's alias, which a retraining and its heirs learn from."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Literal

from fedjury.protocol.codec import Value, decode, digest, encode
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.job import WorkloadSpec
from fedjury.roles import progress
from fedjury.roles.data.examples import Example, content_of
from fedjury.roles.data.problems import Problem
from fedjury.roles.storage import files

Reader = Callable[[Path], Iterable[Example | Problem]]

COARSE = 0.02
"""A source with a larger share of look-alikes among its own examples has them by chance."""


class _Listed(Value, frozen=True):
    format: Literal[1]
    paths: tuple[bytes, ...]


def _file(state: Path, *key: object) -> Path:
    return state / "additions" / digest("additions", *key).hex()


def _read(file: Path) -> list[Path]:
    try:
        paths = decode(_Listed, file.read_bytes()).paths if file.exists() else ()
    except InvalidError:
        raise FedjuryError(
            f"{file} is damaged or from a newer fedjury; upgrade or remove it"
        ) from None
    return [Path(os.fsdecode(path)) for path in paths]


def listed(state: Path, spec: WorkloadSpec, job: bytes) -> list[Path]:
    """Version 0.1.0 kept one list for all jobs of a workload. Raises FedjuryError."""
    return list(dict.fromkeys(_read(_file(state, spec)) + _read(_file(state, spec, job))))


def add(state: Path, spec: WorkloadSpec, job: bytes, paths: Iterable[Path]) -> None:
    """Raises FedjuryError."""
    known = listed(state, spec, job)
    if (every := list(dict.fromkeys((*known, *(path.resolve() for path in paths))))) != known:
        files.write(_file(state, spec, job), [encode(_Listed(1, tuple(map(os.fsencode, every))))])


def all_paths(state: Path, spec: WorkloadSpec, job: bytes, own: Path) -> list[Path]:
    """The alias's path `own`, and the added ones that still exist outside it.

    Raises FedjuryError.
    """
    outside = [path for path in listed(state, spec, job) if not path.is_relative_to(own.resolve())]
    return [own, *remaining(outside)]


def remaining(paths: Sequence[Path]) -> list[Path]:
    """Those that still exist. A site may have had to erase one, so a loss is told, not refused."""
    gone = tuple(path for path in paths if not path.exists())
    _tell_of(gone)
    return [path for path in paths if path not in gone]


@lru_cache(maxsize=1)  # Not again in every round.
def _tell_of(gone: tuple[Path, ...]) -> None:
    for path in gone:
        progress.log.warning(
            "The monitored data at %s is gone, so training and figures go without it; "
            "to use it again, put it or a link to it at that path.",
            path,
        )


def repeated(now: Counter[bytes], earlier: Iterable[Counter[bytes]]) -> Counter[bytes]:
    """Which of these contents are examples that an earlier source held, and how often.

    In a table of coarse columns unrelated rows look alike. Leaving those out would keep mostly
    the odd and the mislabelled ones, so there only a source that has grown repeats anything.
    """

    def coarse(contents: Counter[bytes]) -> bool:
        return len(contents) < (1 - COARSE) * contents.total()

    found: Counter[bytes] = Counter()
    for then in earlier:
        if then <= now or not (coarse(then) or coarse(now)):
            found |= then & now
    return found


def merged(read: Reader, paths: Sequence[Path]) -> Iterable[Example | Problem]:
    """The examples at all these paths, but for those that a path repeats from an earlier one."""
    return _without_repeats(read, paths) if paths[1:] else read(paths[0])


def _without_repeats(read: Reader, paths: Iterable[Path]) -> Iterator[Example | Problem]:
    earlier: list[Counter[bytes]] = []
    for path in paths:
        now = Counter(content_of(e) for e in read(path) if isinstance(e, Example))
        to_skip = repeated(now, earlier)
        earlier.append(now)
        for example in read(path):
            if isinstance(example, Example) and to_skip[content := content_of(example)]:
                to_skip[content] -= 1
            else:
                yield example
