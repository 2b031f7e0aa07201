"""An evidence bundle: a folder with the ledger and one job's keys, messages and models."""

import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal

from fedjury.node.config.home import Home, save
from fedjury.node.store.database import Store
from fedjury.protocol.codec import Digest, Value
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Domain
from fedjury.protocol.succession import Move
from fedjury.roles.storage import files
from fedjury.roles.storage.models import ModelStore

MANIFEST = "bundle.json"


class Manifest(Value, frozen=True):
    """Unsigned: it says where to look, and an anchor from elsewhere says what to believe."""

    format: Literal[1]
    domain: Domain
    job: Digest
    moves: tuple[Move, ...] = ()


def is_bundle(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


class Bundle:
    """One that is being written."""

    def __init__(self, folder: Path) -> None:
        self.files = Home(folder)
        self.store = Store(self.files.store)
        self.moves: Sequence[Move] = ()
        self._models = ModelStore(self.files.models)

    def keep_model(self, model: bytes, path: Path) -> None:
        if not self._models.has(model):
            shutil.copyfile(path, self._models.path(model))

    def copy_ledgers(self, home: Home, moves: Sequence[Move]) -> None:
        """Safe while a daemon writes the mirror. Raises FedjuryError."""
        self.moves = moves
        self._copy(home.mirror, self.files.mirror)
        for number in range(len(moves)):
            if home.past(number).mirror.exists():
                self.files.past(number).folder.mkdir(parents=True)
                self._copy(home.past(number).mirror, self.files.past(number).mirror)

    def _copy(self, mirror: Path, copy: Path) -> None:
        try:
            source = sqlite3.connect(f"{mirror.resolve().as_uri()}?mode=ro", uri=True)
            with closing(source), closing(sqlite3.connect(copy)) as target:
                source.backup(target)
                target.executescript("DELETE FROM pending; VACUUM")
        except sqlite3.Error as error:
            raise FedjuryError(
                f"cannot copy {mirror} ({error}); check it with `fedjury audit`"
            ) from None

    def finish(self, domain: Domain, job: bytes) -> None:
        self.store.close()
        for path in list(self.files.folder.rglob("*.sqlite")):
            # With a write-ahead log a file cannot be opened on read-only media.
            with closing(sqlite3.connect(path)) as database:
                database.execute("PRAGMA journal_mode = DELETE")
        save(self.files.folder / MANIFEST, Manifest(1, domain, job, tuple(self.moves)))


@contextmanager
def new_bundle(out: Path) -> Iterator[Bundle]:
    """`out` appears whole or not at all, and only for this user. Raises FedjuryError."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise FedjuryError(f"{out} already exists; name a new folder for the bundle")
    with files.staged(out) as folder:
        bundle = Bundle(folder)
        with closing(bundle.store):
            yield bundle
