"""The parts of a node that its jobs work with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from fedjury.node.config.identity import Identity
from fedjury.node.driver.compute import Compute
from fedjury.node.runtime.clock import Clock, Notifier
from fedjury.node.runtime.diagnostics import Diagnostics
from fedjury.node.store.database import Store
from fedjury.node.transport.peers import Peers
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
    diagnostics: Diagnostics
    store: Store
    compute: Compute
    peers: Peers
    ledger: Ledger
    registry: Registry
    adversary: Adversary
    changed: Notifier = field(default_factory=Notifier)
    """Beats when the registry, a consent or a job's round has changed."""
    spare_bytes: int = 256 << 20
    """Room for peers' updates that this node need not keep."""
    round_driver: "Callable[..., RoundDriver] | None" = None
    """The simulator's, whose nodes share what follows from the ledger. By default the plain one."""

    async def flush(self) -> None:
        await self.clock.offload(self.store.flush)
