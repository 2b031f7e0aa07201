"""The parts of a node that its jobs work with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fedjury.node.clock import Clock, Pulse
from fedjury.node.identity import Identity
from fedjury.node.journal import Journal
from fedjury.node.net.peers import Peers
from fedjury.node.store import Store
from fedjury.node.worker.workshop import Workshop
from fedjury.protocol.ledger import Ledger
from fedjury.protocol.registry import Registry
from fedjury.roles.adversary import Adversary

if TYPE_CHECKING:
    from fedjury.node.driver.round import RoundDriver


@dataclass
class Context:
    name: str
    identity: Identity
    clock: Clock
    journal: Journal
    store: Store
    workshop: Workshop
    peers: Peers
    ledger: Ledger
    registry: Registry
    adversary: Adversary
    changed: Pulse = field(default_factory=Pulse)
    """Beats when the registry, a consent or a job's round has changed."""
    spare_bytes: int = 256 << 20
    """Room for peers' updates that this node need not keep."""
    round_driver: "Callable[..., RoundDriver] | None" = None
    """The simulator's, whose nodes share what follows from the ledger. By default the plain one."""

    async def flush(self) -> None:
        await self.clock.offload(self.store.flush)
