"""Work that takes a while: a line that shows how far it is, and its interruption."""

import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import typer
from rich.text import Text

from fedjury.node.cli.output import console, say
from fedjury.node.runtime.tasks import run_until_stopped
from fedjury.node.runtime.text import printable
from fedjury.roles.progress import SECONDS

T = TypeVar("T")


def run_to_end(work: Coroutine[Any, Any, T], interrupted: str = "Interrupted.") -> T:
    """Interrupted work tidies up, and never looks as if it had succeeded."""
    result = run_until_stopped(work)
    if result is None:
        say(interrupted, stderr=True)
        raise typer.Exit(130)
    return result


@contextmanager
def progress_line() -> Iterator[Callable[[str], None]]:
    """On a terminal, one line that changes. Elsewhere a line for each stage, which is the text
    before the colon, and more of a stage that lasts.
    """
    stage, due = "", 0.0

    def log(line: str) -> None:
        nonlocal stage, due
        if line.partition(":")[0] != stage or time.monotonic() >= due:
            stage, due = line.partition(":")[0], time.monotonic() + SECONDS
            say(line, stderr=True)

    if not (screen := console(stderr=True)).is_terminal:
        yield log
        return
    with screen.status("") as status:
        yield lambda line: status.update(Text(printable(line)))
