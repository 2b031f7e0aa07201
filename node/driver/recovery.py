"""Getting back what this site has signed, before it signs more.

No home can tell whether it was restored from a backup, and a second message for one slot is proof
against its author. So a node that starts asks each peer for its own messages, round after round,
until it has passed the round in which it found that peer. No peer can speak for another.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from fedjury.node.runtime.clock import Clock, Notifier
from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.runtime.tasks import task_group
from fedjury.node.transport.peers import Peers
from fedjury.node.transport.wire import GetOwnMessages, OwnMessages
from fedjury.protocol.codec import decode
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.messages import Message, SignedMessage, read, slot
from fedjury.protocol.round import validate
from fedjury.protocol.round.context import RoundContext
from fedjury.protocol.round.progress import Progress

PATIENCE_SECONDS = 3.0
"""For the rest, once enough have answered. A peer is dialled at least once in this long."""
RETRY_SECONDS = 0.5


@dataclass(eq=False)
class Recovery:
    """For one round."""

    name: str
    context: RoundContext
    progress: Progress
    peers: Peers
    clock: Clock
    changed: Notifier
    take: Callable[[SignedMessage[Message], str], None]
    reached: dict[str, int]
    """The round that each peer was in when it first answered. This outlasts the round."""

    def __post_init__(self) -> None:
        self._held: dict[str, dict[tuple[object, ...], bytes]] = {
            peer: {} for peer, round in self.reached.items() if round < self.context.round
        }
        """By peer, the id of this site's message that it has in each slot."""

    async def wait(self) -> None:
        """Until enough witnesses have answered for the round to go on, or it needs no more."""
        job_entry, members = self.context.job_entry, self.context.registry.members
        listens = bool(members[self.name].profile.endpoints)
        others = [
            site
            for site in (
                job_entry.roles if self.name in job_entry.witnesses else job_entry.witnesses
            )
            if site != self.name and (listens or members[site].profile.endpoints)
        ]
        if not (unheard := tuple(site for site in others if site not in self._held)):
            return
        self.progress.phase, self.progress.waiting_for = "reconnecting", unheard
        async with task_group() as owner:
            asking = [owner.create_task(self._ask(peer)) for peer in unheard]
            await self.changed.until(partial(self._has_enough, others))
            with suppress(TimeoutError):
                async with self.clock.timeout(PATIENCE_SECONDS):
                    await self.changed.until(partial(self._has_all, others))
            for task in asking:
                task.cancel()
        self.progress.phase, self.progress.waiting_for = "training", ()

    def _is_over(self) -> bool:
        job_entry = self.context.job_entry
        return job_entry.has_ended or job_entry.committed_rounds >= self.context.round

    def _has_enough(self, others: list[str]) -> bool:
        job_entry = self.context.job_entry
        witnesses = {site for site in others if job_entry.takes_part(site)} & {*job_entry.witnesses}
        needed = self.context.registry.quorum(job_entry) - (self.name in job_entry.witnesses)
        return self._is_over() or len(witnesses & self._held.keys()) >= min(needed, len(witnesses))

    def _has_all(self, others: list[str]) -> bool:
        now, offline = self.clock.now(), self.peers.offline
        awaited = (site for site in others if self.context.job_entry.takes_part(site))
        return self._is_over() or all(
            site in self._held or now - offline.get(site, now) > PATIENCE_SECONDS
            for site in awaited
        )

    async def contradicts(self, peer: str, signed: SignedMessage[Message]) -> bool:
        """Whether a peer that was away has another of this site's messages in that slot."""
        await self._ask(peer)
        return self._held[peer].get(slot(signed.message), signed.id) != signed.id

    async def _ask(self, peer: str) -> None:
        context = self.context
        while peer not in self._held:
            await self.peers.changed.until(partial(self.peers.is_linked, peer))
            try:
                request = GetOwnMessages(context.job_entry.id, context.round)
                answer = decode(OwnMessages, await self.peers.ask(peer, request))
            except (PeerError, InvalidError):
                await self.clock.sleep(RETRY_SECONDS)
                continue
            held = {}
            for envelope in (e for e in answer.envelopes if e.author == self.name):
                with suppress(InvalidError):
                    signed = read(context.registry.domain, envelope)
                    validate.check_message(context, signed)
                    held[slot(signed.message)] = signed.id
                    self.take(signed, peer)
            self._held[peer] = held
            self.reached.setdefault(peer, answer.round)
            if self.progress.phase == "reconnecting":
                self.progress.waiting_for = tuple(s for s in self.progress.waiting_for if s != peer)
            self.changed.notify()
