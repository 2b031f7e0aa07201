"""What differs on a Mac, with the system's calls replaced by ones that take notes."""

import fcntl
import os
import sys
from contextlib import closing

import pytest

from fedjury.contracts.database import Database
from fedjury.node.store.database import Store
from fedjury.roles.storage import files
from fedjury.scripts import bootstrap


@pytest.fixture
def fully_synced(monkeypatch):
    """The inodes for which the drive was told to empty its cache."""
    inodes = set()
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda file, command: inodes.add(os.fstat(file).st_ino))
    return inodes


def test_files_folders_and_the_stores_log_reach_the_drive(tmp_path, fully_synced):
    files.write(tmp_path / "key", [b"secret"])
    with files.staged(tmp_path / "bundle") as folder:
        (folder / "model").write_bytes(b"weights")
    with closing(Store(tmp_path / "store")) as store:
        store.consent(b"job")
        store.flush()
        names = ("", "key", "bundle", "bundle/model", "store-wal")
        assert fully_synced == {(tmp_path / name).stat().st_ino for name in names}


def test_sqlite_is_told_to_do_the_same(tmp_path):
    with closing(Store(tmp_path / "a")) as store, closing(Database(tmp_path / "b", ";")) as mirror:
        for connection in (store._writer, mirror.sql):
            assert connection.execute("PRAGMA fullfsync").fetchone() == (1,)


def test_an_intel_mac_is_told_before_anything_is_installed(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(sys, "argv", ["bootstrap.py"])
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    with pytest.raises(SystemExit, match="Intel Macs"):
        bootstrap.main()
