"""A member's own copy of the ledger. Reading it needs neither web3 nor py-evm."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path
from typing import Self, TypeVar

from fedjury.contracts.database import Database
from fedjury.contracts.inheritance import Inheritance
from fedjury.protocol.codec import decode, digest, encode
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.ledger import Call, Carried, Change, Domain, Entry, Provenance, Started
from fedjury.protocol.registry import Registry, by_call
from fedjury.protocol.succession import Statement, registry_of

T = TypeVar("T")

SCHEMA = """
CREATE TABLE entries (
    position INTEGER PRIMARY KEY, author TEXT, event BLOB, tx BLOB, entry BLOB
);
CREATE INDEX entries_by_event ON entries (event);
CREATE INDEX entries_by_tx ON entries (tx);
CREATE TABLE records (
    author TEXT, number INTEGER, position INTEGER, PRIMARY KEY (author, number)
) WITHOUT ROWID;
CREATE TABLE blocks (number INTEGER PRIMARY KEY, header BLOB, block BLOB);
CREATE TABLE pending (sender BLOB, nonce INTEGER, raw BLOB, PRIMARY KEY (sender, nonce));
"""
_RECORD_COUNT = "SELECT coalesce(max(number) + 1, 0) FROM records WHERE author = ?"


def stored_entries(database: Database, after: int = 0) -> Iterator[Entry]:
    """Raises InvalidError. The columns by which entries are looked up serve as their checksum."""
    query = "SELECT position, author, event, tx, entry FROM entries WHERE position > ? ORDER BY 1"
    with database.guarded():
        for position, *index, stored in database.sql.execute(query, (after,)):
            entry = decode(Entry, stored)
            if index != [entry.author, digest("event", entry.event), entry.transaction]:
                raise InvalidError(f"entry {position} is not what was stored")
            yield entry


def read_entries(path: Path) -> list[Entry]:
    """Safe while a daemon writes the file."""
    if not path.exists():
        return []
    with closing(Database(path, None)) as database:
        return list(stored_entries(database)) if database.format else []


def mirrored_ledger(path: Path) -> Domain | None:
    if not path.exists():
        return None
    with closing(Database(path, None)) as database:
        saved = database.get("domain") if database.format else None
    return decode(Domain, saved) if saved else None


class Mirror:
    """Entries that follow the registry's rules, and what the client needs to fetch more.

    A commit can wait for the disk, so `database`, `registry` and the methods that use them belong
    to the mirror's own thread: call them through `run`. The event loop sees only what has been
    committed, in `entries` and through `reader`.

    The mirror of a successor holds the inherited entries in place of the calls that carried them.
    """

    def __init__(
        self, path: Path | None, first: Domain, moved: Statement | None, thread: ThreadPoolExecutor
    ) -> None:
        self.domain = domain = moved.successor if moved else first
        self.inherited = moved.entries if moved else 0
        self._first = first
        self._moved = moved
        self._thread = thread
        self._inheritance: Inheritance | None = None
        self.database = Database(path, SCHEMA)
        try:
            mirrored = self.database.get("domain")
            if mirrored is None:
                self.database.put("domain", encode(domain))
            elif mirrored != encode(domain):
                raise FedjuryError(f"{path} belongs to another federation; move it away")
            try:
                self._rebuild_registry()
            except InvalidError:
                raise FedjuryError(
                    f"{path} is damaged; run `fedjury doctor --repair` to have it fetched again"
                ) from None
            self.count = self.registry.position
            """How many entries have been committed."""
            if moved and not self.database.get("loaded"):  # Its pieces were only in memory.
                with self.database.writing() as sql:
                    sql.execute("DELETE FROM blocks")
                    self.database.put("cursor", b"")
            self.reader = Database(path, None) if path else self.database
        except BaseException:
            self.database.close()
            raise

    @classmethod
    @asynccontextmanager
    async def open(
        cls, path: Path | None, first: Domain, moved: Statement | None = None
    ) -> AsyncIterator[Self]:
        """`moved` is the statement of the federation's last move, if it has left its `first`."""
        with ThreadPoolExecutor(1, "mirror") as thread:
            mirror = await asyncio.wrap_future(thread.submit(cls, path, first, moved, thread))
            try:
                yield mirror
            finally:
                await asyncio.shield(mirror.run(mirror._close))

    def _close(self) -> None:
        self.reader.close()
        self.database.close()  # last, so that it folds the write-ahead log into the file

    def run(self, function: Callable[..., T], *arguments: object) -> asyncio.Future[T]:
        """Queue a call on the mirror's thread. Once begun, it finishes even if cancelled."""
        return asyncio.wrap_future(self._thread.submit(function, *arguments))

    def check(self) -> None:
        """Raise StorageError if rows have gone or moved, which no row's own checksum shows."""
        if (found := self.database.blob("PRAGMA integrity_check(1)")) != "ok":  # type: ignore[comparison-overlap]
            raise self.database.damaged(str(found).splitlines()[-1])

    def _rebuild_registry(self) -> None:
        self.registry = registry_of(self._first, stored_entries(self.database))

    @contextmanager
    def writing(self, *, afresh: bool = False) -> Iterator[None]:
        """All that is appended inside is kept, or none. `afresh` puts it in place of the rest."""
        try:
            with self.database.writing() as sql:
                if afresh:
                    sql.execute("DELETE FROM entries")
                    sql.execute("DELETE FROM records")
                    self.database.put("loaded", b"")
                    self.registry, self._inheritance = Registry.for_rules(self._first), None
                yield
        except BaseException:
            self._rebuild_registry()
            raise
        self.count = self.registry.position
        if self._inheritance and self.database.get("loaded"):
            self._inheritance = None

    def append(self, entries: Sequence[Entry]) -> None:
        """Add one call's entries, inside `writing()`. Raises InvalidError."""
        if not self._moved or self.database.get("loaded"):
            self._add(entries)
            return
        self._inheritance = self._inheritance or Inheritance(self._moved)
        if inherited := self._inheritance.take(entries):
            self.inherit(inherited)
            self.database.put("loaded", b"yes")

    def inherit(self, inherited: Sequence[Entry]) -> None:
        """Inside `writing()`. A member has these from its peers before it reads the successor."""
        for entries in by_call(inherited[self.registry.position :]):
            self._add(entries)

    def _add(self, entries: Sequence[Entry]) -> None:
        first = self.registry.position + 1
        self.registry.apply_call(entries)
        for position, entry in enumerate(entries, first):
            event = digest("event", entry.event)
            self.database.sql.execute(
                "INSERT INTO entries VALUES (?, ?, ?, ?, ?)",
                (position, entry.author, event, entry.transaction, encode(entry)),
            )
            if isinstance(entry.event, Provenance):
                self.database.sql.execute(
                    f"INSERT INTO records VALUES (?, ({_RECORD_COUNT}), ?)",
                    (entry.author, entry.author, position),
                )

    def entries(self, after: int = 0, most_bytes: float = math.inf) -> list[Entry]:
        """From the disk. The one that goes past `most_bytes` is the last, but for its outcome."""
        found: list[Entry] = []
        query = "SELECT entry FROM entries WHERE position > ? AND position <= ? ORDER BY position"
        with (
            self.reader.guarded(),
            closing(self.reader.sql.execute(query, (after, self.count))) as rows,
        ):
            for (stored,) in rows:
                entry = decode(Entry, stored)
                if most_bytes < 0 and not isinstance(entry.event, Carried | Started):
                    break
                found.append(entry)
                most_bytes -= len(stored)
        return found

    def record_count(self, member: str) -> int:
        return int(self.reader.blob(_RECORD_COUNT, member) or 0)

    def record(self, member: str, index: int) -> Entry:
        """An item of the member's list of provenance records, from 0. Raises IndexError."""
        found = self.reader.blob(
            "SELECT entry FROM records JOIN entries USING (position)"
            " WHERE records.author = ? AND number = ?",
            member,
            index,
        )
        if found is None:
            raise IndexError(f"{member} has no record {index}")
        return decode(Entry, found)

    def nonce(self, sender: bytes) -> int:
        """From any thread. It may count a call that is still being committed."""
        return self.registry.nonces.get(sender, 0)

    def has_transaction(self, transaction: bytes) -> bool:
        query = "SELECT tx FROM entries WHERE tx = ? AND position <= ?"
        return self.reader.blob(query, transaction, self.count) is not None

    def has_call(self, sender: bytes, call: Call) -> bool:
        """Whether this sender, under this key or an earlier one, has already made the call."""
        member = self.registry.accounts.get(sender)
        with self.database.guarded():
            query = "SELECT entry FROM entries WHERE event = ?"
            rows = self.database.sql.execute(query, (digest("event", call),)).fetchall()
        made = [decode(Entry, entry) for (entry,) in rows]
        authors = [
            entry.author for entry in made if entry.sender == sender or entry.author == member
        ]
        if isinstance(call, Change):
            current = filter(self.registry.is_member, (member or "", *authors))
            return any(self.registry.members[name].profile == call.profile for name in current)
        return bool(authors)
