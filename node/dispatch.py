"""Has a command carried out in a home, whether or not its daemon runs."""

import asyncio
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TypeVar

from fedjury.node.admin.commands import Command
from fedjury.node.admin.control import NotRunningError, command
from fedjury.node.config.home import BusyError, Home
from fedjury.protocol.errors import FedjuryError

T = TypeVar("T")

STARTING_SECONDS = 60
"""How long the home may be held by a daemon that is starting, or by another command."""


async def execute_in(home: Home, request: Command, kind: type[T]) -> T:
    """Ask the daemon, or stand in for it if it is stopped. Raises FedjuryError."""
    home.membership()
    deadline = time.monotonic() + STARTING_SECONDS
    with ExitStack() as stack:
        while True:
            with suppress(NotRunningError):
                return await command(home, request, kind)
            with suppress(BusyError):
                stack.enter_context(home.locked())
                break
            if time.monotonic() > deadline:
                raise FedjuryError(
                    f"a fedjury process holds {home.folder} and does not answer; restart it"
                )
            await asyncio.sleep(0.1)  # A file lock gives no signal when it is released.
        from fedjury.node import daemon  # Slow to import, and a daemon usually runs.

        answer = await daemon.execute_offline(home, request)
    assert isinstance(answer, kind)
    return answer


def ask(folder: Path, request: Command, kind: type[T]) -> T:
    """`execute_in`, for the command line."""
    return asyncio.run(execute_in(Home(folder), request, kind))
