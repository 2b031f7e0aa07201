"""An evidence bundle: a folder with the ledger and one job's keys, messages and models."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Literal

from fedjury.node.config.home import Home, save
from fedjury.node.store.database import Store
from fedjury.protocol.codec import Digest, Value
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Domain
from fedjury.roles.storage import files
from fedjury.roles.storage.models import ModelStore

MANIFEST = "bundle.json"


class Manifest(Value, frozen=True):
    """Unsigned: it says where to look, and an anchor from elsewhere says what to believe."""

    format: Literal[1]
    domain: Domain
    job: Digest


def is_bundle(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


class Bundle:
    """One that is being written."""

    def __init__(self, folder: Path) -> None:
        self.files = Home(folder)
        self.store = Store(self.files.store)
        self._models = ModelStore(self.files.models)

    def keep_model(self, model: bytes, path: Path) -> None:
        if not self._models.has(model):
            shutil.copyfile(path, self._models.path(model))

    def copy_ledger(self, mirror: Path) -> None:
        """Safe while a daemon writes the mirror. Raises FedjuryError."""
        try:
            source = sqlite3.connect(f"{mirror.resolve().as_uri()}?mode=ro", uri=True)
            with closing(source), closing(sqlite3.connect(self.files.mirror)) as target:
                source.backup(target)
                target.executescript("DELETE FROM pending; VACUUM")
        except sqlite3.Error as error:
            raise FedjuryError(
                f"cannot copy {mirror} ({error}); check it with `fedjury audit`"
            ) from None

    def finish(self, domain: Domain, job: bytes) -> None:
        self.store.close()
        for path in (self.files.store, self.files.mirror):
            # With a write-ahead log a file cannot be opened on read-only media.
            with closing(sqlite3.connect(path)) as database:
                database.execute("PRAGMA journal_mode = DELETE")
        save(self.files.folder / MANIFEST, Manifest(1, domain, job))


@contextmanager
def new_bundle(out: Path) -> Iterator[Bundle]:
    """`out` appears whole or not at all, and only for this user. Raises FedjuryError."""
    if out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise FedjuryError(f"{out} already exists; name a new folder for the bundle")
    with files.staged(out) as folder:
        bundle = Bundle(folder)
        with closing(bundle.store):
            yield bundle
