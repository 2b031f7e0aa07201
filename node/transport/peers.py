"""Keeps a link to each peer that matters, whichever side can dial."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from fedjury.node.runtime.clock import Clock, Notifier
from fedjury.node.runtime.diagnostics import Diagnostics, PeerError
from fedjury.node.runtime.tasks import task_group
from fedjury.node.transport.copies import Process
from fedjury.node.transport.link import Link, Transport
from fedjury.node.transport.session import HEARTBEAT_SECONDS, LOST, Gossip, Session
from fedjury.node.transport.wire import AskLedger, CopyRuns, LinkRequest, ProveRunning, Request
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Profile

FIRST_REDIAL = 0.1
LONGEST_REDIAL = 2.0
MAX_LINKS_PER_PEER = 3
DRAIN_SECONDS = 2.0
"""A caller that the registry has dropped may read the ledger so long, to learn why."""


@dataclass(frozen=True)
class Caller:
    kind: Literal["member", "invitee", "auditor", "contact"]
    """A contact is known only from a card that the operator gave. It may only use the ledger."""
    name: str
    certificate: bytes


Answer = Callable[[Caller, Request], Awaitable[bytes]]


class Peers:
    def __init__(
        self,
        transport: Transport,
        clock: Clock,
        diagnostics: Diagnostics,
        process: Process | None = None,
    ) -> None:
        """`process` is the one that the transport names, if this node runs a home."""
        self._process = process
        self._told_by = ""
        """Who proved that a copy of this home was running first."""
        self.changed = Notifier()
        self.gossip = Gossip()
        self.filter_request: Callable[[Caller, Request], Awaitable[bytes | None]] | None = None
        """Sees each request first, and may answer it or raise PeerError."""
        self.offline: dict[str, float] = {}
        """Wanted peers with no link, and when each was last heard."""
        self.reasons: dict[str, str] = {}
        """Why the last call to each of them failed."""
        self.links_made: Counter[str] = Counter()
        """By member. A new link may mean that it has restarted."""
        self._transport = transport
        self._clock = clock
        self._diagnostics = diagnostics
        self._configured: tuple[Mapping[bytes, Caller], Mapping[str, Profile]] = ({}, {})
        self._contacts: dict[Caller, Profile] = {}
        self._callers: dict[bytes, Caller] = {}
        self._members: dict[str, Caller] = {}
        self._wanted: dict[Caller, Profile] = {}
        self._sessions: dict[Caller, list[Session]] = {}

    def configure(self, callers: Mapping[bytes, Caller], wanted: Mapping[str, Profile]) -> None:
        """Say who may call, by certificate, and whom to stay linked to. All others are cut off."""
        self._configured = (dict(callers), dict(wanted))
        trusted = {contact.certificate: contact for contact in self._contacts} | dict(callers)
        if trusted != self._callers:
            self._transport.trust(trusted.keys())
        self._callers = trusted
        self._members = {c.name: c for c in callers.values() if c.kind == "member"}
        members = {Caller("member", name, p.certificate): p for name, p in wanted.items()}
        self._wanted = members | self._contacts
        for caller, sessions in self._sessions.items():
            if not self._is_trusted(caller):
                for session in sessions:
                    self._clock.call_later(DRAIN_SECONDS, session.end)
        now = self._clock.now()
        self.offline = {n: self.offline.get(n, now) for n in wanted if not self.is_linked(n)}
        self.changed.notify()

    @contextmanager
    def meeting(self, name: str, profile: Profile) -> Iterator[Caller]:
        """For the length of the block, call this site and take its calls as a contact's."""
        contact = Caller("contact", f"{name}'s card", profile.certificate)
        self._contacts[contact] = profile
        self.configure(*self._configured)
        try:
            yield contact
        finally:
            self._contacts.pop(contact, None)
            self.configure(*self._configured)

    def is_linked(self, name: str) -> bool:
        return name in self._members and self._members[name] in self._sessions

    def links(self) -> list[Caller]:
        """All that are linked, with those that are taking their leave."""
        return list(self._sessions)

    def why_offline(self, name: str) -> str:
        return self.reasons.get(name, "it has not called")

    async def ask(self, name: str, request: Request, seconds: float = 10) -> bytes:
        """Ask a member. Raises PeerError."""
        if not self.is_linked(name):
            raise PeerError(f"no link to {name} ({self.why_offline(name)})")
        return await self.ask_caller(self._members[name], request, seconds)

    async def ask_caller(self, caller: Caller, request: Request, seconds: float) -> bytes:
        """Raises PeerError."""
        try:
            if caller not in self._sessions:
                raise PeerError(LOST)
            # The newest link to the member's node, rather than to an audit under its certificate.
            session = max(reversed(self._sessions[caller]), key=lambda s: bool(s.link.process))
            return await session.ask(request, seconds)
        except PeerError as error:
            raise PeerError(f"{caller.name}: {error}") from None

    async def await_link(self, name: str, seconds: float = LONGEST_REDIAL + 1) -> None:
        """Return when there is a link to the member, or the time is up."""
        with suppress(TimeoutError):
            async with self._clock.timeout(seconds):
                await self.changed.until(partial(self.is_linked, name))

    async def run(self, answer: Answer) -> None:
        """Raises FedjuryError if a copy of this home was running first."""
        self._handler = answer
        dialling: dict[tuple[Caller, Profile], asyncio.Task[None]] = {}
        async with self._transport.open(self._accept), asyncio.TaskGroup() as owner:
            while not self._told_by:
                wanted = self._wanted
                for peer, profile in list(dialling):
                    if wanted.get(peer) != profile:
                        grace = DRAIN_SECONDS if peer in self._sessions else 0
                        self._clock.call_later(grace, dialling.pop((peer, profile)).cancel)
                for peer, profile in wanted.items():
                    if profile.endpoints and (peer, profile) not in dialling:
                        dialling[peer, profile] = owner.create_task(self._dial(peer, profile))
                await self.changed.until(partial(self._wants_other_than, wanted))
            raise FedjuryError(
                f"another process with this site's keys was running first, as {self._told_by} has "
                "proved, so this one stops. Run only one copy of a home, and to move a site, stop "
                "it before you copy it. If you know of no copy, the keys are stolen: replace them"
            )

    def _wants_other_than(self, wanted: dict[Caller, Profile]) -> bool:
        return self._wanted is not wanted or bool(self._told_by)

    def _is_trusted(self, caller: Caller) -> bool:
        return self._callers.get(caller.certificate) == caller or caller in self._contacts

    async def _dial(self, peer: Caller, profile: Profile) -> None:
        pause = FIRST_REDIAL
        while True:
            await self.changed.until(lambda: peer not in self._sessions)
            if self._wanted.get(peer) != profile:
                return
            began = self._clock.now()
            try:
                async with self._transport.dial(profile) as link:
                    await self._serve(peer, link)
            except OSError as error:
                self.reasons[peer.name] = str(error)
            lasted = self._clock.now() - began > LONGEST_REDIAL
            pause = FIRST_REDIAL if lasted else min(2 * pause, LONGEST_REDIAL)
            await self._clock.sleep(pause)

    async def _accept(self, certificate: bytes, link: Link) -> None:
        if caller := self._callers.get(certificate):
            await self._serve(caller, link)

    def _answer_about_copy(self, caller: Caller, request: ProveRunning | CopyRuns) -> bytes:
        if not self._process:
            raise PeerError("it runs no home")
        if isinstance(request, ProveRunning):
            return self._process.prove(request.process)
        if self._process.came_second(request.proof):
            self._told_by = caller.name
            self.changed.notify()
        else:
            self._diagnostics.log.warning("%s has turned away a copy of this home", caller.name)
        return b""

    async def _answer(self, caller: Caller, admitted: asyncio.Event, request: LinkRequest) -> bytes:
        if isinstance(request, ProveRunning | CopyRuns):
            return self._answer_about_copy(caller, request)
        if not admitted.is_set():
            raise PeerError("it has a link to another process with this site's keys")
        entitled = caller.kind in ("member", "auditor") and self._is_trusted(caller)
        if not (entitled or isinstance(request, AskLedger)):
            raise PeerError("it does not know this site as a member")
        filtered = await self.filter_request(caller, request) if self.filter_request else None
        return await self._handler(caller, request) if filtered is None else filtered

    async def _serve(self, caller: Caller, link: Link) -> None:
        admitted = asyncio.Event()
        answer = partial(self._answer, caller, admitted)
        session = Session(caller.name, link, self._clock, self._diagnostics, answer, Gossip())
        try:
            async with task_group() as owner:
                admitting = owner.create_task(self._admit(caller, session, admitted))
                await session.run()
                admitting.cancel()
        finally:
            if admitted.is_set():
                self._remove(caller, session)

    def _rival(self, caller: Caller, session: Session) -> Session | None:
        """A link to another process with the same keys: a copy, or one that has just died."""
        process = session.link.process
        others = (s for s in self._sessions.get(caller, ()) if s.link.process not in ("", process))
        return next(others, None) if process else None

    async def _admit(self, caller: Caller, session: Session, admitted: asyncio.Event) -> None:
        while rival := self._rival(caller, session):
            with suppress(PeerError):
                of_rival = await rival.ask(ProveRunning(session.link.process), 10)
                of_newcomer = await session.ask(ProveRunning(rival.link.process), 10)
                await rival.ask(CopyRuns(of_newcomer), 10)
                await session.ask(CopyRuns(of_rival), 10)
            with suppress(TimeoutError):
                async with self._clock.timeout(HEARTBEAT_SECONDS):
                    await self.changed.until(lambda: not self._rival(caller, session))
        admitted.set()
        is_member, name = caller.kind == "member", caller.name
        sessions = self._sessions.setdefault(caller, [])
        sessions.append(session)
        if is_member:
            session.gossip = self.gossip
            self.links_made[name] += 1
        for older in sessions[:-MAX_LINKS_PER_PEER]:
            older.end()
        if not self._is_trusted(caller):  # It was dropped while this node was dialling it.
            session.end()
        elif is_member and self.offline.pop(name, None) is not None:
            self._diagnostics.log.info("linked to %s", name)
        self.changed.notify()

    def _remove(self, caller: Caller, session: Session) -> None:
        name = caller.name
        self._sessions[caller].remove(session)
        if not self._sessions[caller]:
            del self._sessions[caller]
        if caller.kind == "member" and caller in self._wanted and not self.is_linked(name):
            self.offline.setdefault(name, session.last_heard)
            self.reasons[name] = LOST
            self._diagnostics.log.info("lost the link to %s", name)
        self.changed.notify()
