"""A node's durable state: keys, messages, the models it holds, and each round's outcome."""

import sqlite3
import threading
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, TypeVar

from msgspec import field

from fedjury.protocol.codec import Value, decode, encode
from fedjury.protocol.crypto.sealing import fingerprint
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.evidence import Verdict
from fedjury.protocol.job import Job
from fedjury.protocol.messages import Envelope, Message, Record, SignedMessage
from fedjury.protocol.round.context import RoundStart
from fedjury.roles.storage import files

T = TypeVar("T")

FORMAT = 1

# The table `letters` holds the signed messages.
_SCHEMA = f"""
BEGIN;
CREATE TABLE jobs (job BLOB PRIMARY KEY, body BLOB NOT NULL);
CREATE TABLE consents (job BLOB PRIMARY KEY);
CREATE TABLE keys (job BLOB, fingerprint BLOB, key BLOB NOT NULL, PRIMARY KEY (job, fingerprint));
CREATE TABLE letters (
    id BLOB UNIQUE, job BLOB NOT NULL, round INTEGER NOT NULL, envelope BLOB NOT NULL);
CREATE INDEX letters_by_round ON letters (job, round);
CREATE TABLE models (
    job BLOB, model BLOB, kind TEXT, round INTEGER, PRIMARY KEY (job, model, kind, round));
CREATE INDEX models_by_hash ON models (model);
CREATE INDEX models_by_round ON models (kind, job, round);
CREATE TABLE outcomes (job BLOB, round INTEGER, body BLOB NOT NULL, PRIMARY KEY (job, round));
CREATE TABLE faults (
    job BLOB, round INTEGER, member TEXT, body BLOB NOT NULL, PRIMARY KEY (job, round, member));
CREATE TABLE items (job BLOB, item TEXT, body BLOB NOT NULL, PRIMARY KEY (job, item));
PRAGMA user_version = {FORMAT};
COMMIT;
"""

ModelKind = Literal["global", "update", "draft", "spare", "inherited", "slice"]
"""A draft is an average that this node built and the ledger has not, or not yet, committed,
or its own update before the cut-off. No peer gets one.

An update is a spare as well once its round is over, if this node need not keep it. It is
inherited as well if its keeper has handed it on to this node.
"""


Item = Literal[
    "counts share",
    "class counts",
    "figures share",
    "figures",
    "statistics",
    "deployment",
    "benefit",
    "watch",
    "beyond policy",
    "withdrawn",
    "abandoned",
    "spent",
    "removed",
]
"""What a job has at most one of."""


_CHECKSUM = "checksum of "
"""With an outcome's round or an item's name, an item of its own. 0.1.0 wrote none."""


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4)


def _with_checksums(table: str) -> str:
    name = "round" if table == "outcomes" else "item"
    return (
        "CAST(t.body AS BLOB), c.body, t.job, "
        f"t.{name} FROM {table} t LEFT JOIN items c "
        f"ON c.job = t.job AND c.item = '{_CHECKSUM}' || t.{name}"
    )


def _put_checked(db: sqlite3.Connection, table: str, job: bytes, name: object, body: bytes) -> None:
    db.execute(f"REPLACE INTO {table} VALUES (?, ?, ?)", (job, name, body))
    db.execute("REPLACE INTO items VALUES (?, ?, ?)", (job, f"{_CHECKSUM}{name}", _checksum(body)))


class Outcome(Value, frozen=True):
    """A committed round, as this node has checked it."""

    record: Record
    verdict: Verdict
    next_start: RoundStart = field(name="following")

    @property
    def round(self) -> int:
        return self.next_start.round - 1


class Fault(Value, frozen=True):
    round: int
    member: str
    reason: str
    proof: tuple[Envelope, ...]


class Removed(Value, frozen=True):
    """Which of a job's model files a site no longer answers for."""

    rounds: int = 0
    """Those of the rounds from 1 to this."""
    purged: bool = False
    """All."""

    def covers(self, round: int) -> bool:
        return self.purged or 0 < round <= self.rounds


