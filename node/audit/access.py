"""Letting in an outside auditor: its own keys, its request, and the pass that a site sends back.

Neither token is secret. The request holds public keys, and the pass only says where to call.
"""

import base64
import os
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypeVar

from fedjury.node.admin.commands import CastVote
from fedjury.node.admin.job_selection import select_job
from fedjury.node.admin.motions import Ballot
from fedjury.node.config import certificates
from fedjury.node.config.home import Home, load, save
from fedjury.node.config.identity import Identity
from fedjury.node.config.settings import Host
from fedjury.node.dispatch import execute_in
from fedjury.node.store.history import open_records
from fedjury.protocol.codec import Digest, Name, Value, decode, digest, encode
from fedjury.protocol.crypto.sealing import exchange_key
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.ledger import Domain, Grant
from fedjury.protocol.succession import Move

T = TypeVar("T")


class AuditRequest(Value, frozen=True):
    format: Literal[1]
    name: Name
    certificate: bytes
    exchange: Digest


class AuditPass(Value, frozen=True):
    format: Literal[1]
    domain: Domain
    job: Digest
    host: Host | None
    moves: tuple[Move, ...] = ()


class Auditor(Value, frozen=True):
    format: Literal[1]
    name: Name
    identity: Identity

    @property
    def request(self) -> AuditRequest:
        identity = self.identity
        return AuditRequest(1, self.name, identity.certificate, exchange_key(identity.exchange))


_PREFIXES: dict[type, str] = {AuditRequest: "fedjury-request-", AuditPass: "fedjury-pass-"}


def to_token(value: AuditRequest | AuditPass) -> str:
    body = encode(value)
    return _PREFIXES[type(value)] + base64.urlsafe_b64encode(body + _checksum(body)).decode()


def from_token(kind: type[T], token: str) -> T:
    """Mail programs wrap long lines, so white space is ignored. Raises FedjuryError."""
    with suppress(ValueError, InvalidError):
        data = base64.urlsafe_b64decode("".join(token.split()).removeprefix(_PREFIXES[kind]))
        if data[-4:] == _checksum(data[:-4]):
            return decode(kind, data[:-4])
    what, maker = ("request", "auditor") if kind is AuditRequest else ("pass", "grant")
    raise FedjuryError(
        f"that is no whole {what} that this fedjury can read; "
        f"copy all that `fedjury {maker}` printed, or upgrade"
    )


def _checksum(body: bytes) -> bytes:
    return digest("audit token", body)[:4]


def auditor_file(folder: Path) -> Path:
    return folder / "auditor.json"


def make_auditor(folder: Path, name: str) -> Auditor:
    """Make an auditor's keys, or load those that the folder has. Raises FedjuryError."""
    if auditor_file(folder).exists():
        auditor = load(auditor_file(folder), Auditor)
        if name not in ("", auditor.name):
            raise FedjuryError(f"{folder} holds the keys of {auditor.name}; choose another folder")
        return auditor
    if Home(folder).membership_file.exists():
        raise FedjuryError(f"{folder} is a member's home; give the auditor a folder of its own")
    if not (name.isprintable() and 0 < len(name.encode()) <= 64):
        raise FedjuryError("give the auditor a --name of 1 to 64 plain characters")
    auditor = Auditor(1, name, Identity.from_seed(os.urandom(32)))
    save(auditor_file(folder), auditor)
    return auditor


async def grant(home: Home, request: AuditRequest, selector: str) -> tuple[Ballot, AuditPass]:
    """Vote to let the auditor read a job. Raises FedjuryError."""
    membership = home.membership()
    with open_records(home) as (store, registry):
        job_entry = select_job(registry, store, membership.name, selector)
    if request.name in registry.members:
        raise FedjuryError(f"{request.name} is a member's name; the auditor must choose another")
    if not certificates.is_sound(request.certificate):
        raise FedjuryError("the request's certificate is unfit; ask for one by `fedjury auditor`")
    motion = Grant(job_entry.id, request.name, request.certificate, request.exchange)
    ballot = await execute_in(home, CastVote(motion), Ballot)
    host = membership.host
    if host and host.position <= registry.position:
        host = Host(host.name, registry.members[host.name].profile, registry.position)
    return ballot, AuditPass(1, membership.domain, job_entry.id, host, membership.moves)
