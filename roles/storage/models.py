"""A site's models: files named by their BLAKE3 hash, shared by the daemon and its worker."""

import errno
import time
from collections.abc import Iterator
from io import FileIO
from pathlib import Path

import numpy as np
from blake3 import blake3

from fedjury.protocol import tensors
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.tensors import Array, Model, Tensor
from fedjury.roles.storage import files

Hasher = blake3
"""A site hashes every update and global model, and SHA-256 would take five times as long."""

TRUSTED_SECONDS = 30.0
TRUSTED_BYTES = 10**7
"""A file that shows no change is not hashed again for that long, and a second for these bytes."""
MAX_TRUSTED = 4096
_trusted: dict[Path, tuple[object, float]] = {}
"""For the whole process, in which many stores may share a folder."""


def _version(path: Path) -> tuple[int, ...]:
    status = path.stat()
    return status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns


def _trust(path: Path, version: tuple[int, ...]) -> None:
    if len(_trusted) >= MAX_TRUSTED:
        _trusted.clear()
    _trusted[path] = version, time.monotonic() + TRUSTED_SECONDS + version[0] / TRUSTED_BYTES


def hash_file(path: Path) -> Hasher:
    hasher = Hasher()
    with path.open("rb") as file:
        while chunk := file.read(2**18):
            hasher.update(chunk)
    return hasher


class ModelFile:
    """Reads piecewise and holds nothing open, so neither memory nor descriptors add up.

    Raises InvalidError if the file is no model.
    """

    def __init__(self, path: Path) -> None:
        self._path = str(path)
        with path.open("rb") as file:
            prefix = file.read(8)
            self.layout = tensors.parse_header(prefix + file.read(tensors.header_bytes(prefix) - 8))
        size = path.stat().st_size
        if size != self.layout.file_bytes:
            raise InvalidError(f"it has {size} bytes instead of {self.layout.file_bytes}")

    def read(self, tensor: Tensor, start: int, stop: int) -> Array:
        values = np.empty(stop - start, tensors.STORAGE[tensor.dtype])
        offset = len(self.layout.header) + self.layout.spans[tensor.name][0]
        with FileIO(self._path) as file:
            file.seek(offset + start * values.itemsize)
            if file.readinto(values.data) != values.nbytes:
                raise FedjuryError(f"{self._path} was cut short while in use; check the disk")
        return values


def digest_of(model: Model) -> bytes:
    """The name that a model would have in a store."""
    hasher = Hasher()
    for chunk in tensors.serialise(model):
        hasher.update(chunk)
    return hasher.digest()


class ModelStore:
    def __init__(self, folder: Path, durable: bool = True) -> None:
        self.folder = folder
        self._durable = durable
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)

    def path(self, digest: bytes) -> Path:
        return self.folder / f"{digest.hex()}.safetensors"

    def has(self, digest: bytes) -> bool:
        return self.path(digest).is_file()

    def is_trusted(self, digest: bytes) -> bool:
        """Whether it was found sound of late, and shows no change. This reads none of it."""
        version, until = _trusted.get(path := self.path(digest), (None, 0))
        try:
            return time.monotonic() < until and version == _version(path)
        except OSError:
            return False

    def distrust(self, digest: bytes) -> None:
        _trusted.pop(self.path(digest), None)

    def is_sound(self, digest: bytes) -> bool:
        """Whether it is here, and has its hash."""
        if self.is_trusted(digest):
            return True
        try:
            version = _version(path := self.path(digest))
            if is_sound := hash_file(path).digest() == digest:
                _trust(path, version)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EIO):
                raise
            return False
        return is_sound

    def adopt(self, temp_file: Path, digest: bytes) -> None:
        """Move in a file, from the same file system, whose hash the caller has verified."""
        files.move(temp_file, path := self.path(digest), self._durable)
        _trust(path, _version(path))

    def put(self, model: Model) -> bytes:
        """Store a model and return its hash. Raises FedjuryError if the disk is full."""
        hasher = Hasher()

        def hashed() -> Iterator[bytes | memoryview]:
            for chunk in tensors.serialise(model):
                hasher.update(chunk)
                yield chunk

        with files.spooled(self.folder, hashed()) as temporary:
            self.adopt(temporary, hasher.digest())
        return hasher.digest()

    def open(self, digest: bytes) -> ModelFile:
        """Raises FedjuryError if the model is absent or damaged, and InvalidError if malformed."""
        if not self.is_sound(digest) and self.has(digest):
            raise FedjuryError(
                f"{self.path(digest)} is damaged, since it does not have its hash; check the disk"
            )
        try:
            return ModelFile(self.path(digest))
        except FileNotFoundError:
            raise FedjuryError(
                f"model {digest.hex()[:12]} is not in {self.folder}, having been purged or lost; "
                "copy it from another member"
            ) from None

    def set_aside(self, digest: bytes) -> None:
        """For a file that is kept but seldom read, so that the cache does not grow by the round."""
        if self._durable:  # Else it would first have to be written out.
            files.uncache(self.path(digest))

    def sweep(self) -> None:
        """Remove what a crash left half written. Call it only while nothing is writing."""
        for path in self.folder.glob(f"*{files.PARTIAL}"):
            path.unlink()
