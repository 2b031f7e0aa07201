"""Telling the others that this site cannot take its turn, so that they do not wait for it."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from fedjury.node.runtime.clock import Clock, Timer
from fedjury.node.runtime.diagnostics import Diagnostics
from fedjury.protocol.errors import FedjuryError, PermanentError
from fedjury.protocol.messages import MAX_NOTICES, Absence, Duty
from fedjury.protocol.round.state import RoundState

LOOK_SECONDS = 1.0
_DOING = {"trainer": "train", "tester": "test"}


@dataclass(eq=False)
class Turn:
    """One of this site's duties in one round. It keeps trying, and a result still counts."""

    duty: Duty
    state: RoundState
    hindrance: Callable[[float], str]
    sign: Callable[[Absence], None]
    clock: Clock
    diagnostics: Diagnostics

    def __post_init__(self) -> None:
        self._failed_at = math.inf

    @contextmanager
    def attempt(self) -> Iterator[None]:
        context, began = self.state.context, self.clock.now()
        grace = context.job.grace
        timer: Timer

        def look() -> None:
            nonlocal timer
            if reason := self.hindrance(grace):
                doing = f"{_DOING[self.duty]} in round {context.round}"
                self.diagnostics.trouble(self, f"cannot {doing}: {reason}")
                self._say(absent=True)
            elif self._failed_at == math.inf or self.clock.now() - began > grace / 3:
                self.diagnostics.troubles.pop(self, None)
                self._say(absent=False)
            timer = self.clock.call_later(LOOK_SECONDS, look)

        look()
        try:
            yield
        except (FedjuryError, OSError) as error:
            # One failure may pass, as when a worker is replaced, unless the last round had it too.
            self._failed_at = min(self._failed_at, self.clock.now())
            lasting = self.clock.now() - self._failed_at > grace / 30
            again = self.state.site.name in context.start.absent
            if lasting or again or isinstance(error, PermanentError):
                self._say(absent=True)
            raise
        finally:
            timer.cancel()
            self.diagnostics.troubles.pop(self, None)

    def give_up(self) -> None:
        self._say(absent=True)

    def _say(self, absent: bool) -> None:
        said = self.state.notices(self.state.site.name, self.duty)
        if absent != bool(said % 2) and said < MAX_NOTICES:
            self.sign(Absence(self.duty, said + 1))
