"""`fedjury join`."""

from typing import Annotated

import typer

from fedjury.node.cli import site
from fedjury.node.cli.output import AsJson


def join(
    folder: site.NewFolder,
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
    listen: site.Listen = "",
    data: site.Data = None,
    workloads: site.Workloads = None,
    proxy: site.Proxy = "",
    ledger: site.LedgerUrl = "",
    as_json: AsJson = False,
) -> None:
    """Join a federation by invitation. If it breaks off, run it again."""
    import asyncio

    from fedjury.node.admin import founding
    from fedjury.node.admin.invitation import Invitation
    from fedjury.node.config.home import Home
    from fedjury.node.config.settings import Access

    invitation = Invitation.from_token(token)
    config = site.configure(address or [], listen, data or [], workloads or [], proxy)
    name = name or invitation.name or folder.resolve().name
    access = site.ledger_access(ledger)
    if invitation.ledger and not access:
        access = Access(1, invitation.ledger)  # This site's token goes to no URL of another's.
    asyncio.run(founding.join(Home(folder), invitation, name, config, access))
    site.show_site(folder, name, config, f"{name} has joined the federation.", as_json)
