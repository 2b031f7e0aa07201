"""A member's own copy of the ledger. Reading it needs neither web3 nor py-evm."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from fedjury.contracts.database import Database
from fedjury.protocol.codec import decode, digest, encode
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.ledger import Call, Change, Domain, Entry, Provenance
from fedjury.protocol.registry import Registry, by_call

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


def stored_entries(database: Database, after: int = 0) -> Iterator[Entry]:
    with database.guarded():
        query = "SELECT entry FROM entries WHERE position > ? ORDER BY position"
        for (entry,) in database.sql.execute(query, (after,)):
            yield decode(Entry, entry)


def read_entries(path: Path, after: int = 0) -> list[Entry]:
    """All but the first `after` entries. Safe while a daemon writes the file."""
    if not path.exists():
        return []
    with closing(Database(path, None)) as database:
        return list(stored_entries(database, after)) if database.format else []


class Mirror:
    """Entries that follow the registry's rules, and what the client needs to fetch more."""

    def __init__(self, path: Path | None, domain: Domain) -> None:
        self.domain = domain
        self.registry = Registry(domain)
        self.count = 0
        self._stale = False
        self.database = Database(path, SCHEMA)
        try:
            mirrored = self.database.fact("domain")
            if mirrored is None:
                self.database.note("domain", encode(domain))
            elif mirrored != encode(domain):
                raise FedjuryError(f"{path} belongs to another federation; move it away")
            self._load()
        except BaseException:
            self.database.close()
            raise

    def _load(self) -> None:
        registry, count = Registry(self.domain), 0
        try:
            for entries in by_call(stored_entries(self.database)):
                registry.apply_call(entries, verify_signatures=False)
                count += len(entries)
        except InvalidError:
            raise FedjuryError(
                f"{self.database.path} is damaged; move it away, and it will be fetched again"
            ) from None
        self.registry, self.count, self._stale = registry, count, False

    @contextmanager
    def writing(self) -> Iterator[None]:
        """All that is appended inside is kept, or none of it."""
        if self._stale:
            self._load()
        count = self.count
        try:
            with self.database.writing():
                yield
        except BaseException:
            self.count, self._stale = count, True
            self._load()
            raise

    def append(self, entries: Sequence[Entry]) -> None:
        """Add one call's entries, inside `writing()`. Raises InvalidError."""
        self.registry.apply_call(entries)
        for entry in entries:
            self.count += 1
            event = digest("event", entry.event)
            self.database.sql.execute(
                "INSERT INTO entries VALUES (?, ?, ?, ?, ?)",
                (self.count, entry.author, event, entry.transaction, encode(entry)),
            )
            if isinstance(entry.event, Provenance):
                self.database.sql.execute(
                    "INSERT INTO records VALUES (?, ?, ?)",
                    (entry.author, self.record_count(entry.author), self.count),
                )

    def clear(self) -> None:
        """Drop every entry, inside `writing()`."""
        self.database.sql.execute("DELETE FROM entries")
        self.database.sql.execute("DELETE FROM records")
        self._load()

    def entries(self, after: int = 0) -> list[Entry]:
        return list(stored_entries(self.database, after))

    def record_count(self, member: str) -> int:
        with self.database.guarded():
            query = "SELECT coalesce(max(number) + 1, 0) FROM records WHERE author = ?"
            return int(self.database.sql.execute(query, (member,)).fetchone()[0])

    def record(self, member: str, index: int) -> Entry:
        """An item of the member's list of provenance records, from 0. Raises IndexError."""
        found = self.database.blob(
            "SELECT entry FROM records JOIN entries USING (position)"
            " WHERE records.author = ? AND number = ?",
            member,
            index,
        )
        if found is None:
            raise IndexError(f"{member} has no record {index}")
        return decode(Entry, found)

    def has_transaction(self, transaction: bytes) -> bool:
        return self.database.blob("SELECT tx FROM entries WHERE tx = ?", transaction) is not None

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
