"""What a daemon makes of its worker's progress: when to excuse the site, and when to replace it."""

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from fedjury.node.executors.frames import Stage
from fedjury.protocol.round.timeouts import SLOWEST, SLOWEST_AFTER_ABSENCE

ABANDONED_SECONDS = 5.0
"""Work that nobody wants any more has at least so long to finish."""
READING_SECONDS = 3600.0

_UNREADY = {
    "starting": "its worker has not started yet; behind a launcher it may be in a queue",
    "reading": "its worker is still reading the data",
}


@dataclass
class _Record:
    """Of one kind of request in one job."""

    usual: float = 0.0
    """Seconds, once it has been answered."""
    stalled: bool = False
    kills: int = 0
    """Since the last answer."""


class Watch:
    def __init__(self, now: Callable[[], float] = time.monotonic) -> None:
        self._now = now
        self._records: defaultdict[object, _Record] = defaultdict(_Record)
        self._stage: Stage = "starting"
        self._took: dict[Stage, float] = {}
        """What it last took to start and to read, which a new worker would need again."""
        self.asked(None)

    def started(self) -> None:
        self._stage = "starting"

    def asked(self, kind: object) -> None:
        self._record = self._records[kind]
        self._asked_at = self._stage_at = self._now()
        self._idle_at = self._abandoned_at = math.inf
        self._is_cold = False

    def heard(self, stage: Stage, idle: bool) -> None:
        now = self._now()
        if stage != self._stage:
            self._took[self._stage] = now - self._stage_at
            self._stage, self._stage_at, self._is_cold = stage, now, True
        self._idle_at = min(self._idle_at, now) if idle else math.inf

    def answered(self, failed: bool) -> None:
        record = self._record
        record.kills = 0
        if not failed:
            record.usual = max(self._now() - self._stage_at, record.usual / 2)
            record.stalled = False

    def abandoned(self) -> None:
        self._abandoned_at = self._now()

    def killed(self) -> None:
        self._record.kills += 1

    def hindrance(self, grace: float) -> str:
        """A worker that is getting ready has `grace`, like a site that restarts."""
        now, record = self._now(), self._record
        if self._stage != "working":
            is_late = record.stalled or now - self._asked_at > grace
            return _UNREADY[self._stage] if is_late else ""
        least, times = (0, SLOWEST_AFTER_ABSENCE) if record.stalled else (grace / 3, SLOWEST)
        worked = now - self._stage_at
        if now - self._idle_at > least and worked > SLOWEST_AFTER_ABSENCE * record.usual:
            record.stalled = True
            return "its workload seems to hang, since it neither answers nor computes"
        # After a start or a reload there are caches to fill, so the usual time says nothing.
        comparable = record.usual and (record.stalled or not self._is_cold)
        if comparable and worked > max(least, times * record.usual):
            record.stalled = True
            return "its workload seems to hang, since it takes far longer than before"
        if now - self._abandoned_at > grace:
            return "its worker is finishing earlier work"
        return ""

    def seconds_left(self) -> float:
        """Before abandoned work is killed.

        It gets as long as a new worker would need to get ready, and twice as long after each
        kill. So whatever ends at all is let end, and a place in a queue is never given up.
        """
        if self._stage == "starting":
            return math.inf
        ready = self._took.get("starting", 0) + self._took.get("reading", 0)
        allowed = max(READING_SECONDS if self._stage == "reading" else ABANDONED_SECONDS, ready)
        since = max(self._abandoned_at, self._stage_at)
        return since + allowed * 2.0**self._record.kills - self._now()
