"""How long a node waits, by its own clock alone.

Waits scale with how long the majority took, so the same settings suit a round of two seconds and
one of two hours, and a minority can neither stretch them nor cut them below an honest site's time.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from fedjury.protocol.round.context import RoundContext

SLOWEST = 10
"""A site that is online may take this many times as long again as the majority did."""
SLOWEST_LINK = 2048
"""Bytes a second, as when 60 links share 1 Mbit/s. Bytes earn a transfer time at this rate."""
SLOWEST_AFTER_ABSENCE = 2
FRESH_CHANCE_EVERY = 4
"""In every such round an absence is forgotten, so that a slow site is not shut out for good."""


@dataclass(frozen=True)
class Transfer:
    """How many bytes of models have moved, and when the last did."""

    size: int
    at: float


@dataclass
class Tick:
    """The time of one step, and when the next is due if nothing else happens."""

    now: float
    offline: Mapping[str, float]
    """Members with no link, and when each was last heard."""
    transfers: Mapping[str, Transfer] = field(default_factory=dict)
    """In this round, by the member that they came from or went to."""
    downloads: Mapping[bytes, Transfer] = field(default_factory=dict)
    """In this round, by model."""
    wake: float = math.inf

    def reached(self, time: float) -> bool:
        if time > self.now:
            self.wake = min(self.wake, time)
        return time <= self.now


@dataclass
class QuorumWait:
    """For one message from each of several members."""

    began: float
    enough_at: float | None = None
    ended_at: float | None = None
    in_time: frozenset[str] = frozenset()
    """Those who were in when the wait ended. A witness lets nobody omit them."""
    missing: list[str] = field(default_factory=list)

    def review(
        self,
        tick: Tick,
        expected: Sequence[str],
        arrived: Collection[str],
        enough: int,
        deadline: Callable[[str, float, float], float],
    ) -> None:
        """`deadline` takes a member, when enough were in, and how long that took."""
        if self.ended_at is not None:
            return
        self.missing = [member for member in expected if member not in arrived]
        if len(expected) - len(self.missing) < enough:
            return
        if self.enough_at is None:
            self.enough_at = tick.now
        span = self.enough_at - self.began
        deadlines = (deadline(member, self.enough_at, span) for member in self.missing)
        if tick.reached(max(deadlines, default=tick.now)):
            self.ended_at, self.in_time = tick.now, frozenset(arrived)


class Timeouts:
    def __init__(self, context: RoundContext, tick: Tick) -> None:
        self._context = context
        self._tick = tick
        self._grace = context.job.grace

    def for_work(self, member: str, since: float, span: float) -> float:
        """The deadline for an update or a commitment."""
        context = self._context
        if member in context.start.absent and context.round % FRESH_CHANCE_EVERY:
            allowed = max(self._grace / 3, SLOWEST_AFTER_ABSENCE * span)
        else:
            allowed = max(4 * self._grace, SLOWEST * span * self._relative_size(member))
        deadline = max(since + allowed, self._for_transfer(member, since, allowed))
        return self._unless_dead(member, since, deadline, max(self._grace, span))

    def _for_transfer(self, member: str, since: float, allowed: float) -> float:
        """A member's time starts again while a model moves, if it is on pace to arrive."""
        if not (transfer := self._tick.transfers.get(member)):
            return since
        size = max(1, self._context.job.model_bytes)
        longest = min(SLOWEST * allowed, size / SLOWEST_LINK)
        return min(transfer.at + allowed, since + longest * min(1, transfer.size / size))

    def for_reveal(self, member: str, since: float, span: float) -> float:
        return self._unless_dead(member, since, since + self._grace, self._grace)

    def for_share(self, member: str, since: float, span: float) -> float:
        """For a panel's work. It is short, since giving up on that only costs this site bytes."""
        deadline = since + self._grace / 3 + span
        return self._unless_dead(member, since, deadline, min(3, self._grace / 10))

    def turns_reached(
        self, queue: Sequence[str], faulty: Collection[str], due: float, began: float
    ) -> int:
        """How many of the queue may by now do an aggregator's duty that fell due at `due`."""
        allowed = self._grace / 3 + (due - began) / 4
        for count, aggregator in enumerate(queue, start=1):
            if aggregator not in faulty:
                due = self._unless_dead(aggregator, due, due + allowed, min(3, self._grace / 10))
            if not self._tick.reached(due):
                return count
        return len(queue)

    def _unless_dead(self, member: str, since: float, deadline: float, return_time: float) -> float:
        last_heard = self._tick.offline.get(member, math.inf)
        return min(deadline, max(since, last_heard + return_time))

    def _relative_size(self, member: str) -> float:
        """A site that the members know to be large gets longer in proportion."""
        sizes = {s.member: s.train_size for s in self._context.job.roster if s.train_size}
        if member not in sizes:
            return 1
        return max(1, sizes[member] / sorted(sizes.values())[(len(sizes) - 1) // 2])
