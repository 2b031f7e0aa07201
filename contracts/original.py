"""How sure a host can be that its chain's file is the one that it last wrote.

The file names an empty one beside it by a time that only the file system can set. No tool that
copies or restores files keeps that. A snapshot of a whole disk does, but the machine boots from it.
"""

from contextlib import closing
from pathlib import Path
from typing import Literal

import psutil

from fedjury.contracts.database import Database
from fedjury.protocol.codec import encode

Origin = Literal["restarted", "rebooted", "copied"]

BOOT_SECONDS = 30
"""The time of one boot varies as the clock is corrected."""


def _mark(chain: Path) -> Path:
    return chain.with_suffix(".mark")


def _identity(chain: Path) -> bytes:
    return encode((chain.stat().st_ino, _mark(chain).stat().st_ctime_ns))


def origin(database: Database) -> Origin:
    if (path := database.path) is None:
        return "restarted"
    if not (_mark(path).exists() and database.get("original") == _identity(path)):
        return "copied"
    booted = int.from_bytes(database.get("booted") or b"")
    return "restarted" if abs(psutil.boot_time() - booted) < BOOT_SECONDS else "rebooted"


def renew_mark(database: Database) -> None:
    if path := database.path:
        _mark(path).touch(0o600)
        database.put("original", _identity(path))
        database.put("booted", int(psutil.boot_time()).to_bytes(8))


def mark_original(chain: Path) -> None:
    """For one that is known to have every block that was sealed, if it is there."""
    if chain.exists():
        with closing(Database(chain, "--", flush=True)) as database:
            renew_mark(database)
