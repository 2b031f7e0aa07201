"""What a daemon and its worker process say to each other over their pipes."""

from fedjury.protocol.codec import Value, encode
from fedjury.roles.runtime.config import WorkerConfig


class Start(Value, frozen=True):
    setup: WorkerConfig
    adversary: str
    """A reference for `plugins.adversary`; empty at an honest site."""


class Result(Value, frozen=True):
    answer: bytes = b""
    error: str = ""
    permanent: bool = False


def frame(value: Value) -> bytes:
    body = encode(value)
    return len(body).to_bytes(4) + body
