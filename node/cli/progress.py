"""Work that takes a while: a line that shows how far it is, and its interruption."""

from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import typer
from rich.text import Text

from fedjury.node.cli.output import console, say
from fedjury.node.runtime.tasks import run_until_stopped
from fedjury.node.runtime.text import printable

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
    """One line that changes, on a terminal only."""
    with console(stderr=True).status("") as status:
        yield lambda line: status.update(Text(printable(line)))
