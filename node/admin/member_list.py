"""The members, the unused invitations and the open motions, as a home knows them."""

import asyncio
import hashlib
import time
from pathlib import Path

from fedjury.node.admin.commands import Status
from fedjury.node.admin.motions import Ballot, ballot, format_time, invitation_id, open_motions
from fedjury.node.admin.status import read_status
from fedjury.node.admin.tokens import Card
from fedjury.node.config.home import Home
from fedjury.node.config.settings import Host
from fedjury.node.store.history import read_registry
from fedjury.protocol.codec import Value
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.registry import Member


class MemberInfo(Value, frozen=True):
    name: str
    state: str
    hosts_ledger: bool
    endpoints: tuple[str, ...]
    account: bytes
    certificate: str
    """Its SHA-256, for operators to compare by telephone."""


class OpenInvitation(Value, frozen=True):
    name: str
    expires: str
    id: str


class MemberList(Value, frozen=True):
    running: bool
    members: tuple[MemberInfo, ...]
    invitations: tuple[OpenInvitation, ...]
    motions: tuple[Ballot, ...]


def read_members(folder: Path) -> MemberList:
    """Raises FedjuryError."""
    home, now = Home(folder), time.time()
    status, host = asyncio.run(read_status(home)), home.membership().host
    registry = read_registry(home)
    return MemberList(
        status.running,
        tuple(_member_info(member, status, host) for member in registry.members.values()),
        tuple(
            OpenInvitation(invite.name, format_time(invite.expires), invitation_id(address))
            for address, invite in registry.invitations.items()
            if not registry.invitation_fault(address, now)
        ),
        tuple(ballot(registry, motion) for motion in open_motions(registry, now)),
    )


def _member_info(member: Member, status: Status, host: Host | None) -> MemberInfo:
    name, profile = member.name, member.profile
    if member.removed_at is not None:
        state = "removed"
    elif name == status.member:
        state = "this site"
    else:
        state = "linked" if name in status.linked else "no link" if status.running else "member"
    certificate = hashlib.sha256(profile.certificate).hexdigest()
    hosts = host is not None and host.name == name
    return MemberInfo(name, state, hosts, profile.endpoints, profile.address, certificate)


def own_card(folder: Path) -> Card:
    """Raises FedjuryError."""
    home = Home(folder)
    name, registry = home.membership().name, read_registry(home)
    if not registry.is_member(name):
        raise FedjuryError("this site's ledger does not list it; use another member's card")
    profile = home.identity().profile(home.config().advertise)
    return Card(1, registry.domain, Host(name, profile, registry.position))
