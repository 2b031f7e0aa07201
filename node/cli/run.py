"""`fedjury run`."""

from pathlib import Path
from typing import Annotated

import typer


def run(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="The node's home.")],
    as_json: Annotated[bool, typer.Option("--json", help="Log one JSON object a line.")] = False,
    adversary: Annotated[str, typer.Option(hidden=True)] = "",
    tied: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    """Run this site's daemon until it is stopped."""
    from fedjury.node.daemon import serve
    from fedjury.node.home import Home
    from fedjury.node.logs import log_to_stderr
    from fedjury.node.tasks import run_until_stopped

    log_to_stderr(as_json)
    run_until_stopped(serve(Home(folder), adversary), tied)
