"""A home as one zip file, made while its daemon runs, and the way back.

Each database is copied as of one moment. The store goes first, so the copy of the ledger is never
behind it, and the other files last, so they hold all that the store names. A restored home is
then what a crash might have left.
"""

import shutil
import sqlite3
import tempfile
import time
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Literal

import msgspec

from fedjury.node.config.home import Home
from fedjury.node.maintenance.damage import database_fault
from fedjury.node.store.history import open_account
from fedjury.protocol.codec import Value
from fedjury.protocol.errors import FedjuryError
from fedjury.roles.progress import counted
from fedjury.roles.storage import files

MANIFEST = "backup.json"
TRANSIENT = ("*.lock", "*.mark", "*-wal", "*-shm", f"*{files.PARTIAL}", "control.json")
SCRATCH_FOLDERS = ("incoming", "audit-*")


class Backup(Value, frozen=True):
    format: Literal[1]
    member: str
    time: int
    files: int
    size: int
    """Of the files together, in bytes."""


def back_up(home: Home, out: Path) -> Backup:
    """`out` appears whole or not at all, and only for this user. Raises FedjuryError."""
    member, out = home.membership().name, out.absolute()
    if out.exists():
        raise FedjuryError(f"{out} already exists; name a new file for the backup")
    if out.resolve().is_relative_to(home.folder.resolve()):
        raise FedjuryError(f"{out} would be lost with the home; name a file on another disk")
    home.identity()  # A backup without sound keys is worth nothing.
    data = {Path(home.locate(path)).resolve() for path in home.config().data.values()}
    with files.spooled(out.parent, ()) as temporary:
        with zipfile.ZipFile(temporary, "w", strict_timestamps=False) as archive:
            databases = [path for path in _files(home.folder, data) if path.suffix == ".sqlite"]
            for path in sorted(
                databases, key=lambda path: (path != home.store, path == home.chain)
            ):
                with tempfile.TemporaryDirectory(files.PARTIAL, dir=out.parent) as scratch:
                    _snapshot(path, copy := Path(scratch, path.name))
                    archive.write(copy, path.relative_to(home.folder))
            # The models last: they take long, and the worker soon replaces its own files.
            paths = sorted(_files(home.folder, data), key=lambda p: p.parent == home.models)
            for path in counted(paths, "file"):
                if path.suffix != ".sqlite":
                    with suppress(FileNotFoundError):  # The daemon has no more use for it.
                        archive.write(path, path.relative_to(home.folder))
            sizes = [entry.file_size for entry in archive.infolist()]
            backup = Backup(1, member, int(time.time()), len(sizes), sum(sizes))
            archive.writestr(MANIFEST, msgspec.json.encode(backup))
        files.move(temporary, out, durable=True)
    return backup


def _files(folder: Path, skipped: set[Path]) -> Iterator[Path]:
    """Links are followed, since `models` may be one to a larger disk."""
    for path in sorted(folder.iterdir()):
        patterns = TRANSIENT + SCRATCH_FOLDERS * path.is_dir()
        if any(map(path.match, patterns)) or path.resolve() in skipped:
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not folder.resolve().is_relative_to(path.resolve()):
            with suppress(FileNotFoundError):
                yield from _files(path, skipped | {folder.resolve()})


def _snapshot(path: Path, copy: Path) -> None:
    try:
        source = sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)
        with closing(source), closing(sqlite3.connect(copy)) as target:
            source.backup(target)
        fault = database_fault(copy)
    except sqlite3.Error as error:
        fault = str(error)
    if fault:
        raise FedjuryError(
            f"cannot copy {path} ({fault}); check the backup's disk, and run `fedjury doctor`"
        )


def restore(source: Path, folder: Path) -> Backup:
    """The home appears whole or not at all. Raises FedjuryError."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FedjuryError(f"{folder} is not empty; move what is there away, or name a new folder")
    if source.is_dir():
        raise FedjuryError(f"{source} is a folder; give the file that `fedjury backup` wrote")
    with source.open("rb") as file, files.staged(folder) as staging:
        try:
            with zipfile.ZipFile(file) as archive:
                backup = _extract(archive, staging)
        except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
            raise FedjuryError(
                f"{source} is damaged, or is no backup of a home ({str(error)[:200]}); use another"
            ) from None
        with open_account(Home(staging)) as account:
            account.spend_reservations()
    return backup


def _extract(archive: zipfile.ZipFile, folder: Path) -> Backup:
    """zipfile checks each file's checksum. Raises what it does, or ValueError."""
    entries = {entry.filename: entry for entry in archive.infolist() if not entry.is_dir()}
    if MANIFEST not in entries:
        raise ValueError(f"it has no {MANIFEST}")
    backup = msgspec.json.decode(archive.read(entries.pop(MANIFEST)), type=Backup)
    if (len(entries), sum(x.file_size for x in entries.values())) != (backup.files, backup.size):
        raise ValueError(f"it does not hold the {backup.files} files that it was made with")
    if backup.size > (free := shutil.disk_usage(folder).free):
        raise FedjuryError(
            f"the home needs {backup.size >> 20} MiB and its disk has {free >> 20}; free some space"
        )
    for entry in counted(entries.values(), "file"):
        path = Path(archive.extract(entry, folder))  # It keeps every name inside the folder.
        path.chmod(entry.external_attr >> 16 & 0o100 | 0o600)
        path.parent.chmod(0o700)
    return backup
