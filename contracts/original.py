"""Whether a chain's file is the one that its host last wrote, or a copy that may be old.

The file names an empty one beside it by a time that only the file system can set. No tool that
copies or restores files keeps that. A snapshot of a whole disk or machine does.
"""

from contextlib import closing
from pathlib import Path

from fedjury.contracts.database import Database
from fedjury.protocol.codec import encode


def _mark(chain: Path) -> Path:
    return chain.with_suffix(".mark")


def _identity(chain: Path) -> bytes:
    return encode((chain.stat().st_ino, _mark(chain).stat().st_ctime_ns))


def is_original(database: Database) -> bool:
    path = database.path
    return path is None or (_mark(path).exists() and database.get("original") == _identity(path))


def renew_mark(database: Database) -> None:
    if path := database.path:
        _mark(path).touch(0o600)
        database.put("original", _identity(path))


def mark_original(chain: Path) -> None:
    """For one that this host has just made and moved."""
    with closing(Database(chain, "--", flush=True)) as database:
        renew_mark(database)
