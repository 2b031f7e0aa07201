"""Keeps a site's keys and address the same in its home and on the ledger.

New keys are saved beside the old before the ledger hears of them, and take over only once this
site has read them there. So after a crash at any point, the site holds the keys that are in force.
"""

import asyncio
import os
from functools import partial

import msgspec

from fedjury.contracts.client.ledger import Client
from fedjury.node.admin.ledger_calls import mirror_is_read, sync
from fedjury.node.config.home import Home, load, save
from fedjury.node.config.identity import Identity
from fedjury.node.config.settings import Host
from fedjury.node.driver.departure import has_left
from fedjury.node.driver.node import Node
from fedjury.node.transport.sockets import Sockets
from fedjury.protocol.errors import PermanentError
from fedjury.protocol.ledger import Change, HistoryError, Profile
from fedjury.roles.storage import files


class ProfileSync:
    def __init__(self, home: Home, node: Node, sockets: Sockets, ledger: Client) -> None:
        self.home = home
        self._node = node
        self._sockets = sockets
        self._ledger = ledger
        self._advertise = home.config().advertise
        self._next: Identity | None = None
        if home.next_identity_file.exists():
            self._expect(load(home.next_identity_file, Identity))

    def begin_replacing_keys(self) -> None:
        """A replacement that is already under way is left to finish. Raises FedjuryError."""
        if self._next is None:
            identity = Identity.from_seed(os.urandom(32))
            save(self.home.next_identity_file, identity)
            self._expect(identity)
            self._node.changed.notify()

    @property
    def is_replacing_keys(self) -> bool:
        return self._next is not None

    async def run(self) -> None:
        await self._node.following.wait()
        async with asyncio.TaskGroup() as owner:
            owner.create_task(self._adopt_keys())
            owner.create_task(self._announce())
            owner.create_task(self._remember_host())
            owner.create_task(self._notice_removal())

    def _expect(self, identity: Identity) -> None:
        self._sockets.present(self._node.keyring.identity, identity)
        self._next = identity

    def _listed(self) -> Profile | None:
        return self._node.registry.profiles().get(self._node.name)

    def _wanted(self) -> Profile:
        return (self._next or self._node.keyring.identity).profile(self._advertise)

    def _is_out_of_date(self) -> bool:
        is_stopped = self._node.halted or self._node.paused
        return not is_stopped and self._listed() not in (None, self._wanted())

    def _has_next_keys_listed(self) -> bool:
        listed = self._listed()
        return bool(self._next and listed and listed.certificate == self._next.certificate)

    async def _adopt_keys(self) -> None:
        node = self._node
        while True:
            await node.changed.until(self._has_next_keys_listed)
            assert self._next
            node.keyring.identity = self._next
            self._ledger.signer = self._next.signer
            node.wake_rounds()
            self._sockets.present(self._next)
            await node.diagnostics.retry("put the new keys in place", self._promote)
            self._next = None
            node.diagnostics.log.info("this site's keys are replaced; back up %s", self.home.keys)
            node.changed.notify()

    async def _promote(self) -> None:
        if self.home.next_identity_file.exists():
            files.move(self.home.next_identity_file, self.home.identity_file, durable=True)

    async def _announce(self) -> None:
        node = self._node
        while True:
            await node.changed.until(self._is_out_of_date)
            doing = "put this site's address and keys on record"
            await node.diagnostics.retry(doing, self._send)

    async def _send(self) -> None:
        node = self._node
        try:
            # A copy that is behind may show a profile that was replaced long ago.
            await sync(self._ledger, node.clock)
            await node.changed.until(mirror_is_read(self._ledger, node.registry))
            listed, wanted = self._listed(), self._wanted()
            if listed is None or not self._is_out_of_date():
                return
            if listed.certificate != node.keyring.identity.certificate:
                raise PermanentError(
                    f"the ledger lists other keys; restore the newest backup of {self.home.keys} "
                    "and restart the daemon"
                )
            await self._ledger.send(Change(wanted))
            await node.changed.until(mirror_is_read(self._ledger, node.registry))
        except HistoryError:  # The node halts, and reports it.
            await node.changed.until(lambda: self._node.halted)
            return
        if listed.endpoints != wanted.endpoints:
            where = ", ".join(wanted.endpoints) or "no open port"
            node.diagnostics.log.info("the members now know this site by %s", where)

    async def _remember_host(self) -> None:
        """So that a site that loses its copy of the ledger still finds the host."""
        node, registry = self._node, self._node.registry

        def has_moved(host: Host) -> bool:
            is_known = registry.position >= host.position and host.name in registry.members
            return is_known and registry.members[host.name].profile != host.profile

        async def remember(host: Host) -> None:
            membership = msgspec.structs.replace(self.home.membership(), host=host)
            save(self.home.membership_file, membership)

        host = self._node.host
        while host:
            await node.changed.until(partial(has_moved, host))
            host = Host(host.name, registry.members[host.name].profile, registry.position)
            await node.diagnostics.retry("note the host's new address", partial(remember, host))

    async def _notice_removal(self) -> None:
        node = self._node
        await node.changed.until(lambda: node.registry.is_removed(node.name))
        if has_left(node.store):
            node.diagnostics.log.info("this site has left; its daemon can be stopped")
        else:
            node.diagnostics.log.error(
                "the members have removed this site; its daemon can be stopped"
            )
