"""What a node needs of a network, be it real or in memory."""

from collections.abc import Callable, Collection, Coroutine
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

from fedjury.protocol.ledger import Profile


class Link(Protocol):
    """Frames in both directions, to a peer that has proved its certificate."""

    process: str
    """The id that the peer gave itself, if it runs a home."""
    sent: int
    """Bytes, of which some may still be on their way."""
    received: int
    """Bytes, also of a frame that is not yet whole."""

    async def send(self, frame: bytes) -> None:
        """Raises ConnectionError."""

    async def receive(self) -> bytes:
        """Raises ConnectionError."""


Accept = Callable[[bytes, Link], Coroutine[Any, Any, None]]
"""Takes the caller's certificate. The link closes when this returns."""


class Transport(Protocol):
    def trust(self, certificates: Collection[bytes]) -> None:
        """From now on accept these callers, and no others."""

    def open(self, accept: Accept) -> AbstractAsyncContextManager[None]:
        """Listen, if this node listens at all, and make ready to dial."""

    def dial(self, profile: Profile) -> AbstractAsyncContextManager[Link]:
        """Raises ConnectionError."""
