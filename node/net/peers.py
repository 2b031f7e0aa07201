"""Keeps a link to each peer that matters, whichever side can dial."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from fedjury.node.clock import Clock, Pulse
from fedjury.node.journal import Journal, PeerError
from fedjury.node.net.link import Link, Transport
from fedjury.node.net.session import Gossip, Session
from fedjury.node.net.wire import AskLedger, Request
from fedjury.protocol.ledger import Profile

FIRST_REDIAL = 0.1
LONGEST_REDIAL = 2.0
MAX_LINKS_PER_PEER = 3
INVITEE_SECONDS = 120.0


@dataclass(frozen=True)
class Caller:
    kind: Literal["member", "invitee", "auditor"]
    name: str
    certificate: bytes


class Peers:
    def __init__(self, transport: Transport, clock: Clock, journal: Journal) -> None:
        self.changed = Pulse()
        self.gossip = Gossip()
        self.offline: dict[str, float] = {}
        """Wanted peers with no link, and when each was last heard."""
        self.reasons: dict[str, str] = {}
        """Why the last call to each of them failed."""
        self._transport = transport
        self._clock = clock
        self._journal = journal
        self._callers: dict[bytes, Caller] = {}
        self._members: dict[str, Caller] = {}
        self._wanted: dict[str, Profile] = {}
        self._sessions: dict[Caller, list[Session]] = {}

    def arrange(self, callers: Mapping[bytes, Caller], wanted: Mapping[str, Profile]) -> None:
        """Say who may call, by certificate, and whom to stay linked to. All others are cut off."""
        if callers != self._callers:
            self._transport.trust(callers.keys())
        self._callers, self._wanted = dict(callers), dict(wanted)
        self._members = {c.name: c for c in callers.values() if c.kind == "member"}
        for caller, sessions in self._sessions.items():
            # An invitee stays long enough to read the receipt for its joining.
            if caller.kind != "invitee" and callers.get(caller.certificate) != caller:
                for session in sessions:
                    session.end()
        now = self._clock.now()
        self.offline = {n: self.offline.get(n, now) for n in wanted if not self.is_linked(n)}
        self.changed.beat()

    def is_linked(self, name: str) -> bool:
        return name in self._members and self._members[name] in self._sessions

    async def ask(self, name: str, request: Request, seconds: float = 10) -> bytes:
        """Raises PeerError."""
        if not self.is_linked(name):
            raise PeerError(f"no link to {name} ({self.reasons.get(name, 'it has not called')})")
        try:
            return await self._sessions[self._members[name]][-1].ask(request, seconds)
        except PeerError as error:
            raise PeerError(f"{name}: {error}") from None

    async def ask_ledger(self, host: str, body: bytes) -> bytes:
        """The way to the embedded chain. Raises ConnectionError."""
        try:
            with suppress(TimeoutError):
                async with self._clock.timeout(LONGEST_REDIAL + 1):
                    await self.changed.until(partial(self.is_linked, host))
            return await self.ask(host, AskLedger(body), 40)
        except PeerError as error:
            raise ConnectionError(str(error)) from None

    async def run(self, answer: Callable[[Caller, Request], Awaitable[bytes]]) -> None:
        self._answer = answer
        dialling: dict[tuple[str, Profile], asyncio.Task[None]] = {}
        async with self._transport.open(self._accept), asyncio.TaskGroup() as owner:
            while True:
                wanted = self._wanted
                for name, profile in list(dialling):
                    if wanted.get(name) != profile:
                        dialling.pop((name, profile)).cancel()
                for name, profile in wanted.items():
                    if profile.endpoints and (name, profile) not in dialling:
                        dialling[name, profile] = owner.create_task(self._dial(name, profile))
                await self.changed.until(partial(self._wants_other_than, wanted))

    def _wants_other_than(self, wanted: dict[str, Profile]) -> bool:
        return self._wanted is not wanted

    async def _dial(self, name: str, profile: Profile) -> None:
        pause = FIRST_REDIAL
        while True:
            await self.changed.until(lambda: not self.is_linked(name))
            began = self._clock.now()
            try:
                async with self._transport.dial(profile) as link:
                    await self._serve(Caller("member", name, profile.certificate), link)
                self.reasons[name] = "the link was lost"
            except OSError as error:
                self.reasons[name] = str(error)
            lasted = self._clock.now() - began > LONGEST_REDIAL
            pause = FIRST_REDIAL if lasted else min(2 * pause, LONGEST_REDIAL)
            await self._clock.sleep(pause)

    async def _accept(self, certificate: bytes, link: Link) -> None:
        if caller := self._callers.get(certificate):
            await self._serve(caller, link)

    async def _serve(self, caller: Caller, link: Link) -> None:
        gossip = self.gossip if caller.kind == "member" else Gossip()
        session = Session(link, self._clock, self._journal, partial(self._answer, caller), gossip)
        sessions = self._sessions.setdefault(caller, [])
        sessions.append(session)
        for older in sessions[:-MAX_LINKS_PER_PEER]:
            older.end()
        if caller.kind == "invitee":
            self._clock.call_later(INVITEE_SECONDS, session.end)
        elif caller.kind == "member" and self.offline.pop(caller.name, None) is not None:
            self._journal.log.info("linked to %s", caller.name)
        self.changed.beat()
        try:
            await session.run()
        finally:
            sessions.remove(session)
            if not sessions:
                del self._sessions[caller]
            if caller.name in self._wanted and not self.is_linked(caller.name):
                self.offline.setdefault(caller.name, session.last_heard)
                self._journal.log.info("lost the link to %s", caller.name)
            self.changed.beat()
