"""Printing for the commands. What members and files supply is shown as text, never as markup."""

import json
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer

from fedjury.node.runtime.text import printable

if TYPE_CHECKING:
    from rich.console import Console

AsJson = Annotated[bool, typer.Option("--json", help="Write one JSON document to standard output.")]


def console(stderr: bool = False) -> "Console":
    from rich.console import Console  # Most commands print no table, and start sooner without.

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(line: str = "", *, stderr: bool = False) -> None:
    print(printable(line), file=sys.stderr if stderr else sys.stdout, flush=True)


def show_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box  # As in `console`.
    from rich.table import Table
    from rich.text import Text

    table = Table(title=Text(printable(title)), title_justify="left", box=box.SIMPLE_HEAD)
    for name in header:
        table.add_column(Text(printable(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    console().print(table)


def show_json(document: object) -> None:
    """Write plain data or values; bytes become hex."""
    plain: Any = msgspec.to_builtins(document, builtin_types=(bytes,))
    print(json.dumps(plain, indent=2, allow_nan=False, default=bytes.hex), flush=True)
