"""Checks on this site's port, its proxy, each member, and the clock.

A member is greeted under this site's certificate but not linked to, so a running daemon's links
are not disturbed. Nothing is called but the addresses in node.toml and on the ledger.
"""

import asyncio
import statistics
import time
from collections.abc import Iterator, Mapping

from msgspec.structs import replace
from yarl import URL

from fedjury.node.admin.commands import Status
from fedjury.node.config.home import Home
from fedjury.node.config.settings import Config, Host
from fedjury.node.maintenance.checks import Check
from fedjury.node.runtime.diagnostics import explain
from fedjury.node.succession.stances import if_host_is_lost
from fedjury.node.transport.link import Link
from fedjury.node.transport.listener import HANDSHAKE_SECONDS, bind
from fedjury.node.transport.sockets import UNTRUSTED, Sockets
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Profile

CLOCK_SECONDS = 300
"""A smaller error does not matter to an invitation that lasts for hours."""


def free_ports(config: Config) -> Iterator[Check]:
    """For a daemon that is stopped."""
    dashboard = "" if config.dashboard in ("auto", "off") else config.dashboard
    for setting, endpoint in (("listen", config.listen), ("dashboard", dashboard)):
        if not endpoint:
            continue
        try:
            bind(endpoint).close()
        except FedjuryError as error:
            yield Check("port", "failed", str(error).replace("`listen`", f"`{setting}`"))
        else:
            yield Check("port", "ok", f"{endpoint} is free")


async def proxy(url: str) -> Check:
    address = URL(url)
    try:
        async with asyncio.timeout(HANDSHAKE_SECONDS):
            _, writer = await asyncio.open_connection(address.host, address.port)
    except OSError as error:
        detail = f"cannot reach {address.origin()} ({explain(error)}); check `proxy` in node.toml"
        return Check("proxy", "failed", detail)
    writer.close()
    return Check("proxy", "ok", f"{address.origin()} accepts connections")


async def members(
    home: Home,
    config: Config,
    others: Mapping[str, Profile],
    host: Host | None,
    status: Status | None,
) -> list[Check]:
    """`status` is the daemon's, if it runs."""
    identity, offsets = home.identity(), []
    sockets = Sockets(identity, home.keys, proxy=config.proxy)

    async def greet(profile: Profile) -> str:
        """Why not, if it does not answer."""
        try:
            if its_time := await sockets.greet(profile):
                offsets.append(time.time() - its_time)
        except ConnectionError as error:
            return str(error)
        return ""

    async def own(endpoint: str) -> Check:
        # A daemon shows its certificate to any caller, and then turns away its own.
        if (reason := await greet(identity.profile([endpoint]))).endswith(UNTRUSTED):
            return Check("port", "ok", f"{endpoint} leads to this site's daemon")
        advice = "check `advertise` and the firewall, unless the others' doctors reach it"
        return Check("port", "warning", f"from here, {reason}; {advice}")

    async def member(name: str, profile: Profile) -> Check:
        reason = await greet(profile) if profile.endpoints else ""
        check = _judge(name, profile, reason, bool(config.listen), status)
        # A daemon that runs says this itself, and knows whether another member relays.
        if host and name == host.name and check.state == "failed" and not status:
            return replace(check, detail=f"{check.detail}; {if_host_is_lost(name)}")
        return check

    async with sockets.open(_no_calls):
        calls = [own(endpoint) for endpoint in config.advertise if status]
        checks = await asyncio.gather(*calls, *(member(*other) for other in others.items()))
    return [*checks, _clock(offsets)]


async def _no_calls(certificate: bytes, link: Link) -> None:
    raise AssertionError("nothing listens")


def _judge(name: str, profile: Profile, reason: str, listens: bool, status: Status | None) -> Check:
    check = Check(f"member {name}", "ok", "it answers, and accepts this site's certificate")
    if status and name in status.linked:
        if reason:
            return replace(check, state="warning", detail=f"linked, but only by its call: {reason}")
        return replace(check, detail="linked")
    if reason:
        return replace(check, state="failed", detail=reason)
    if profile.endpoints:
        return check
    if not listens:
        return replace(
            check, detail="neither it nor this site has an open port, so they never link"
        )
    if status and name in status.offline:
        detail = "it has no open port and has not called; have it run `fedjury doctor`"
        return replace(check, state="failed", detail=detail)
    return replace(check, detail="it has no open port, so only its own doctor can try the link")


def _clock(offsets: list[float]) -> Check:
    if not offsets:
        return Check("clock", "ok", "no member answered with a time to compare it with")
    offset = statistics.median(offsets)
    if abs(offset) <= CLOCK_SECONDS:
        return Check("clock", "ok", f"within {abs(offset) + 1:.0f} s of the members' that answered")
    return Check(
        "clock",
        "warning",
        f"{abs(offset) / 60:.0f} minutes {'ahead of' if offset > 0 else 'behind'} the members' "
        "that answered; rounds do not mind, but invitations may expire early or late",
    )
