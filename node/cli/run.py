"""`fedjury run`."""

import logging
from typing import Annotated

import typer

from fedjury.node.cli.options import Folder
from fedjury.node.config.home import Home
from fedjury.node.daemon import serve
from fedjury.node.runtime.diagnostics import explain
from fedjury.node.runtime.logs import log_to_stderr
from fedjury.node.runtime.memory import keep_freed_memory
from fedjury.node.runtime.tasks import run_until_stopped
from fedjury.protocol.errors import FedjuryError


def run(
    folder: Folder,
    as_json: Annotated[bool, typer.Option("--json", help="Log one JSON object a line.")] = False,
    chain_is_whole: Annotated[
        bool,
        typer.Option(
            "--chain-is-whole",
            help="At the ledger's host, vouch that no backup or snapshot was put back.",
        ),
    ] = False,
    adversary: Annotated[str, typer.Option(hidden=True)] = "",
    tied: Annotated[bool, typer.Option(hidden=True)] = False,
) -> None:
    log_to_stderr(as_json)
    keep_freed_memory()
    try:
        run_until_stopped(serve(Home(folder), adversary, chain_is_whole), tied)
    except (FedjuryError, OSError) as error:
        if not as_json:
            raise
        logging.getLogger("fedjury").error("%s", explain(error))
        raise typer.Exit(1) from None
