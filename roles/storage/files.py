"""Writing a file so that a crash leaves the whole of it or nothing."""

import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fedjury.protocol.errors import FedjuryError

PARTIAL = ".partial"


@contextmanager
def spooled(folder: Path, chunks: Iterable[bytes | memoryview]) -> Iterator[Path]:
    """A private temporary file with this content, removed unless the caller has moved it."""
    path = None
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        descriptor, name = tempfile.mkstemp(PARTIAL, dir=folder)
        path = Path(name)
        with open(descriptor, "wb") as file:
            file.writelines(chunks)
        yield path
    except OSError as error:
        raise FedjuryError(
            f"cannot write in {folder}: {error.strerror}; free some space or mend its permissions"
        ) from error
    finally:
        if path:
            path.unlink(missing_ok=True)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def move(source: Path, target: Path, durable: bool) -> None:
    if durable:
        _sync(source, os.O_RDWR)
    source.replace(target)
    if durable and os.name == "posix":
        _sync(target.parent, os.O_RDONLY)


def uncache(path: Path) -> None:
    """Let the system reuse the memory in which it holds a copy of this file."""
    if hasattr(os, "posix_fadvise"):
        with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write(path: Path, chunks: Iterable[bytes | memoryview], durable: bool = True) -> None:
    with spooled(path.parent, chunks) as temporary:
        move(temporary, path, durable)
