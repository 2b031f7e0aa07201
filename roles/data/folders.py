"""Finding the files in a folder, and telling cheaply whether they have changed."""

import hashlib
import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from fedjury.roles.data.problems import DataError, Problem

_STRAY = {"thumbs.db", "desktop.ini", "__macosx", "@eadir", "$recycle.bin", "__pycache__"}


def entries(folder: Path) -> list[Path]:
    """What a person put there, by name. Raises DataError."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        text = f"it cannot be read ({error.strerror}); check the path and its permissions"
        raise DataError(Problem(str(folder), text)) from None
    return [
        folder / name
        for name in names
        if not name.startswith((".", "~$")) and name.lower() not in _STRAY
    ]


def files_under(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The file itself, or those in a folder at any depth. Links are followed, unless circular."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:
        inside = above | {real}
        for entry in entries(path):
            yield from files_under(entry, inside)


def stamp(*paths: Path) -> bytes:
    """Changes whenever a file at or under the paths is written, added or removed."""
    hasher = hashlib.sha256()
    for file in chain.from_iterable(map(files_under, paths)):
        try:
            status = file.stat()
        except OSError:
            continue  # no mapping, or a dangling link, which is the reader's to report
        hasher.update(ascii((str(file), status.st_size, status.st_mtime_ns)).encode())
    return hasher.digest()
