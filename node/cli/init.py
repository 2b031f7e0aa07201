"""`fedjury init`."""

import asyncio
import socket
from typing import Annotated

import typer

from fedjury.node.admin.founding import found
from fedjury.node.cli import new_home
from fedjury.node.cli.output import AsJson
from fedjury.node.config.home import Home


def init(
    folder: new_home.NewFolder,
    name: Annotated[str, typer.Option(help="This site's name. [default: the folder's]")] = "",
    address: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HOST[:PORT]",
            help="Where the other sites reach this one. [default: its host name, port 7470]",
        ),
    ] = None,
    listen: new_home.Listen = "",
    data: new_home.Data = None,
    workloads: new_home.Workloads = None,
    proxy: new_home.Proxy = "",
    ledger: new_home.LedgerUrl = "",
    as_json: AsJson = False,
) -> None:
    addresses = address or [socket.gethostname()]
    config = new_home.configure(addresses, listen, data or [], workloads or [], proxy)
    name = name or folder.resolve().name
    asyncio.run(found(Home(folder), name, config, new_home.ledger_access(ledger)))
    role = "on the external ledger" if ledger else "and hosts its ledger"
    new_home.show_home(folder, name, config, f"{name} has founded a federation {role}.", as_json)