class Store:
    """What is written outlives the process at once, and a power cut after `flush`.

    Any thread may use it. A write can wait for the disk, so a node makes none on its event loop.
    Reads have a connection of their own, and do not wait for writes.
    """

    def __init__(self, path: Path | None) -> None:
        """With no path the store is in memory."""
        self._path = path
        self.write_lock = threading.RLock()
        """Whoever holds it sees no other thread's write."""
        self._read_lock = threading.RLock() if path else self.write_lock
        if path:
            path.touch(0o600)
        with self._guard():
            self._writer = sqlite3.connect(path or ":memory:", check_same_thread=False)
            version = self._writer.execute("PRAGMA user_version").fetchone()[0]
            if version > FORMAT:
                raise FedjuryError(f"{path} was written by a newer fedjury; upgrade to open it")
            self._writer.execute("PRAGMA journal_mode = WAL")
            self._writer.execute("PRAGMA synchronous = NORMAL")
            self._writer.execute("PRAGMA fullfsync = ON")  # For checkpoints, on macOS.
            if version == 0:
                self._writer.executescript(_SCHEMA)
            self._reader = sqlite3.connect(path, check_same_thread=False) if path else self._writer

    def close(self) -> None:
        with self.write_lock, self._read_lock:
            self._reader.close()
            self._writer.close()

    def flush(self) -> None:
        if self._path:
            files.sync(Path(f"{self._path.resolve()}-wal"))

    def save_job(self, job: Job) -> None:
        self._write("jobs", job.id, encode(job))

    def job(self, job: bytes) -> Job | None:
        return self._first(Job, "body FROM jobs WHERE job = ?", job)

    def consent(self, job: bytes) -> None:
        self._write("consents", job)

    def has_consent(self, job: bytes) -> bool:
        return bool(self._read("job FROM consents WHERE job = ?", job))

    def save_key(self, job: bytes, key: bytes) -> None:
        self._write("keys", job, fingerprint(key), key)

    def keys(self, job: bytes) -> dict[bytes, bytes]:
        return {fingerprint(key): key for key in self._read("key FROM keys WHERE job = ?", job)}

    def save_messages(self, messages: Iterable[SignedMessage[Message]]) -> None:
        rows = [(m.id, m.envelope.job, m.envelope.round, encode(m.envelope)) for m in messages]
        with self._transaction() as db:
            db.executemany("INSERT OR IGNORE INTO letters VALUES (?, ?, ?, ?)", rows)

    def message(self, job: bytes, name: bytes) -> Envelope | None:
        return self._first(Envelope, "envelope FROM letters WHERE id = ? AND job = ?", name, job)

    def messages(self, job: bytes, round: int) -> list[Envelope]:
        """In the order of arrival."""
        query = "envelope FROM letters WHERE job = ? AND round = ? ORDER BY rowid"
        return self._all(Envelope, query, job, round)

    def hold(self, job: bytes, model: bytes, kind: ModelKind, round: int) -> None:
        """Note that a model file was made or fetched for a job."""
        self._write("models", job, model, kind, round)

    def knows(self, job: bytes, model: bytes) -> bool:
        return bool(self._read("model FROM models WHERE job = ? AND model = ?", job, model))

    def holds(self, job: bytes, model: bytes, kind: ModelKind) -> bool:
        query = "model FROM models WHERE job = ? AND model = ? AND kind = ?"
        return bool(self._read(query, job, model, kind))

    def held(self, job: bytes, round: int, kind: ModelKind) -> list[bytes]:
        return self._read(
            "model FROM models WHERE kind = ? AND job = ? AND round = ?", kind, job, round
        )

    def holdings(self, job: bytes) -> list[tuple[bytes, ModelKind, int]]:
        """The model, kind and round of each."""
        return self._rows("model, kind, round FROM models WHERE job = ? ORDER BY round", job)

    def kept_models(self) -> set[bytes]:
        return set(self._read("model FROM models WHERE kind IN ('global', 'update')"))

    def count_kept(self, job: bytes) -> tuple[int, int]:
        """How many files a job's rounds have left, not counting spares, and the oldest round."""
        query = (
            "count(DISTINCT model) - count(DISTINCT iif(kind = 'spare', model, NULL)), "
            "coalesce(min(round), 0) FROM models WHERE job = ? AND round > 0 AND kind != 'slice'"
        )
        count, oldest = self._rows(query, job)[0]
        return count, oldest

    def removed(self, job: bytes) -> Removed:
        return self.item(job, "removed", Removed) or Removed()

    def note_removed(self, job: bytes, rounds: int = 0, purged: bool = False) -> None:
        with self.write_lock:
            was = self.removed(job)
            self.save_item(job, "removed", Removed(max(was.rounds, rounds), was.purged or purged))

    def spares(self) -> list[tuple[bytes, bytes, int]]:
        """The job, model and round of each, newest first."""
        return self._rows("job, model, round FROM models WHERE kind = 'spare' ORDER BY rowid DESC")

    def uses(self, model: bytes) -> set[tuple[bytes, ModelKind, int]]:
        """Each job, kind and round for which a file is held."""
        return set(self._rows("job, kind, round FROM models WHERE model = ?", model))

    def release(self, job: bytes, model: bytes, round: int, kinds: Iterable[ModelKind]) -> None:
        with self._transaction() as db:
            query = "DELETE FROM models WHERE job = ? AND model = ? AND kind = ? AND round = ?"
            db.executemany(query, ((job, model, kind, round) for kind in kinds))

    def save_outcome(self, job: bytes, outcome: Outcome, spent: Iterable[bytes]) -> None:
        """Finish a round, and drop the messages that nothing rests on."""
        with self._transaction() as db:
            _put_checked(db, "outcomes", job, outcome.round, encode(outcome))
            db.executemany("DELETE FROM letters WHERE id = ?", ((name,) for name in spent))

    def forget_rounds(self, job: bytes, done: int, kept: Iterable[SignedMessage[Message]]) -> None:
        """Go back to the end of round `done`, but for some messages."""
        rows = [(m.id, m.envelope.job, m.envelope.round, encode(m.envelope)) for m in kept]
        with self._transaction() as db:
            for table in ("outcomes", "letters"):
                db.execute(f"DELETE FROM {table} WHERE job = ? AND round > ?", (job, done))
            db.execute("DELETE FROM items WHERE job = ? AND item LIKE 'figures%'", (job,))
            db.executemany("INSERT INTO letters VALUES (?, ?, ?, ?)", rows)

    def outcomes(self, job: bytes) -> list[Outcome]:
        return self._checked(Outcome, "outcomes", "t.job = ? ORDER BY round", job)

    def outcome(self, job: bytes, round: int) -> Outcome | None:
        found = self._checked(Outcome, "outcomes", "t.job = ? AND round = ?", job, round)
        return next(iter(found), None)

    def last_outcome(self, job: bytes) -> Outcome | None:
        found = self._checked(Outcome, "outcomes", "t.job = ? ORDER BY round DESC LIMIT 1", job)
        return next(iter(found), None)

    def damaged_rounds(self) -> list[tuple[bytes, int]]:
        """The job and round of each outcome that is not what was saved; 0 is the job itself."""
        found = []
        with self._guard(), self._read_lock:
            query = f"SELECT {_with_checksums('outcomes')}"
            for body, checksum, job, round in self._reader.execute(query):
                if checksum not in (None, _checksum(body)):
                    found.append((job, round))
        for job, body in self._rows("job, CAST(body AS BLOB) FROM jobs"):
            with suppress(InvalidError):
                if decode(Job, body).id == job:
                    continue
            found.append((job, 0))
        return found

    def drop_damaged(self) -> list[bytes]:
        """Before a node starts, which then works those rounds out again. Return their jobs."""
        for job, round in (damaged := self.damaged_rounds()):
            with self._transaction() as db:
                if round:
                    db.execute("DELETE FROM outcomes WHERE job = ? AND round >= ?", (job, round))
                else:
                    db.execute("DELETE FROM jobs WHERE job = ?", (job,))
        return list(dict(damaged))

    def save_fault(self, job: bytes, fault: Fault) -> None:
        self._write("faults", job, fault.round, fault.member, encode(fault))

    def faults(self, job: bytes) -> list[Fault]:
        query = "body FROM faults WHERE job = ? ORDER BY round, member"
        return self._all(Fault, query, job)

    def save_item(self, job: bytes, item: Item, value: object) -> None:
        with self._transaction() as db:
            _put_checked(db, "items", job, item, encode(value))

    def item(self, job: bytes, item: Item, kind: type[T]) -> T | None:
        return next(iter(self._checked(kind, "items", "t.job = ? AND t.item = ?", job, item)), None)

    def items(self, item: Item, kind: type[T]) -> list[T]:
        """That item of every job, in the order in which they were last saved."""
        return self._checked(kind, "items", "t.item = ? ORDER BY t.rowid", item)

    def _checked(self, kind: type[T], table: str, where: str, *values: object) -> list[T]:
        rows = self._rows(f"{_with_checksums(table)} WHERE {where}", *values)
        for body, checksum, job, name in rows:
            if checksum not in (None, _checksum(body)):
                what = f"round {name}" if table == "outcomes" else f"the {name}"
                remedy = "restart the daemon" if table == "outcomes" else "restore a backup"
                raise FedjuryError(
                    f"{self._path} has damaged {what} of job {job.hex()[:12]}; {remedy}"
                )
        return [decode(kind, row[0]) for row in rows]

    def _write(self, table: str, *row: object) -> None:
        with self._transaction() as db:
            marks = ", ".join("?" * len(row))
            db.execute(f"INSERT OR IGNORE INTO {table} VALUES ({marks})", row)

    def _all(self, kind: type[T], query: str, *values: object) -> list[T]:
        return [decode(kind, row) for row in self._read(query, *values)]

    def _first(self, kind: type[T], query: str, *values: object) -> T | None:
        return next(iter(self._all(kind, query, *values)), None)

    def _read(self, query: str, *values: object) -> list[bytes]:
        return [row[0] for row in self._rows(query, *values)]

    def _rows(self, query: str, *values: object) -> list[Any]:
        with self._guard(), self._read_lock:
            return self._reader.execute(f"SELECT {query}", values).fetchall()

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with self._guard(), self.write_lock, self._writer:
            yield self._writer

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.OperationalError as error:
            raise FedjuryError(
                f"{self._path}: {error}; check that its disk has room and can be written"
            ) from None
        except sqlite3.DatabaseError as error:
            raise FedjuryError(f"{self._path} is damaged ({error}); restore it") from None
