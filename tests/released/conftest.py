import json
import logging
import shlex
import shutil
import socket
import sys
import tarfile
from pathlib import Path
from typing import NamedTuple

import pytest

from fedjury.node.cli import main
from tests.released.records import DATA, USER_CODE


class Run(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def proxy():
    """A port of our own, which refuses every call until a test listens on it."""
    with socket.socket() as door:
        door.bind(("127.0.0.1", 0))
        yield door


@pytest.fixture
def files(tmp_path, monkeypatch, proxy):
    """Work in a fresh copy of the released files.

    The ledger lists ports that may be anyone's by now, so the homes call peers only by `proxy`.
    """
    with tarfile.open(DATA / "files.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    shutil.copy(USER_CODE / "own.py", tmp_path)
    for settings in tmp_path.glob("*/node.toml"):
        before, after = settings.read_text().split('proxy = ""')
        settings.write_text(f'{before}proxy = "http://127.0.0.1:{proxy.getsockname()[1]}"{after}')
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def tokens(files):
    """The auditor's `request` and `pass`, and the `block` hash that anchors the bundle."""
    return json.loads((files / "tokens.json").read_text())


@pytest.fixture
def command(monkeypatch, capsys):
    """Run a `fedjury` command line in this process."""

    def run(line):
        monkeypatch.setattr(sys, "argv", ["fedjury", *shlex.split(line)])
        capsys.readouterr()
        try:
            main()
        except SystemExit as stop:
            return Run(stop.code or 0, *capsys.readouterr())
        return Run(0, *capsys.readouterr())

    log = logging.getLogger("fedjury")
    level = log.level
    yield run
    log.setLevel(level)  # `simulate` raises it.


@pytest.fixture
def fedjury(command):
    """Run a command with `--json`, check its exit status, and return its document."""

    def run(line, status=0):
        result = command(f"{line} --json")
        assert result.status == status, result
        return json.loads(result.out.replace(str(Path.cwd()), "."))

    return run
