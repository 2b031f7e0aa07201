"""`fedjury move`."""

import asyncio
import time
from typing import Annotated

import typer

from fedjury.node.admin.commands import MoveFederation, Moving
from fedjury.node.admin.status import read_status
from fedjury.node.cli.options import Folder, LedgerUrl, ledger_access
from fedjury.node.cli.output import AsJson, answer
from fedjury.node.config.home import Home
from fedjury.node.dispatch import ask
from fedjury.protocol.errors import FedjuryError

WAITING_SECONDS = 8
"""The daemon goes on afterwards, so the command need not outlast the other operators."""


def move(
    folder: Folder,
    to: Annotated[
        str,
        typer.Option(
            metavar="NAME",
            help="The member who will host the ledger or, with --ledger, deploy the registry.",
        ),
    ] = "",
    ledger: LedgerUrl = "",
    abandon: Annotated[
        bool, typer.Option("--abandon", help="Agree even if rounds that this site has are lost.")
    ] = False,
    cancel: Annotated[
        bool, typer.Option("--cancel", help="Take this site's agreement back, if it is unsigned.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    if bool(to) == cancel:
        raise FedjuryError("name the member who takes over with --to NAME, or give --cancel")
    home = Home(folder)
    moving = ask(folder, MoveFederation(to, ledger_access(ledger), abandon), Moving)
    deadline = time.monotonic() + WAITING_SECONDS * (
        moving.running and not (cancel or moving.already)
    )
    while len(home.membership().moves) == moving.moves and time.monotonic() < deadline:
        time.sleep(0.1)  # The daemon restarts when it moves, so it cannot answer with that.
    moved = moving.already or len(home.membership().moves) > moving.moves
    if moving.already:
        line = f"The federation has already moved to {to}. To move it anew, run this again."
    elif moved:
        line = f"The federation has moved to {to}'s new ledger. Back up {folder} again."
    elif cancel:
        line = "This site no longer asks for a move."
    else:
        line = f"The federation moves once {moving.needed} members have run this command."
        if moving.running:
            progress = asyncio.run(read_status(home)).moving
            line += f" So far, {progress}." * bool(progress)
        else:
            line += f" Their daemons must run. Start this one with: fedjury run {folder}"
    answer(as_json, {"moved": moved, "needed": moving.needed}, line)
