"""A member's own copy of the ledger. Reading it needs neither web3 nor py-evm."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager
from pathlib import Path
from typing import Self, TypeVar

from fedjury.contracts.database import Database
from fedjury.protocol.codec import decode, digest, encode
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.ledger import Call, Change, Domain, Entry, Provenance
from fedjury.protocol.registry import Registry, by_call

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
    query = "SELECT entry FROM entries WHERE position > ? ORDER BY position"
    with database.guarded():
        for (entry,) in database.sql.execute(query, (after,)):
            yield decode(Entry, entry)


def read_entries(path: Path) -> list[Entry]:
    """Safe while a daemon writes the file."""
    if not path.exists():
        return []
    with closing(Database(path, None)) as database:
        return list(stored_entries(database)) if database.format else []


class Mirror:
    """Entries that follow the registry's rules, and what the client needs to fetch more.

    A commit can wait for the disk, so `database`, `registry` and the methods that use them belong
    to the mirror's own thread: call them through `run`. The event loop sees only what has been
    committed, in `entries` and through `reader`.
    """

    def __init__(self, path: Path | None, domain: Domain, thread: ThreadPoolExecutor) -> None:
        self.domain = domain
        self._thread = thread
        self._uncommitted: list[Entry] = []
        self.database = Database(path, SCHEMA)
        try:
            mirrored = self.database.get("domain")
            if mirrored is None:
                self.database.put("domain", encode(domain))
            elif mirrored != encode(domain):
                raise FedjuryError(f"{path} belongs to another federation; move it away")
            try:
                self._entries = list(stored_entries(self.database))
                self._rebuild_registry()
            except InvalidError:
                raise FedjuryError(
                    f"{path} is damaged; run `fedjury doctor --repair` to have it fetched again"
                ) from None
            self.reader = Database(path, None) if path else self.database
        except BaseException:
            self.database.close()
            raise

    @classmethod
    @asynccontextmanager
    async def open(cls, path: Path | None, domain: Domain) -> AsyncIterator[Self]:
        with ThreadPoolExecutor(1, "mirror") as thread:
            mirror = await asyncio.wrap_future(thread.submit(cls, path, domain, thread))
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

    def _rebuild_registry(self) -> None:
        self.registry = Registry(self.domain)
        for entries in by_call(self._entries):
            self.registry.apply_call(entries, verify_signatures=False)

    @contextmanager
    def writing(self, *, afresh: bool = False) -> Iterator[None]:
        """All that is appended inside is kept, or none. `afresh` puts it in place of the rest."""
        self._uncommitted = []
        try:
            with self.database.writing() as sql:
                if afresh:
                    sql.execute("DELETE FROM entries")
                    sql.execute("DELETE FROM records")
                    self.registry = Registry(self.domain)
                yield
        except BaseException:
            self._rebuild_registry()
            raise
        self._entries[0 if afresh else self.count :] = self._uncommitted

    def append(self, entries: Sequence[Entry]) -> None:
        """Add one call's entries, inside `writing()`. Raises InvalidError."""
        first = self.registry.position + 1
        self.registry.apply_call(entries)
        self._uncommitted += entries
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

    @property
    def count(self) -> int:
        return len(self._entries)

    def entries(self, after: int = 0) -> list[Entry]:
        return self._entries[after:]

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
