"""Reading a SQLite file that may be damaged, or written to mislead. Nothing is ever written."""

import sqlite3
from pathlib import Path
from typing import Any, TypeVar

from fedjury.protocol.codec import decode
from fedjury.protocol.errors import FedjuryError, InvalidError

T = TypeVar("T")


class UntrustedDatabase:
    def __init__(self, path: Path, newest_format: int) -> None:
        """Raises FedjuryError if nothing at all can be read."""
        self.path = path
        self.damage = ""
        """What SQLite said when a part could not be read."""
        if not path.is_file():
            raise FedjuryError(f"{path} is missing; restore it, or use another member's copy")
        try:
            self.sql = sqlite3.connect(
                f"{path.resolve().as_uri()}?mode=ro", uri=True, isolation_level=None
            )
        except sqlite3.Error as error:
            raise self._unreadable(error) from None
        try:
            self._names = self._check(newest_format)
        except BaseException:
            self.sql.close()
            raise

    def _check(self, newest_format: int) -> set[bytes]:
        self.sql.text_factory = bytes
        try:
            self.sql.execute("PRAGMA trusted_schema = OFF")
            (version,) = self.sql.execute("PRAGMA user_version").fetchone()
            # Only real tables: a view could compute rows for ever.
            query = "SELECT name FROM sqlite_master WHERE type = 'table' AND rootpage > 0"
            names = {name for (name,) in self.sql.execute(query)}
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise self._unreadable(error) from None
        if version > newest_format:
            raise FedjuryError(f"{self.path} is from a newer fedjury, or damaged; upgrade")
        if not names:
            raise self._unreadable("it is empty")
        return names

    def _unreadable(self, reason: object) -> FedjuryError:
        return FedjuryError(
            f"{self.path} cannot be read ({reason}); restore it, or use another member's copy"
        )

    def rows(self, table: str, columns: str, **where: object) -> list[tuple[Any, ...]]:
        """As many as can be read. Their values may be of any type."""
        if table.encode() not in self._names:
            self.damage = f"it has no table {table}"
            return []
        condition = " AND ".join(f"{column} = :{column}" for column in where) or "1"
        found: dict[int, tuple[Any, ...]] = {}
        # A broken page ends a scan, so what lies behind it is read from the other end.
        for order in ("ASC", "DESC"):
            query = f"SELECT rowid, {columns} FROM {table} WHERE {condition} ORDER BY 1 {order}"
            try:
                for row in self.sql.execute(query, where):
                    found[row[0]] = row[1:]
                break
            except (sqlite3.Error, UnicodeDecodeError, MemoryError) as error:
                self.damage = str(error) or "a value is too large"
        return list(found.values())

    def close(self) -> None:
        self.sql.close()


def blob(value: object) -> bytes:
    """A value that should be bytes; if it is not, bytes that no check accepts."""
    return value if isinstance(value, bytes) else b""


def decoded(kind: type[T], stored: object) -> T | None:
    """None unless it is a sound encoding of that kind."""
    try:
        return decode(kind, blob(stored))
    except InvalidError:
        return None
