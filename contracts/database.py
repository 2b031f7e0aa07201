"""The versioned SQLite files that hold a chain or a mirror."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedjury.protocol.errors import FedjuryError

FORMAT = 1


class StorageError(FedjuryError):
    """A ledger file cannot be read or written. What it held before is untouched."""


class DamageError(StorageError):
    """It does not hold what was written to it."""


class Database:
    """One connection, with a table of named values. Without a path it lives in memory."""

    def __init__(self, path: Path | None, schema: str | None, *, flush: bool = False) -> None:
        """Without a schema the file is only read. With `flush`, commits survive a power cut."""
        self.path = path
        target = f"{path.resolve().as_uri()}?mode={'rwc' if schema else 'ro'}" if path else ""
        with self.guarded():
            self.sql = sqlite3.connect(
                target or ":memory:", uri=True, isolation_level=None, check_same_thread=False
            )
            try:
                (self.format,) = self.sql.execute("PRAGMA user_version").fetchone()
                if self.format > FORMAT:
                    raise FedjuryError(f"{path} is from a newer fedjury; upgrade to read it")
                if schema:
                    self._prepare(schema, flush)
            except BaseException:
                self.sql.close()
                raise

    def _prepare(self, schema: str, flush: bool) -> None:
        self.sql.execute("PRAGMA journal_mode = WAL")
        self.sql.execute(f"PRAGMA synchronous = {'FULL' if flush else 'NORMAL'}")
        self.sql.execute("PRAGMA fullfsync = ON")  # Else a power cut can corrupt it on macOS.
        if not self.format:
            self.sql.executescript(
                "BEGIN IMMEDIATE; CREATE TABLE facts (name TEXT PRIMARY KEY, value BLOB);"
                f"{schema} PRAGMA user_version = {FORMAT}; COMMIT;"
            )

    def damaged(self, fault: object) -> "DamageError":
        return DamageError(
            f"{self.path} is damaged ({fault}); stop the daemon, and run "
            "`fedjury doctor --repair` to have it fetched again"
        )

    @contextmanager
    def guarded(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            if type(error) is sqlite3.DatabaseError:  # Its subclasses are other faults.
                raise self.damaged(error) from error
            raise StorageError(
                f"cannot use {self.path} ({error}); check the file and its disk's free space"
            ) from error

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """All of the writes inside take effect, or none."""
        with self.guarded(), self.sql:
            self.sql.execute("BEGIN IMMEDIATE")
            yield self.sql

    def blob(self, query: str, *values: object) -> bytes | None:
        with self.guarded():
            row = self.sql.execute(query, values).fetchone()
        return None if row is None else row[0]

    def get(self, name: str) -> bytes | None:
        return self.blob("SELECT value FROM facts WHERE name = ?", name)

    def put(self, name: str, value: bytes) -> None:
        self.execute("INSERT OR REPLACE INTO facts VALUES (?, ?)", name, value)

    def execute(self, query: str, *values: object) -> None:
        """Outside `writing()`, this commits."""
        with self.guarded():
            self.sql.execute(query, values)

    def close(self) -> None:
        self.sql.close()
