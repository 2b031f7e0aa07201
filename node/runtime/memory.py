"""Sparing a process work that its collector and its allocator would do for nothing."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """For large imports. What they make stays, and searching it takes a sixth of their time."""
    modules = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > modules:
            gc.freeze()
        gc.enable()


def keep_freed_memory() -> None:
    """glibc keeps twice the largest block that was ever freed, and hands the rest to the system.

    Having it back for each chunk of a model would double the cost of a transfer.
    """
    bytes(8 * 2**20)
