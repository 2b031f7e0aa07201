"""What a daemon and its worker process say to each other over their pipes."""

import base64
from typing import Literal

from fedjury.protocol.codec import Value, encode
from fedjury.roles.runtime.config import WorkerConfig


class Start(Value, frozen=True):
    setup: WorkerConfig
    adversary: str
    """A reference for `plugins.adversary`; empty at an honest site."""
    processes: int = 1


Stage = Literal["starting", "reading", "working"]


class Result(Value, frozen=True):
    answer: bytes = b""
    error: str = ""
    permanent: bool = False
    stage: Stage | None = None
    """If given, this is only news of the work, and the answer is still to come."""
    idle: bool = False
    progress: str = ""


MARK = b"fedjury:"


def frame(value: Value) -> bytes:
    """A line of text, since a launcher such as srun passes on lines, and may add its own."""
    return MARK + base64.b64encode(encode(value)) + b"\n"


def body(line: bytes) -> bytes | None:
    """None if the line is no whole frame."""
    _, marked, text = line.partition(MARK)
    return base64.b64decode(text) if marked and text.endswith(b"\n") else None
