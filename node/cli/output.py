"""Printing for the commands. What members and files supply is shown as text, never as markup."""

import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from fedjury.node.runtime.text import printable, to_json

if TYPE_CHECKING:
    from rich.console import Console  # See `console`.

AsJson = Annotated[bool, typer.Option("--json", help="Write one JSON document to standard output.")]


def console(stderr: bool = False) -> "Console":
    from rich.console import Console  # Most commands print no table, and start sooner without.

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(line: str = "", *, stderr: bool = False) -> None:
    print(printable(line), file=sys.stderr if stderr else sys.stdout, flush=True)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    # As in `console`, rich is slow to import.
    from rich import box
    from rich.table import Table
    from rich.text import Text

    table = Table(title=Text(printable(title)), title_justify="left", box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console().print(table)


def show_json(document: object) -> None:
    print(to_json(document), flush=True)


def answer(as_json: bool, document: object, *lines: str) -> None:
    """The document for a program, or else the lines for a person."""
    if as_json:
        show_json(document)
        return
    for line in lines:
        say(line)


def figure(value: float | None, form: str = ".3f") -> str:
    return "-" if value is None else format(value, form)
