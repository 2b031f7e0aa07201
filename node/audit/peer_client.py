"""Asking members for evidence: through the home's daemon, or over links of the audit's own."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from fedjury.node.admin.commands import Relay
from fedjury.node.admin.control import command
from fedjury.node.config.home import Home
from fedjury.node.config.identity import Identity
from fedjury.node.runtime.clock import Clock
from fedjury.node.runtime.diagnostics import Diagnostics, PeerError
from fedjury.node.runtime.tasks import running
from fedjury.node.transport.peers import Caller, Peers
from fedjury.node.transport.session import LOST
from fedjury.node.transport.wire import GetChunk, GetKey, GetMessages, Request
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Profile

LINK_SECONDS = 3.0
ANSWER_SECONDS = 30.0
RECONNECTIONS = 3
"""For one request, so that a link that drops now and then costs no evidence."""

EvidenceRequest = GetMessages | GetKey | GetChunk
Ask = Callable[[str, EvidenceRequest], Awaitable[bytes]]


class PeerClient:
    def __init__(self, ask: Ask, exchange: bytes) -> None:
        """`exchange` is the secret that unwraps the keys which members send."""
        self.exchange = exchange
        self._ask = ask
        self._timed_out: dict[str, str] = {}
        self._wasted: dict[str, float] = {}
        """By member, the seconds waited in vain since it last answered."""

    async def ask(self, member: str, request: EvidenceRequest) -> bytes:
        """A member that has been waited for too long is not asked again. Raises PeerError."""
        if member in self._timed_out:
            raise PeerError(self._timed_out[member])
        began, left = time.monotonic(), RECONNECTIONS
        while True:
            try:
                answer = await self._ask(member, request)
            except FedjuryError as error:
                if str(error).endswith(LOST) and (left := left - 1) >= 0:
                    continue
                waited = time.monotonic() - began
                was_refused = waited < LINK_SECONDS / 2
                self._wasted[member] = 0 if was_refused else self._wasted.get(member, 0) + waited
                if self._wasted[member] > ANSWER_SECONDS / 2:
                    self._timed_out[member] = str(error)
                raise PeerError(str(error)) from None
            self._wasted[member] = 0
            return answer


def through_daemon(home: Home) -> Ask:
    """A second link under the daemon's certificate would draw its peers' messages away from it."""
    return lambda member, request: command(home, Relay(member, request), bytes)


class DirectLinks:
    """Dials out and answers nothing. No link is made before something must be asked."""

    def __init__(self, stack: AsyncExitStack, identity: Identity, keys: Path, proxy: str) -> None:
        self.profiles: Mapping[str, Profile] = {}
        """Whom it may dial."""
        self._stack = stack
        self._identity = identity
        self._keys = keys
        self._proxy = proxy
        self._clock = Clock()
        self._peers: Peers | None = None
        self._dialled: dict[str, Profile] = {}

    async def ask(self, member: str, request: EvidenceRequest) -> bytes:
        """Raises PeerError."""
        return await (await self.reach(member)).ask(member, request, ANSWER_SECONDS)

    async def reach(self, member: str) -> Peers:
        """Give a member one fair chance to answer the call. Raises PeerError."""
        profile = self.profiles.get(member)
        if not (profile and profile.endpoints):
            raise PeerError(f"{member} has no open port, or is no longer a member")
        peers = self._peers = self._peers or await self._start()
        if self._dialled.get(member) != profile:
            self._dialled[member] = profile
            callers = (Caller("member", n, p.certificate) for n, p in self._dialled.items())
            peers.configure({caller.certificate: caller for caller in callers}, self._dialled)
            # A failed call wakes nobody, so look for its reason now and then.
            deadline = self._clock.now() + 4 * LINK_SECONDS
            while not (peers.is_linked(member) or member in peers.reasons):
                if self._clock.now() > deadline:
                    break
                await self._clock.wait(peers.changed.next, 0.05)
        elif not peers.is_linked(member) and peers.reasons.get(member) == LOST:
            with suppress(TimeoutError):
                async with self._clock.timeout(LINK_SECONDS):
                    await peers.changed.until(lambda: peers.is_linked(member))
        return peers

    async def _start(self) -> Peers:
        from fedjury.node.transport.sockets import Sockets  # aiohttp is slow to import.

        sockets = Sockets(self._identity, self._keys, proxy=self._proxy)
        peers = Peers(sockets, self._clock, Diagnostics("audit", self._clock))
        await self._stack.enter_async_context(running(peers.run(_refuse)))
        return peers


@asynccontextmanager
async def open_links(identity: Identity, keys: Path, proxy: str = "") -> AsyncIterator[DirectLinks]:
    """`keys` is a folder that only this user can read."""
    async with AsyncExitStack() as stack:
        yield DirectLinks(stack, identity, keys, proxy)


async def _refuse(caller: Caller, request: Request) -> bytes:
    raise PeerError("it is only collecting evidence")
