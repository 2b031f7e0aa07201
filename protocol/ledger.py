"""The registry's vocabulary: the calls that members make and the events that it records."""

import hashlib
import math
from collections.abc import AsyncIterator, Iterable
from typing import Literal, Protocol

from fedjury.protocol.codec import Address, Digest, Name, Signature, Value
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Role

Stage = Literal["close", "record"]


class Domain(Value, frozen=True):
    """One registry on one chain. All that is signed or sealed is bound to a federation's first."""

    chain_id: int
    registry: Address


class Profile(Value, frozen=True):
    """The replaceable keys and endpoints that the registry binds to a member's name."""

    address: Address
    certificate: bytes
    """Self-signed X.509, as DER."""
    exchange: Digest
    """An X25519 public key."""
    endpoints: tuple[str, ...] = ()
    """Each `host:port`. A member with none only dials out."""

    @property
    def fingerprint(self) -> str:
        """For operators to compare by telephone: the start of the certificate's SHA-256."""
        return hashlib.sha256(self.certificate).hexdigest()[:16]


# Motions: what takes votes.


class Invite(Value, frozen=True, tag="invite"):
    """Let the holder of a one-time key join. The founder decides until a job has started."""

    address: Address
    certificate: bytes
    expires: int
    """In the chain's seconds since 1970."""
    name: str = ""
    """The name that the newcomer must take, if any."""


class Remove(Value, frozen=True, tag="remove"):
    member: Name


class Cancel(Value, frozen=True, tag="cancel"):
    """Carried by the job's submitter alone, or by a majority of its sites."""

    job: Digest


class Grant(Value, frozen=True, tag="grant"):
    """Let an auditor read one job. Carried by a majority of its sites."""

    job: Digest
    auditor: Name
    certificate: bytes
    exchange: Digest


Motion = Invite | Remove | Cancel | Grant


# Calls.


class Vote(Value, frozen=True, tag="vote"):
    motion: Motion


class Join(Value, frozen=True, tag="join"):
    """Sent from an invitation's address, once."""

    name: Name
    profile: Profile


class Change(Value, frozen=True, tag="change"):
    """Replace the sender's keys or endpoints."""

    profile: Profile


class Submit(Value, frozen=True, tag="submit"):
    """Propose a job. It starts once every site on its roster has approved; this call approves."""

    job: Digest
    roster: tuple[tuple[Name, tuple[Role, ...]], ...]
    sealed: bytes


class Approve(Value, frozen=True, tag="approve"):
    job: Digest


class Provenance(Value, frozen=True, tag="provenance"):
    """Append to a trainer's list; one for each job and round, which may arrive late."""

    job: Digest
    round: int
    data: bytes
    """The sealed data version."""
    model: bytes
    """The sealed hashes and metrics of the update and of each local epoch."""


class Settle(Value, frozen=True, tag="settle"):
    """An aggregator's close or record for the job's next round, with witnesses' signatures."""

    job: Digest
    round: int
    stage: Stage
    last: bool
    """True on the record that ends the job."""
    sealed: bytes
    signatures: tuple[Signature, ...]


class Post(Value, frozen=True, tag="post"):
    """What a started job's sites must all see alike; one for each site and topic."""

    job: Digest
    topic: int
    """0 to 255."""
    sealed: bytes


# What a member may do alone, to take back its consent. Registries of format 1 have none of these.


class Leave(Value, frozen=True, tag="leave"):
    """As if the members had removed the sender."""


class Withdraw(Value, frozen=True, tag="withdraw"):
    """Take no further part in a job. One that has not started is cancelled."""

    job: Digest


class Revoke(Value, frozen=True, tag="revoke"):
    """Use up an invitation, carried or not."""

    address: Address


class Dismiss(Value, frozen=True, tag="dismiss"):
    """End an auditor's grant for a job, carried or not."""

    job: Digest
    auditor: Digest
    """The SHA-256 of its certificate."""


class Inherit(Value, frozen=True, tag="inherit"):
    """A piece of what a successor starts from. Mirrors hold the entries that the pieces make up."""

    history: bytes
    slots: bytes
    """Of the contract's storage, each with its value."""
    last: bool


Retraction = Leave | Withdraw | Revoke | Dismiss
Call = Vote | Join | Change | Submit | Approve | Provenance | Settle | Post | Retraction | Inherit


# Events: each call that the registry takes is one, under its sender's name, and so are these.


class Carried(Value, frozen=True, tag="carried"):
    """Follows the vote that decided a motion."""

    motion: Motion


class Started(Value, frozen=True, tag="started"):
    """Follows a job's last approval."""

    job: Digest


class Moved(Value, frozen=True, tag="moved"):
    """Ends what a successor inherits, under the name of the member who set that ledger up."""

    successor: Domain


Event = Call | Carried | Started | Moved


class Entry(Value, frozen=True):
    """An event and where the ledger has it. The founder's Join is the first."""

    author: Name
    event: Event
    sender: Address
    """Who signed the transaction: for a Join, the invitation that it used up."""
    block: int
    time: int
    transaction: Digest


def endorsement_digest(
    domain: Domain, job: bytes, round: int, stage: Stage, last: bool, author: str, sealed: bytes
) -> bytes:
    """What a witness signs. The contract computes the same."""
    return hashlib.sha256(
        b"fedjury settlement"
        + domain.chain_id.to_bytes(32)
        + domain.registry
        + job
        + round.to_bytes(4)
        + bytes([stage == "record", last])
        + hashlib.sha256(author.encode()).digest()
        + hashlib.sha256(sealed).digest()
    ).digest()


def quorum(named: int, remaining: int) -> int:
    """A majority of the witnesses who remain members; never under a third of all, plus one."""
    return max(remaining // 2 + 1, named // 3 + 1)


class RefusedError(FedjuryError):
    """The registry would not take a call."""


class HistoryError(FedjuryError):
    """The ledger contradicts what it showed before, or what it shows a peer."""


class Ledger(Protocol):
    """One member's access to the registry."""

    domain: Domain

    @property
    def trouble(self) -> str:
        """Why the ledger cannot be reached just now; empty when it can."""

    async def send(self, call: Call) -> None:
        """Return once the call is on the ledger, waiting out outages. Raises RefusedError."""

    def entries(self, after: int = 0, most_bytes: float = math.inf) -> list[Entry]:
        """Those that are mirrored locally, or about so many bytes of them."""

    def follow(self) -> AsyncIterator[Iterable[Entry]]:
        """Yield every entry once, in order, for ever, waiting out outages.

        The first batch is all that is mirrored locally, even if that is nothing.
        Raises HistoryError, or another FedjuryError for a fault that waiting will not mend.
        """
