"""A command's use of the ledger. A daemon waits out an outage; a person is told of it."""

import time
from collections.abc import Awaitable, Callable
from typing import NoReturn, Protocol, TypeVar, runtime_checkable

from fedjury.contracts.mirror import Mirror
from fedjury.contracts.wire import OutageError
from fedjury.node.driver.departure import has_left
from fedjury.node.driver.node import Node
from fedjury.node.runtime.clock import Clock
from fedjury.node.runtime.tasks import running
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Call, Ledger
from fedjury.protocol.registry import Registry

T = TypeVar("T")

OUTAGE_SECONDS = 12
"""How long a command bears with a ledger that is out of reach."""
LONGEST_SECONDS = 300


@runtime_checkable
class Mirrored(Protocol):
    """A ledger that is elsewhere, so that this node's copy can be behind."""

    mirror: Mirror

    async def sync(self) -> None: ...


async def with_outage_timeout(ledger: Ledger, clock: Clock, work: Awaitable[T], remedy: str) -> T:
    """Raises FedjuryError if the ledger stays out of reach, or does not get the work done."""
    async with running(fail_on_outage(ledger, clock, remedy)):
        return await work


async def fail_on_outage(ledger: Ledger, clock: Clock, remedy: str) -> NoReturn:
    outage = 0
    for _ in range(LONGEST_SECONDS):
        await clock.sleep(1)
        outage = outage + 1 if ledger.trouble else 0
        if outage >= OUTAGE_SECONDS:
            raise FedjuryError(f"{ledger.trouble}; {remedy}")
    raise FedjuryError(f"the ledger has not answered in {LONGEST_SECONDS} s; {remedy}")


async def sync(ledger: Mirrored, clock: Clock) -> None:
    """Try until it works."""
    while True:
        try:
            return await ledger.sync()
        except OutageError:  # The client's own attempts keep its `trouble` up to date.
            await clock.sleep(0.5)


def mirror_is_read(ledger: Mirrored, registry: Registry) -> Callable[[], bool]:
    """A condition: the registry shows all that the mirror has at this moment."""
    count = ledger.mirror.count
    return lambda: registry.position >= count


class LedgerCalls:
    def __init__(self, node: Node) -> None:
        self._node = node

    async def catch_up(self) -> None:
        """Have the registry show all that the ledger has now. Raises FedjuryError."""
        node = self._node
        self._check()
        if isinstance(node.ledger, Mirrored):
            remedy = "nothing was sent, so try again when it is back"
            await self._bounded(sync(node.ledger, node.clock), remedy)
            await self.until(mirror_is_read(node.ledger, node.registry))
        self._check()

    def now(self) -> float:
        """The ledger's time never goes back, so it may be ahead of this site's clock."""
        ledger = self._node.ledger
        if isinstance(ledger, Mirrored) and ledger.mirror.count:
            return max(time.time(), ledger.mirror.entries(ledger.mirror.count - 1)[0].time)
        return time.time()

    async def send(self, call: Call) -> None:
        """Raises FedjuryError."""
        remedy = "the call may still land, so look at `fedjury status` before you repeat it"
        ledger = self._node.ledger
        await self._bounded(ledger.send(call), remedy)
        if isinstance(ledger, Mirrored):
            await self.until(mirror_is_read(ledger, self._node.registry))

    async def until(self, condition: Callable[[], object], remedy: str = "try again") -> None:
        """Wait for the registry to show something. Raises FedjuryError."""
        await self._bounded(self._node.until(condition), remedy)

    async def _bounded(self, work: Awaitable[None], remedy: str) -> None:
        await with_outage_timeout(self._node.ledger, self._node.clock, work, remedy)

    def _check(self) -> None:
        name, registry = self._node.name, self._node.registry
        if self._node.halted or self._node.paused:
            raise FedjuryError(self._node.paused or self._node.halted)
        if has_left(self._node.store):
            raise FedjuryError("this site has left the federation; ask for a new invitation")
        if registry.is_removed(name):
            raise FedjuryError(f"the members have removed {name}; ask for a new invitation")
