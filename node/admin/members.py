"""Inviting, voting, replacing this site's keys, and finding the other members again."""

import os

from fedjury.node.admin.ledger_calls import LedgerCalls
from fedjury.node.admin.motions import Ballot, ballot, find_motion, is_carried
from fedjury.node.admin.profile_sync import ProfileSync
from fedjury.node.admin.tokens import Card, Invitation
from fedjury.node.config.identity import Identity
from fedjury.node.config.settings import Host, check_name
from fedjury.node.driver.node import Node
from fedjury.node.runtime.text import listed
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Grant, Invite, Motion, Remove, Vote

LONGEST_HOURS = 24 * 90
MEETING_SECONDS = 30
"""How long a meeting goes on with no new entry from the ledger."""


class Members:
    """Every method raises FedjuryError."""

    def __init__(self, node: Node, profile_sync: ProfileSync | None) -> None:
        self._node = node
        self._profile_sync = profile_sync
        self._ledger = LedgerCalls(node)

    async def invite(self, name: str, hours: float) -> str:
        if not 0 < hours <= LONGEST_HOURS:
            raise FedjuryError(f"an invitation lasts more than 0 and at most {LONGEST_HOURS} hours")
        if name:
            check_name(name)
        await self._ledger.catch_up()
        registry, seed = self._node.registry, os.urandom(32)
        invitee, expires = Identity.from_seed(seed), int(self._ledger.now() + hours * 3600)
        await self.vote(Invite(invitee.signer.address, invitee.certificate, expires, name))
        host, url = self._node.host, ""
        moves = self._profile_sync.home.membership().moves if self._profile_sync else ()
        if host:
            host = Host(host.name, registry.members[host.name].profile, registry.position)
        elif self._profile_sync:
            url = self._profile_sync.home.access().public_url()
        return Invitation(1, registry.domain, host, seed, name, url, moves).token()

    async def vote(self, motion: Motion) -> Ballot:
        registry, name = self._node.registry, self._node.name
        await self._ledger.catch_up()
        if isinstance(motion, Remove):
            self._check_removal(motion.member)
        if isinstance(motion, Grant) and registry.jobs[motion.job].is_dismissed(motion):
            raise FedjuryError(
                f"a site has withdrawn {motion.auditor}'s grant for good; "
                "the auditor needs new keys, from `fedjury auditor` in a new folder"
            )
        if not is_carried(registry, motion):
            await self._ledger.send(Vote(motion))
            await self._ledger.until(
                lambda: is_carried(registry, motion) or name in registry.motions.get(motion, ())
            )
        return ballot(registry, motion)

    async def support(self, name: str) -> Ballot:
        await self._ledger.catch_up()
        if motion := find_motion(self._node.registry, name):
            return await self.vote(motion)
        raise FedjuryError(
            f"no motion {name!r} is open; it may be carried already, and `fedjury members` tells"
        )

    def _check_removal(self, member: str) -> None:
        registry, host = self._node.registry, self._node.host
        if member not in registry.members:
            members = listed(registry.profiles())
            raise FedjuryError(f"{member!r} is not a member; choose from {members}")
        if host and member == host.name:
            raise FedjuryError(
                f"{member} hosts the ledger, which would go with it; "
                "move the ledger first, with `fedjury move`"
            )

    async def replace_keys(self) -> bytes:
        profile_sync = self._profile_sync
        if profile_sync is None:
            raise FedjuryError("this node has no home to keep new keys in")
        await self._ledger.catch_up()
        profile_sync.begin_replacing_keys()
        await self._ledger.until(
            lambda: not profile_sync.is_replacing_keys,
            "the new keys are saved, and the daemon will put them in force when it can",
        )
        return self._node.keyring.identity.signer.address

    async def meet(self, card: Card) -> int:
        """Exchange the ledger's blocks with a member that this site's own copy does not know."""
        node, registry, member = self._node, self._node.registry, card.member
        if card.domain != registry.domain or member.name == node.name:
            raise FedjuryError("that card is not from another member of this federation; get one")
        if self._node.host is None:
            raise FedjuryError("an external ledger needs no card; check its URL instead")
        with node.peers.meeting(member.name, member.profile) as contact:
            while registry.position < member.position:
                try:
                    async with node.clock.timeout(MEETING_SECONDS):
                        await self._next_entry()
                except TimeoutError:
                    reason = node.peers.reasons.get(contact.name, "it brought no blocks")
                    raise FedjuryError(
                        f"the meeting with {member.name} failed ({reason}); check that its daemon "
                        "and the host's run, or try another member's card"
                    ) from None
        return registry.position

    async def _next_entry(self) -> None:
        position = self._node.registry.position
        await self._node.until(lambda: self._node.registry.position > position)
