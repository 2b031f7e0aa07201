"""Checks on a home's files, and setting aside those that the other members can replace."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from fedjury.contracts.blocks import Block
from fedjury.contracts.database import DamageError, Database
from fedjury.contracts.embedded.checksum import check_all
from fedjury.contracts.history import verify_seal
from fedjury.node.config.home import Home
from fedjury.node.maintenance.checks import Check
from fedjury.node.runtime.text import listed
from fedjury.node.store.database import Store
from fedjury.protocol.codec import decode
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.ledger import Domain
from fedjury.roles.data.versions import Versions
from fedjury.roles.storage.models import ModelStore, hash_file

REPAIR = "`fedjury doctor --repair`"


def database_fault(path: Path) -> str:
    """What SQLite finds wrong with a file's structure, if the file is there."""
    if not path.exists():
        return ""
    try:
        with closing(sqlite3.connect(f"{path.resolve().as_uri()}?mode=ro", uri=True)) as database:
            (found,) = database.execute("PRAGMA integrity_check(1)").fetchone()
    except sqlite3.OperationalError as error:  # It may be sound, and must not be set aside.
        raise FedjuryError(f"cannot read {path} ({error}); check its disk and owner") from None
    except (sqlite3.Error, UnicodeDecodeError) as error:
        return str(error)
    return "" if found == "ok" else str(found.splitlines()[-1])


def damaged_ledger(subject: str, path: Path, fault: str) -> Check:
    advice = f"stop the daemon, and run {REPAIR} to have it fetched again"
    return Check(subject, "failed", f"{path} is damaged ({fault}); {advice}", (str(path),))


def chain(home: Home, domain: Domain) -> Check:
    if fault := database_fault(home.chain):
        return damaged_ledger("chain", home.chain, fault)
    number = 0
    with closing(Database(home.chain, None)) as database, database.guarded():
        query = "SELECT number, header, block FROM blocks ORDER BY number"
        for number, header, stored in database.sql.execute(query) if database.format else ():
            try:
                block = decode(Block, stored)
                if (verify_seal(block, domain)[0].number, block.header) != (number, header):
                    raise InvalidError("it is out of place")
            except InvalidError as error:
                return damaged_ledger("chain", home.chain, f"block {number}: {error}")
        try:
            check_all(database, domain)
        except DamageError as error:
            return Check("chain", "failed", str(error), (str(home.chain),))
    return Check("chain", "ok", f"all {number} blocks that this site hosts have its seal")


def store(home: Home) -> Check:
    if fault := database_fault(home.store):
        return Check("store", "failed", f"{home.store} is damaged ({fault}); restore a backup")
    if home.store.exists():
        with closing(Store(home.store)) as records:
            if lost := records.damaged_rounds():
                jobs = listed(job.hex()[:12] for job in dict(lost))
                return Check("store", "failed", f"it has damaged job {jobs}; restart the daemon")
    return Check("store", "ok", "its structure is sound; `fedjury audit` checks what it says")


def models(home: Home, records: Store | None) -> Iterator[Check]:
    folder = ModelStore(home.models)
    paths = sorted(home.models.glob(f"{'[0-9a-f]' * 64}.safetensors"))
    if damaged := [path for path in paths if not _is_sound(path)]:
        names = listed((path.name for path in damaged), 3)
        detail = f"in {home.models}, {names} no longer fit their hashes; run {REPAIR}"
        yield Check("models", "failed", detail, tuple(map(str, damaged)))
    # A running daemon removes a file before its row, so the rows are read again.
    lost = {m for m in records.kept_models() if not folder.has(m)} if records else set()
    if records and (lost := lost & records.kept_models()):
        names = listed(sorted(model.hex()[:12] for model in lost), 3)
        yield Check("models", "warning", f"{home.models} has lost {names}; run {REPAIR}")
    if not (damaged or lost):
        yield Check("models", "ok", f"all {len(paths)} files fit their hashes")


def _is_sound(path: Path) -> bool:
    try:
        return hash_file(path).hexdigest() == path.stem
    except FileNotFoundError:
        return True


def data_versions(home: Home) -> Check:
    """Raises FedjuryError."""
    setup = home.worker_setup()
    versions = Versions(Path(setup.state), setup.salt)
    paths = list(Path(setup.state, "versions").glob("[0-9a-f]" * 64))
    for path in paths:
        versions.prove(bytes.fromhex(path.name), bytes(32))
    return Check("data versions", "ok", f"all {len(paths)} have their roots")


def set_aside(path: Path) -> None:
    """A ledger's file is kept under another name, since it may be the longest copy there is."""
    if path.suffix != ".sqlite":
        path.unlink(missing_ok=True)
        return
    path, number = path.resolve(), 1
    while (aside := path.with_name(f"{path.name}.damaged-{number}")).exists():
        number += 1
    for suffix in ("-wal", "-shm", ""):  # The file last, so that no new one meets its log.
        if (part := Path(f"{path}{suffix}")).exists():
            part.rename(f"{aside}{suffix}")
