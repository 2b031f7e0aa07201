"""What the client's back ends, for the embedded chain and for external networks, share."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import TypeVar

from fedjury.contracts.client.rpc import Rpc
from fedjury.contracts.database import StorageError
from fedjury.contracts.mirror import Mirror
from fedjury.contracts.wire import RpcError
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.ledger import Call

T = TypeVar("T")

OUTAGES = (ConnectionError, RpcError, StorageError)
"""What passes by itself or once an operator acts, and so is waited out.

Any other error is permanent: it stops the client, and `follow` and `send` raise it.
"""


def backoff() -> Iterator[float]:
    """Seconds between one attempt and the next."""
    pause = 0.05
    while True:
        yield pause
        pause = min(2 * pause, 1.0)


def describe(outage: Exception) -> str:
    if isinstance(outage, StorageError):
        return str(outage)
    return f"the ledger is unavailable: {str(outage) or type(outage).__name__}"


class Backend(ABC):
    def __init__(self, rpc: Rpc, mirror: Mirror, signer: Signer) -> None:
        self.rpc = rpc
        self.mirror = mirror
        self.domain = mirror.domain
        self.signer = signer
        self.read_trouble = ""
        self.write_trouble = ""
        self.failure: Exception | None = None
        """What has stopped this client for good."""
        self._changed = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    @abstractmethod
    async def catch_up(self) -> None:
        """Mirror all that the ledger has now."""

    @abstractmethod
    async def step(self) -> None:
        """Wait a while for news, and mirror it."""

    @abstractmethod
    async def send(self, call: Call, data: bytes) -> None:
        """As `Ledger.send`, with the call already encoded."""

    def tolerate(self, outage: Exception) -> str:
        """Describe an outage. Raises FedjuryError if waiting will not end it."""
        return describe(outage)

    async def in_mirror(self, function: Callable[..., T], *arguments: object) -> T:
        """Call a function on the mirror's thread, unless the client has stopped."""
        self.check()
        result = await self.mirror.run(function, *arguments)
        self.check()
        return result

    async def run(self) -> None:
        waits = backoff()
        try:
            while self.failure is None:
                try:
                    await self.step()
                    self.read_trouble, waits = "", backoff()
                except OUTAGES as outage:
                    self.read_trouble = self.tolerate(outage)
                    await asyncio.sleep(next(waits))
        except Exception as error:  # raised again in whoever sends or follows
            self.fail(error)

    def fail(self, failure: Exception) -> None:
        self.failure = self.failure or failure
        self.notify()

    def notify(self) -> None:
        """Wake `until`, from any thread."""
        self._loop.call_soon_threadsafe(self._wake)

    def _wake(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()

    def check(self) -> None:
        if self.failure:
            raise self.failure

    async def until(self, reached: Callable[[], object], timeout: float | None = None) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                self.check()
                while not reached():
                    await self._changed.wait()
                    self.check()
