"""The way to the embedded chain: straight to its host, or else through another member.

Blocks and calls are signed, so a relay can delay or refuse them, but not forge. Through one,
a site that was away learns the host's new address or keys, and works on while its own link is cut.
"""

import asyncio
import itertools
from functools import partial

from fedjury.node.runtime.clock import Clock
from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.runtime.tasks import task_group
from fedjury.node.transport.hedging import first_answer
from fedjury.node.transport.peers import Caller, Peers
from fedjury.node.transport.wire import AskLedger, Request

LEDGER_SECONDS = 40
DIRECT_SECONDS = 3.0
"""How long the host's link may be down before another way is tried."""
MAX_FORWARDED = 4
"""So that others' requests never crowd out this site's own on its link to the host."""


class LedgerRelay:
    """For a node that does not host the chain."""

    def __init__(self, peers: Peers, clock: Clock, host: str) -> None:
        self._peers = peers
        self._clock = clock
        self._host = host
        self._turns = itertools.count()
        self._forwarding = 0

    async def ask(self, body: bytes) -> bytes:
        """Raises ConnectionError."""
        peers, host, request = self._peers, self._host, AskLedger(body)
        now = self._clock.now()
        await peers.await_link(host, peers.offline.get(host, now) + DIRECT_SECONDS - now)
        try:
            if not peers.is_linked(host) and (reply := await self._ask_via_peers(request)):
                return reply
            return await peers.ask(host, request, LEDGER_SECONDS)
        except PeerError as error:
            raise ConnectionError(str(error)) from None

    async def forward(self, caller: Caller, request: Request) -> bytes | None:
        """Pass a member's request on to the host, if it is for the ledger. Raises PeerError."""
        if not (isinstance(request, AskLedger) and caller.kind == "member"):
            return None
        if self._forwarding >= MAX_FORWARDED:
            raise PeerError("it is busy")
        self._forwarding += 1
        try:
            return await self._peers.ask(self._host, request, LEDGER_SECONDS)
        finally:
            self._forwarding -= 1

    async def _ask_via_peers(self, request: AskLedger) -> bytes:
        """Give up as soon as the host's link is back: a relay might sit on the request."""
        peers = self._peers
        async with task_group() as owner:
            asking = owner.create_task(self._ask_others(request))
            back = owner.create_task(peers.changed.until(partial(peers.is_linked, self._host)))
            await asyncio.wait([asking, back], return_when=asyncio.FIRST_COMPLETED)
            asking.cancel()
            back.cancel()
        return b"" if asking.cancelled() else asking.result()

    async def _ask_others(self, request: AskLedger) -> bytes:
        others = [c for c in self._peers.links() if c.kind in ("member", "contact")]
        turn = next(self._turns) % max(1, len(others))
        chosen = (others[turn:] + others[:turn])[:3]
        asks = [partial(self._peers.ask_caller, o, request, LEDGER_SECONDS) for o in chosen]
        try:
            return await first_answer(self._clock, asks, LEDGER_SECONDS)
        except PeerError:  # The operator is told why the host itself is out of reach.
            return b""
