"""`fedjury init`."""

from typing import Annotated

import typer

from fedjury.node.cli import site
from fedjury.node.cli.output import AsJson


def init(
    folder: site.NewFolder,
    name: Annotated[str, typer.Option(help="This site's name. [default: the folder's]")] = "",
    address: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HOST[:PORT]",
            help="Where the other sites reach this one. [default: its host name, port 7470]",
        ),
    ] = None,
    listen: site.Listen = "",
    data: site.Data = None,
    workloads: site.Workloads = None,
    proxy: site.Proxy = "",
    ledger: site.LedgerUrl = "",
    as_json: AsJson = False,
) -> None:
    """Found a federation, with this site as its first member."""
    import asyncio
    import socket

    from fedjury.node.admin.founding import found
    from fedjury.node.config.home import Home

    addresses = address or [socket.gethostname()]
    config = site.configure(addresses, listen, data or [], workloads or [], proxy)
    name = name or folder.resolve().name
    asyncio.run(found(Home(folder), name, config, site.ledger_access(ledger)))
    role = "on the external ledger" if ledger else "and hosts its ledger"
    site.show_site(folder, name, config, f"{name} has founded a federation {role}.", as_json)
