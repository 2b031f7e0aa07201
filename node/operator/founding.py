"""Making a home: by founding a federation, or by joining one."""

import os
from functools import partial

from fedjury.contracts.client import ledger
from fedjury.node.clock import Clock
from fedjury.node.config import Config, Host, Membership
from fedjury.node.daemon import open_chain
from fedjury.node.home import Home, Secret, check_endpoints, save
from fedjury.node.identity import Identity
from fedjury.node.journal import Journal, PeerError
from fedjury.node.net.peers import Caller, Peers
from fedjury.node.net.sockets import Sockets
from fedjury.node.net.wire import Request
from fedjury.node.operator.invitation import Invitation
from fedjury.node.tasks import running
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.keys import Signer

JOINING_SECONDS = 10


def _furnish(home: Home, config: Config) -> Identity:
    """Keys left by an attempt that broke off are kept: the ledger may already list them."""
    check_endpoints(config)
    if home.membership_file.exists():
        raise FedjuryError(f"{home.folder} is already a node's home; choose another folder")
    home.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not home.identity_file.exists():
        save(home.salt_file, Secret(1, os.urandom(32)))
        save(home.identity_file, Identity.from_seed(os.urandom(32)))
    home.save_config(config)
    return home.identity()


async def found(home: Home, name: str, config: Config) -> None:
    """Start a federation whose embedded chain this site hosts. Raises FedjuryError."""
    if not config.listen:
        raise FedjuryError("the founder hosts the ledger, so it needs an address to listen on")
    profile = _furnish(home, config).profile(config.advertise)
    authority = os.urandom(32)
    save(home.authority_file, Secret(1, authority))
    async with open_chain(home) as chain:
        domain = await ledger.deploy(chain, Signer(authority), name, profile)
    save(home.membership_file, Membership(1, name, domain, Host(name, profile, 1)))


async def join(home: Home, invitation: Invitation, name: str, config: Config) -> None:
    """Raises FedjuryError."""
    host, guest, clock = invitation.host, Identity.from_seed(invitation.seed), Clock()
    assert host
    profile = _furnish(home, config).profile(config.advertise)
    peers = Peers(Sockets(guest, home.keys, proxy=config.proxy), clock, Journal(name, clock))
    certificate = host.profile.certificate
    peers.arrange(
        {certificate: Caller("member", host.name, certificate)}, {host.name: host.profile}
    )
    async with running(peers.run(_refuse)):
        try:
            async with clock.timeout(JOINING_SECONDS):
                await peers.changed.until(partial(peers.is_linked, host.name))
        except TimeoutError:
            raise FedjuryError(
                f"cannot join through {host.name} ({peers.reasons.get(host.name, 'no answer')}); "
                "check that its daemon runs and that the invitation is unused and approved"
            ) from None
        way = partial(peers.ask_ledger, host.name)
        await ledger.join(way, invitation.domain, guest.signer, name, profile)
    save(home.membership_file, Membership(1, name, invitation.domain, host))


async def _refuse(caller: Caller, request: Request) -> bytes:
    raise PeerError("it is not yet a member")
