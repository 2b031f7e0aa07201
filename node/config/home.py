"""A node's home: its settings, keys and stores on the disk."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Literal, TypeVar

import msgspec
import tomli_w
from filelock import FileLock, Timeout

from fedjury.node.config.identity import Identity
from fedjury.node.config.settings import Access, Config, Membership
from fedjury.node.config.template import node_toml
from fedjury.node.config.tomlfile import read_toml, validated
from fedjury.protocol.codec import Digest, Value
from fedjury.protocol.errors import FedjuryError
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.storage import files

T = TypeVar("T")


class BusyError(FedjuryError):
    """Another process holds the home."""


class Secret(Value, frozen=True):
    format: Literal[1]
    secret: Digest


class Home:
    def __init__(self, folder: Path) -> None:
        self.folder = folder = folder.absolute()
        self.config_file = folder / "node.toml"
        self.membership_file = folder / "membership.json"
        self.keys = folder / "keys"
        self.identity_file = self.keys / "identity.json"
        self.next_identity_file = self.keys / "next-identity.json"
        self.access_file = self.keys / "ledger.toml"
        self.salt_file = self.keys / "data-salt.json"
        self.authority_file = self.keys / "chain-authority.json"
        self.store = folder / "store.sqlite"
        self.mirror = folder / "ledger.sqlite"
        self.chain = folder / "chain.sqlite"
        self.models = folder / "models"
        self.control_file = folder / "control.json"
        self.lock_file = folder / "home.lock"
        self.pledge_file = self.keys / "move.json"

    @property
    def next(self) -> "Home":
        """The files of the ledger that the federation is moving to."""
        return Home(self.folder / "ledgers" / "next")

    def past(self, number: int) -> "Home":
        """Those of a ledger that it has left. The first is 0."""
        return Home(self.folder / "ledgers" / str(number))

    def membership(self) -> Membership:
        if not self.membership_file.exists():
            if self.identity_file.exists():
                raise FedjuryError(
                    f"{self.folder} has keys but no membership.json; restore that from the backup, "
                    "or repeat the `fedjury init` or `fedjury join` that broke off"
                )
            raise FedjuryError(
                f"{self.folder} is no node's home; make one with `fedjury init` or `fedjury join`"
            )
        return load(self.membership_file, Membership)

    def identity(self) -> Identity:
        return load(self.identity_file, Identity)

    def config(self) -> Config:
        config = validated(self.config_file, read_toml(self.config_file), Config)
        try:
            config.check()
        except FedjuryError as error:
            raise FedjuryError(f"in {self.config_file}, {error}") from None
        return config

    def save_config(self, config: Config) -> None:
        files.write(self.config_file, [node_toml(config).encode()])

    def access(self) -> Access:
        return validated(self.access_file, read_toml(self.access_file), Access)

    def save_access(self, access: Access) -> None:
        files.write(self.access_file, [tomli_w.dumps(msgspec.structs.asdict(access)).encode()])

    def local_tensors(self, job: bytes) -> Path:
        """The folder in which the worker keeps its own part of a job's model."""
        return self.folder / "worker" / "local" / job.hex()

    def locate(self, reference: str) -> str:
        """Paths in node.toml are relative to the home."""
        return str(self.folder / os.path.expanduser(reference))

    def locate_code(self, reference: str) -> str:
        is_file = reference.endswith(".py") or ".py:" in reference
        return self.locate(reference) if is_file else reference

    def worker_setup(self) -> WorkerConfig:
        config = self.config()
        return WorkerConfig(
            member=self.membership().name,
            models=str(self.models),
            state=str(self.folder / "worker"),
            data={alias: self.locate(path) for alias, path in config.data.items()},
            salt=load(self.salt_file, Secret).secret,
            workloads={name: self.locate_code(code) for name, code in config.workloads.items()},
            threads=config.threads,
            device=config.device,
            min_patients=config.policy.min_patients,
        )

    def locked(self) -> AbstractContextManager[None]:
        """One process at a time runs a home: its daemon, or a command that stands in for it."""
        busy = f"another fedjury process is at work in {self.folder}; let it finish"
        return _lock(self.lock_file, busy)

    def sole_daemon(self) -> AbstractContextManager[None]:
        busy = f"a daemon is already running in {self.folder}; stop that one first"
        return _lock(self.folder / "daemon.lock", busy)


@contextmanager
def _lock(path: Path, busy: str) -> Iterator[None]:
    """Raises BusyError."""
    lock = FileLock(path, mode=0o600)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        raise BusyError(busy) from None
    try:
        yield
    finally:
        lock.release()


def save(path: Path, value: Value) -> None:
    """Write atomically, for this user's eyes alone."""
    files.write(path, [msgspec.json.format(msgspec.json.encode(value)), b"\n"])


def load(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(path.read_bytes(), type=kind)
    except (msgspec.DecodeError, ValueError, RecursionError) as error:
        raise FedjuryError(
            f"{path} is damaged or from a newer fedjury ({error}); restore it, or upgrade"
        ) from None
