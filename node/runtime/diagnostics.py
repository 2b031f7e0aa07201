"""A node's log, what currently stands in its way, and retrying until it no longer does."""

import logging
import math
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fedjury.node.runtime.clock import Clock
from fedjury.protocol.errors import FedjuryError, PermanentError

T = TypeVar("T")

FIRST_PAUSE = 0.02
LONGEST_PAUSE = 2.0
LONGEST_LOCAL_PAUSE = 10.0
QUIET_SECONDS = 10.0
"""A peer that is briefly behind or away is no news."""


class PeerError(FedjuryError):
    """A peer cannot be reached, or will not or cannot answer just now."""


class Diagnostics:
    def __init__(self, member: str, clock: Clock) -> None:
        self.log = logging.LoggerAdapter(logging.getLogger("fedjury"), {"member": member})
        self.troubles: dict[object, str] = {}
        self.bugs: deque[BaseException] = deque(maxlen=10)
        self._clock = clock

    def trouble(self, key: object, text: str) -> None:
        if self.troubles.get(key) != text:
            self.log.warning("%s", text)
        self.troubles[key] = text

    def bug(self, doing: str, error: BaseException) -> None:
        self.log.error("%s: a fault in fedjury or in a plug-in", doing, exc_info=error)
        self.bugs.append(error)

    async def retry(self, doing: str, attempt: Callable[[], Awaitable[T]]) -> T:
        """Try until it works, backing off. Meanwhile the reason shows in the node's status.

        After a PermanentError there is no further attempt, and the reason shows until the caller
        is cancelled. So a site that cannot train still witnesses, and a job can still be cancelled.
        """
        key, began, pause = object(), self._clock.now(), FIRST_PAUSE
        try:
            while True:
                try:
                    return await attempt()
                except PermanentError as error:
                    self.trouble(key, f"cannot {doing}, and has stopped trying: {error}")
                    pause = math.inf
                except (FedjuryError, OSError) as error:
                    local = not isinstance(error, PeerError)
                    if local or self._clock.now() - began > QUIET_SECONDS:
                        self.trouble(key, f"cannot {doing}: {explain(error)}")
                    pause = min(pause * 2, LONGEST_LOCAL_PAUSE if local else LONGEST_PAUSE)
                await self._clock.sleep(pause)
        finally:
            self.troubles.pop(key, None)


def explain(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror} ({error.filename})" if error.filename else error.strerror
    return str(error) or type(error).__name__
