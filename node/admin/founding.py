"""Making a home: by founding a federation, or by joining one.

membership.json is written last. Until then the home is not one, and the attempt can be repeated.
"""

import os
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from fedjury.contracts.client.ledger import Client, deploy
from fedjury.contracts.wire import Transport
from fedjury.node.admin.ledger_calls import sync, with_outage_timeout
from fedjury.node.admin.tokens import Invitation
from fedjury.node.config.home import Home, Secret, save
from fedjury.node.config.identity import Identity
from fedjury.node.config.settings import Access, Config, Host, Membership, check_name
from fedjury.node.runtime.clock import Clock
from fedjury.node.runtime.diagnostics import Diagnostics, PeerError
from fedjury.node.runtime.tasks import running
from fedjury.node.transport.ledger import open_chain, open_external
from fedjury.node.transport.ledger_relay import LedgerRelay
from fedjury.node.transport.peers import Caller, Peers
from fedjury.node.transport.sockets import UNTRUSTED, Sockets
from fedjury.node.transport.wire import AskLedger, Request
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Join

JOINING_SECONDS = 20
"""Long enough for the host's daemon to start."""
REFUSED_SECONDS = 2


async def found(home: Home, name: str, config: Config, access: Access | None = None) -> None:
    """Start a federation. With no external ledger, this site hosts one. Raises FedjuryError."""
    if not (config.listen or access):
        raise FedjuryError("the founder hosts the ledger, so it needs an address to listen on")
    with _new_home(home, name, config, access) as identity:
        profile, host = identity.profile(config.advertise), None
        for leftover in (home.chain, home.mirror):
            for suffix in ("", "-wal", "-shm"):
                leftover.with_name(leftover.name + suffix).unlink(missing_ok=True)
        if access:
            async with open_external(home) as transport:
                domain = await deploy(transport, identity.signer, name, profile)
        else:
            authority, host = Signer(os.urandom(32)), Host(name, profile, 1)
            async with open_chain(home, authority) as chain:
                domain = await deploy(chain, authority, name, profile)
            # Saved this late, its presence marks a chain that must never be founded over.
            save(home.authority_file, Secret(1, authority.secret))
        save(home.membership_file, Membership(1, name, domain, host))


async def join(
    home: Home, invitation: Invitation, name: str, config: Config, access: Access | None = None
) -> None:
    """Raises FedjuryError."""
    host, invitee, clock = invitation.host, Identity.from_seed(invitation.seed), Clock()
    if invitation.name not in ("", name):
        raise FedjuryError(f"the invitation is for {invitation.name}; join under that name")
    if host and access:
        raise FedjuryError(f"{host.name} hosts this federation's ledger; leave out --ledger")
    if not (host or access):
        raise FedjuryError("this federation has an external ledger; give its URL with --ledger")
    with _new_home(home, name, config, access) as identity:
        confirmations = config.confirmations if isinstance(config.confirmations, int) else None
        async with (
            _connect_as_invitee(home, host, invitee, clock)
            if host
            else open_external(home) as transport,
            Client.open(
                home.mirror,
                invitation.domain,
                invitee.signer,
                transport,
                confirmations=confirmations,
                moves=invitation.moves,
            ) as ledger,
        ):
            remedy = "repeat this command when it is back"
            await with_outage_timeout(ledger, clock, sync(ledger, clock), remedy)
            # An attempt that broke off may have got as far as the ledger.
            joins = (entry.event for entry in ledger.entries() if isinstance(entry.event, Join))
            own = next((j for j in joins if j.profile.certificate == identity.certificate), None)
            if own is None:
                own = Join(name, identity.profile(config.advertise))
                await with_outage_timeout(ledger, clock, ledger.send(own), remedy)
        if own.name != name:
            raise FedjuryError(f"this site has joined as {own.name}; repeat this with that name")
        save(home.membership_file, Membership(1, name, invitation.domain, host, invitation.moves))


@contextmanager
def _new_home(home: Home, name: str, config: Config, access: Access | None) -> Iterator[Identity]:
    """Keys left by an attempt that broke off are kept: the ledger may already list them."""
    check_name(name)
    config.check()
    home.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not any(home.folder.iterdir()):
        home.folder.chmod(0o700)
    _check_unused(home)
    with home.locked():
        _check_unused(home)
        if not home.identity_file.exists():
            save(home.salt_file, Secret(1, os.urandom(32)))
            save(home.identity_file, Identity.from_seed(os.urandom(32)))
        home.save_config(config)
        if access:
            home.save_access(access)
        yield home.identity()


def _check_unused(home: Home) -> None:
    if home.membership_file.exists() or home.store.exists():
        raise FedjuryError(f"{home.folder} is already a node's home; choose another folder")
    if home.authority_file.exists():
        raise FedjuryError(
            f"{home.folder} holds the key of a chain; restore its membership.json from the backup, "
            "or choose another folder"
        )
    if not home.identity_file.exists():
        for path in (home.config_file, home.models, home.chain, home.mirror):
            if path.exists():
                raise FedjuryError(f"{path} is in the way; move it, or choose another folder")


@asynccontextmanager
async def _connect_as_invitee(
    home: Home, host: Host, invitee: Identity, clock: Clock
) -> AsyncIterator[Transport]:
    """Link to the host as an invitee, or as a member once the invitation is used up."""
    identity, certificate = home.identity(), host.profile.certificate
    sockets = Sockets(invitee, home.keys, proxy=home.config().proxy)
    sockets.present(invitee, identity)
    peers = Peers(sockets, clock, Diagnostics("", clock))
    peers.configure(
        {certificate: Caller("member", host.name, certificate)}, {host.name: host.profile}
    )
    try:
        async with running(peers.run(_refuse)):
            await _await_admission(peers, host.name)
            yield LedgerRelay(peers, clock, host.name).ask
    finally:
        sockets.present(identity)


async def _await_admission(peers: Peers, host: str) -> None:
    refusals = 0
    for _ in range(JOINING_SECONDS):
        await peers.await_link(host, 1)
        if peers.is_linked(host):
            await peers.ask(host, AskLedger(b""))  # An expired invitation is refused in words.
            return
        refusals += UNTRUSTED in peers.why_offline(host)
        if refusals >= REFUSED_SECONDS:
            raise FedjuryError(
                f"{host} does not accept this invitation: it has been used or withdrawn, or the "
                "members have yet to vote for it; `fedjury members` at a member tells which"
            )
    raise FedjuryError(
        f"cannot reach {host} ({peers.reasons.get(host, 'no answer')}); check that its daemon "
        "runs and that its port is open to this site, then repeat this command"
    )


async def _refuse(caller: Caller, request: Request) -> bytes:
    raise PeerError("it is not yet a member")
