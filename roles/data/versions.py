"""Data versions, and what a site keeps so that it can later prove what was in one."""

import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from fedjury.protocol.codec import Value, decode, digest, encode
from fedjury.protocol.crypto import merkle
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.job import WorkloadSpec
from fedjury.protocol.privacy.accounting import rough
from fedjury.protocol.work import DataVersion
from fedjury.roles.storage import files

VERSION_FORMAT = 1
PADDING = bytes(32)
"""Fills a private job's version up to a rough size. Salted, it looks like any example."""


class StoredVersion(Value, frozen=True):
    format: int
    version: DataVersion
    workload: WorkloadSpec
    """How the examples were read, the first time."""
    contents: bytes
    """Their hashes, end to end."""
    private: bool = False

    def hashes(self) -> list[bytes]:
        return [content for content in split_hashes(self.contents) if content != PADDING]


def split_hashes(contents: bytes) -> list[bytes]:
    return [contents[start : start + 32] for start in range(0, len(contents), 32)]


class Versions:
    def __init__(self, state: Path, salt: bytes, durable: bool = True) -> None:
        self._folder = state / "versions"
        self._secret = digest("data version", salt)
        self._durable = durable
        self.now = time.time

    def record(self, workload: WorkloadSpec, contents: bytes, private: bool = False) -> DataVersion:
        """Unchanged data keeps the time at which it was first read."""
        if private:
            contents += PADDING * (rough(len(contents) // 32) - len(contents) // 32)
        hashes = split_hashes(contents)
        root = merkle.Tree(self._salt(workload, private), hashes).root()
        path = self._folder / root.hex()
        with suppress(FileNotFoundError, InvalidError):  # A damaged file is written again.
            stored = decode(StoredVersion, path.read_bytes())
            if (
                (stored.format, stored.version.root, stored.version.examples)
                == (VERSION_FORMAT, root, len(hashes))
                and self._salt(stored.workload, stored.private) == self._salt(workload, private)
                and sorted(split_hashes(stored.contents)) == sorted(hashes)
            ):
                return stored.version
        version = DataVersion(root, len(hashes), int(self.now()))
        files.write(
            path,
            [encode(StoredVersion(VERSION_FORMAT, version, workload, contents, private))],
            self._durable,
        )
        return version

    def stored(self, root: bytes) -> StoredVersion:
        """Raises FedjuryError."""
        path = self._folder / root.hex()
        try:
            stored = decode(StoredVersion, path.read_bytes())
            if stored.format <= VERSION_FORMAT:
                return stored
        except FileNotFoundError:
            raise FedjuryError(
                f"data version {root.hex()[:12]} was not made at this site; ask its author"
            ) from None
        except InvalidError as error:
            raise FedjuryError(
                f"{path} is damaged or from a newer fedjury; restore it or upgrade"
            ) from error
        raise FedjuryError(f"{path} is from a newer fedjury; upgrade")

    def prove(self, root: bytes, content: bytes) -> merkle.Proof | None:
        """None if the example was not in that version. Raises FedjuryError."""
        stored = self.stored(root)
        salt = self._salt(stored.workload, stored.private)
        tree = merkle.Tree(salt, split_hashes(stored.contents))
        if tree.root() != root:
            raise FedjuryError(
                f"{self._folder / root.hex()} or this site's salt was altered; restore it"
            )
        return tree.prove(content)

    def changes(self, root: bytes, contents: Iterable[bytes]) -> tuple[int, int]:
        """How many of these examples are new since that version, and how many of its are gone."""
        then, now = Counter(self.stored(root).hashes()), Counter(contents)
        return (now - then).total(), (then - now).total()

    def _salt(self, workload: WorkloadSpec, private: bool) -> bytes:
        """Equal roots under two jobs' settings would tell that no patient is read differently."""
        return digest("private version", self._secret, workload) if private else self._secret
