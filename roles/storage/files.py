"""Writing a file so that a crash leaves the whole of it or nothing."""

import fcntl
import os
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from fedjury.protocol.errors import FedjuryError

PARTIAL = ".partial"
STRIDE = 4 << 20


def append(file: BinaryIO, chunk: bytes | memoryview) -> None:
    """Write, and start the disk on each full `STRIDE`, so that a final `sync` has little left."""
    start = file.tell() // STRIDE * STRIDE
    file.write(chunk)
    if (full := (file.tell() - start) // STRIDE * STRIDE) and hasattr(os, "posix_fadvise"):
        # Linux begins to write these pages out, and keeps them, since they are not yet on the disk.
        os.posix_fadvise(file.fileno(), start, full, os.POSIX_FADV_DONTNEED)


@contextmanager
def spooled(folder: Path, chunks: Iterable[bytes | memoryview]) -> Iterator[Path]:
    """A private temporary file with this content, removed unless the caller has moved it."""
    path = None
    try:
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        descriptor, name = tempfile.mkstemp(PARTIAL, dir=folder)
        path = Path(name)
        with open(descriptor, "wb") as file:
            for chunk in chunks:
                append(file, chunk)
        yield path
    except OSError as error:
        raise FedjuryError(
            f"cannot write in {folder}: {error.strerror}; free some space or mend its permissions"
        ) from error
    finally:
        if path:
            path.unlink(missing_ok=True)


def sync(path: Path) -> None:
    """Return once a file, or a folder's list of names, would outlive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        if sys.platform == "darwin":  # Its fsync leaves the bytes in the drive's cache.
            with suppress(OSError):  # A share, to which an export may go, has only fsync.
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
                return
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def move(source: Path, target: Path, durable: bool) -> None:
    if durable:
        sync(source)
    source.replace(target)
    if durable:
        sync(target.parent)


@contextmanager
def staged(out: Path) -> Iterator[Path]:
    """A private folder to fill. It then becomes `out`, which must be absent or empty."""
    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(PARTIAL, f"{out.name}.", out.parent))
    try:
        yield folder
        for path in folder.rglob("*"):
            sync(path)
        move(folder, out, durable=True)
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def uncache(path: Path) -> None:
    """Let the system reuse the memory in which it holds a copy of this file."""
    if hasattr(os, "posix_fadvise"):
        with suppress(FileNotFoundError), path.open("rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def write(path: Path, chunks: Iterable[bytes | memoryview], durable: bool = True) -> None:
    with spooled(path.parent, chunks) as temporary:
        move(temporary, path, durable)
