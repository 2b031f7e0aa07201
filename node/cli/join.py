"""`fedjury join`."""

import asyncio
from typing import Annotated

import typer

from fedjury.node.admin import founding
from fedjury.node.admin.tokens import Invitation
from fedjury.node.cli import new_home
from fedjury.node.cli.output import AsJson
from fedjury.node.config.home import Home
from fedjury.node.config.settings import Access


def join(
    folder: new_home.NewFolder,
    token: Annotated[str, typer.Argument(metavar="TOKEN", help="What `fedjury invite` printed.")],
    name: Annotated[
        str, typer.Option(help="This site's name. [default: the invitation's, or the folder's]")
    ] = "",
    address: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HOST[:PORT]",
            help="Where the other sites reach this one. [default: it only dials out]",
        ),
    ] = None,
    listen: new_home.Listen = "",
    data: new_home.Data = None,
    workloads: new_home.Workloads = None,
    proxy: new_home.Proxy = "",
    ledger: new_home.LedgerUrl = "",
    as_json: AsJson = False,
) -> None:
    invitation = Invitation.from_token(token)
    config = new_home.configure(address or [], listen, data or [], workloads or [], proxy)
    name = name or invitation.name or folder.resolve().name
    access = new_home.ledger_access(ledger)
    if invitation.ledger and not access:
        access = Access(1, invitation.ledger)  # This site's token goes to no URL of another's.
    asyncio.run(founding.join(Home(folder), invitation, name, config, access))
    new_home.show_home(folder, name, config, f"{name} has joined the federation.", as_json)
