"""Newly labelled data outside a site's alias, which later jobs of the same workload learn from."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from fedjury.protocol.codec import Value, decode, digest, encode
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.job import WorkloadSpec
from fedjury.roles import files
from fedjury.roles.data.examples import Example, content_of
from fedjury.roles.data.problems import Problem


class _Listed(Value, frozen=True):
    format: Literal[1]
    paths: tuple[bytes, ...]


def _file(state: Path, spec: WorkloadSpec) -> Path:
    return state / "additions" / digest("additions", spec).hex()


def _listed(state: Path, spec: WorkloadSpec) -> tuple[bytes, ...]:
    file = _file(state, spec)
    try:
        return decode(_Listed, file.read_bytes()).paths if file.exists() else ()
    except InvalidError:
        raise FedjuryError(
            f"{file} is damaged or from a newer fedjury; upgrade or remove it"
        ) from None


def add(state: Path, spec: WorkloadSpec, path: Path) -> None:
    """Raises FedjuryError."""
    paths = tuple(dict.fromkeys((*_listed(state, spec), os.fsencode(path.resolve()))))
    files.write(_file(state, spec), [encode(_Listed(1, paths))])


def added(state: Path, spec: WorkloadSpec, own: Path) -> list[Path]:
    """Those that still exist, and are not part of the alias's path `own`. Raises FedjuryError."""
    paths = [Path(os.fsdecode(path)) for path in _listed(state, spec)]
    return [path for path in paths if path.exists() and not path.is_relative_to(own.resolve())]


def merged(sources: Iterable[Iterable[Example | Problem]]) -> Iterator[Example | Problem]:
    """Each example as often as the source that holds it most often."""
    earlier: Counter[bytes] = Counter()
    for source in sources:
        here: Counter[bytes] = Counter()
        for example in source:
            if isinstance(example, Example):
                content = content_of(example)
                here[content] += 1
                if here[content] <= earlier[content]:
                    continue
            yield example
        earlier |= here
