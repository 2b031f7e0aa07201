"""What a move needs of the place where a site keeps its ledgers: a home, or the harness."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol

from fedjury.node.succession.messages import GetBlocks, Pledge, Question
from fedjury.protocol.ledger import Entry
from fedjury.protocol.succession import Move, Statement

Ask = Callable[[Question], Awaitable[bytes]]


class Ledgers(Protocol):
    """A site's means to leave one ledger for the next. Each method raises FedjuryError."""

    moves: tuple[Move, ...]
    pledge: Pledge

    def save(self, pledge: Pledge) -> None:
        """It waits for the disk."""

    def blocks(self, request: GetBlocks) -> bytes: ...

    async def branch(self, ask: Ask) -> list[Entry]:
        """A peer's copy of the embedded chain, with every block checked."""

    async def set_up(self, entries: Sequence[Entry], external: bool) -> list[Entry]:
        """Make a successor, and return what it inherits."""

    async def check(self, statement: Statement, inherited: Sequence[Entry]) -> None: ...

    async def adopt(self, move: Move, inherited: Sequence[Entry]) -> None:
        """Have the node's next start be on the successor."""
