"""What `fedjury doctor` says of one thing."""

from typing import Literal

from fedjury.protocol.codec import Value


class Check(Value, frozen=True, omit_defaults=False):
    subject: str
    state: Literal["ok", "warning", "failed"]
    detail: str
    """What was found and, unless all is well, what to do."""
    damaged: tuple[str, ...] = ()
    """Files that the other members can replace."""
