"""`fedjury init` and `join`: making a new site's home."""

import asyncio
import os
import re
import socket
from pathlib import Path
from typing import Annotated

import typer

from fedjury.contracts.wire import is_loopback
from fedjury.node.admin import founding
from fedjury.node.admin.tokens import Invitation
from fedjury.node.cli.options import LedgerUrl, ledger_access
from fedjury.node.cli.output import AsJson, say, show_json
from fedjury.node.config.endpoints import DEFAULT_PORT, parse_endpoint, with_port
from fedjury.node.config.home import Home
from fedjury.node.config.settings import Access, Config
from fedjury.protocol.errors import FedjuryError

NewFolder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder for the node's home.")]
Listen = Annotated[
    str,
    typer.Option(
        metavar="[HOST]:PORT",
        help="Where to listen, if not on the address's port on every interface.",
    ),
]
Data = Annotated[
    list[str] | None,
    typer.Option(metavar="[ALIAS=]PATH", help="This site's data. The alias is main by default."),
]
Workloads = Annotated[
    list[str] | None,
    typer.Option("--workload", metavar="NAME=FILE.py:CLASS", help="A workload of your own."),
]
Proxy = Annotated[
    str,
    typer.Option(
        metavar="URL", envvar="FEDJURY_PROXY", help="An HTTP CONNECT proxy for calls to peers."
    ),
]


def init(
    folder: NewFolder,
    name: Annotated[str, typer.Option(help="This site's name. [default: the folder's]")] = "",
    address: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HOST[:PORT]",
            help="Where the other sites reach this one. [default: its host name, port 7470]",
        ),
    ] = None,
    listen: Listen = "",
    data: Data = None,
    workloads: Workloads = None,
    proxy: Proxy = "",
    ledger: LedgerUrl = "",
    as_json: AsJson = False,
) -> None:
    addresses = address or [socket.gethostname()]
    config = configure(addresses, listen, data or [], workloads or [], proxy)
    name = name or folder.resolve().name
    asyncio.run(founding.found(Home(folder), name, config, ledger_access(ledger)))
    role = "on the external ledger" if ledger else "and hosts its ledger"
    _show_home(folder, name, config, f"{name} has founded a federation {role}.", as_json)


def join(
    folder: NewFolder,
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
    listen: Listen = "",
    data: Data = None,
    workloads: Workloads = None,
    proxy: Proxy = "",
    ledger: LedgerUrl = "",
    as_json: AsJson = False,
) -> None:
    invitation = Invitation.from_token(token)
    config = configure(address or [], listen, data or [], workloads or [], proxy)
    name = name or invitation.name or folder.resolve().name
    access = ledger_access(ledger)
    if invitation.ledger and not access:
        access = Access(1, invitation.ledger)  # This site's token goes to no URL of another's.
    asyncio.run(founding.join(Home(folder), invitation, name, config, access))
    _show_home(folder, name, config, f"{name} has joined the federation.", as_json)


def configure(
    addresses: list[str], listen: str, data: list[str], workloads: list[str], proxy: str
) -> Config:
    """Raises FedjuryError."""
    listen = listen and with_port(f":{listen}" if listen.isdigit() else listen, DEFAULT_PORT)
    usual = parse_endpoint(listen, any_host=True)[1] if listen else DEFAULT_PORT
    advertise = tuple(with_port(address, usual) for address in addresses)
    if advertise and not listen:
        host, port = parse_endpoint(advertise[0])
        listen = advertise[0] if len(advertise) == 1 and is_loopback(host) else f":{port}"
    if listen and not advertise:
        raise FedjuryError("say with --address where the other sites reach that port")
    config = Config(
        format=1,
        listen=listen,
        advertise=advertise,
        proxy=proxy,
        data=_table("--data", [_data(entry) for entry in data]),
        workloads=_table("--workload", [_workload(entry) for entry in workloads]),
    )
    config.check()
    return config


def _data(entry: str) -> tuple[str, str]:
    named = None if os.path.exists(entry) else re.fullmatch(r"([\w.-]+)=(.+)", entry)
    alias, path = named.groups() if named else ("main", entry)
    return alias, _existing(path)


def _workload(entry: str) -> tuple[str, str]:
    if not (named := re.fullmatch(r"([\w.-]+)=(.+):(\w+)", entry)):
        raise FedjuryError(f"write --workload as NAME=FILE.py:CLASS, not {entry!r}")
    name, source, kind = named.groups()
    return name, f"{_existing(source) if source.endswith('.py') else source}:{kind}"


def _existing(path: str) -> str:
    whole = os.path.abspath(os.path.expanduser(path))
    if not (path and os.path.exists(whole)):
        raise FedjuryError(f"there is nothing at {path!r}; check that path")
    return whole


def _table(option: str, pairs: list[tuple[str, str]]) -> dict[str, str]:
    names = [name for name, _ in pairs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise FedjuryError(f"{option} gives {twice[0]} twice; give each its own name, as NAME=…")
    return dict(pairs)


def _show_home(folder: Path, name: str, config: Config, news: str, as_json: bool) -> None:
    if as_json:
        show_json({"home": str(folder.absolute()), "member": name, "advertise": config.advertise})
        return
    say(news)
    fingerprint = Home(folder).identity().profile(()).fingerprint
    say(f"Its fingerprint is {fingerprint}. The other sites are shown it, and may ask you for it.")
    if config.advertise:
        say(f"The other sites will call it at {' or '.join(config.advertise)}.")
    else:
        say("It has no open port: it dials out, trains and tests, and does not aggregate.")
    if not config.data:
        say("It has no data yet; name it under [data] in node.toml.")
    say(f"Its settings are in {folder / 'node.toml'}. Start it with: fedjury run {folder}")
