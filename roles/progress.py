"""Long loops say how far they are. The lines stay at the site: in its log, or on its screen."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import TypeVar

T = TypeVar("T")

SECONDS = 10.0
"""Before a loop's first line, and between two."""

log = logging.getLogger("fedjury.progress")


def counted(items: Iterable[T], step: str) -> Iterator[T]:
    """The items. A line reads, for example, "`step` 3 of 20"."""
    total, due = (
        f" of {len(items):,}" if isinstance(items, Sized) else "",
        time.monotonic() + SECONDS,
    )
    for number, item in enumerate(items, 1):
        if (now := time.monotonic()) >= due:
            due = now + SECONDS
            log.info("%s %s%s", step, f"{number:,}", total)
        yield item


class _Handler(logging.Handler):
    def __init__(self, show: Callable[[str], None]) -> None:
        super().__init__()
        self._show = show

    def emit(self, record: logging.LogRecord) -> None:
        self._show(record.getMessage())


def send_to(show: Callable[[str], None]) -> None:
    """In place of the process's log."""
    log.setLevel(logging.INFO)
    log.handlers, log.propagate = [_Handler(show)], False
