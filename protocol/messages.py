"""What members sign during a round, and what they seal for the ledger.

Field names are part of what is signed, so a field that is renamed keeps its key with `name=`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Annotated, Generic, Literal, TypeVar, cast

from msgspec import Meta, field

from fedjury.protocol.codec import Count, Digest, Name, Signature, Value, decode, digest, encode
from fedjury.protocol.crypto.keys import Signer, recover
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.evidence import Cost, ReportCosts, Tally
from fedjury.protocol.job import MAX_PARTICIPANTS, Role
from fedjury.protocol.ledger import Domain, Stage
from fedjury.protocol.privacy.secure_sum import Shares
from fedjury.protocol.work import DataVersion, Epoch, Inspection

MAX_MESSAGE_BYTES = 512 * 1024
MAX_NOTICES = 15

Duty = Literal["trainer", "tester"]
Salt = Annotated[bytes, Meta(max_length=32)]


class Update(Value, frozen=True, tag="update"):
    """The model that a trainer made from `base`. It stays secret until the round's cut-off."""

    base: Digest
    model: Digest
    model_bytes: Count
    examples: Count
    data: DataVersion
    epochs: tuple[Epoch, ...]
    salt: Salt = b""
    """It hides the update in its commitment, and is the trainer's part of the round's seed."""
    cost: Cost = 0.0
    """In privacy, of this release."""
    shares: Shares | None = None
    """In a summed job. There `model` is masked, so the message goes out at once."""


class UpdateCommitment(Value, frozen=True, tag="update commitment"):
    update: Digest
    """From `commitment_to`."""


class ListedCommitment(Value, frozen=True, array_like=True):
    """A signed UpdateCommitment, without what its job and round imply."""

    trainer: Name
    update: Digest
    signature: Signature


class CommitmentList(Value, frozen=True, tag="commitment list"):
    """Those that a witness had when its wait for them ended."""

    commitments: Annotated[tuple[ListedCommitment, ...], Meta(max_length=MAX_PARTICIPANTS)]


class Withdrawal(Value, frozen=True, tag="withdrawal"):
    """From a restored home: it has lost the update that it committed to, so nobody need wait."""


class Absence(Value, frozen=True, tag="absence"):
    """Nobody need wait for this part of a site's work. A reason could tell of its data."""

    duty: Duty
    number: Annotated[int, Meta(ge=1, le=MAX_NOTICES)]
    """Each even one takes back the one before."""


class Unmasking(Value, frozen=True, tag="unmasking"):
    """A member's shares of the masks that are left in its group's sum."""

    shares: bytes


class MaskSeeds(Value, frozen=True, tag="mask seeds"):
    """The seeds that those shares give. Anyone can check them against the group's updates."""

    group: Name
    seeds: bytes


class GroupSum(Value, frozen=True):
    """The mean of a group's updates, which is tested and averaged as one."""

    group: Name
    seeds: bytes
    model: Digest
    model_bytes: Count
    """0 if there is no sum, because a masked update is malformed."""
    inspection: Inspection


class Slice(Value, frozen=True, array_like=True):
    """A file with a part of an average."""

    model: Digest
    size: Count


class Attestation(Value, frozen=True, tag="attestation"):
    """What a member of a panel has found, for the sites that lack the panel's inputs."""

    work: Digest
    """Of the step and its inputs."""
    inspections: tuple[Inspection, ...] = ()
    slices: tuple[Slice, ...] = ()


class AssignedUpdate(Value, frozen=True):
    trainer: Name
    message_id: Digest = field(name="letter")
    inspection: Inspection
    salt: Salt = b""


class Assignment(Value, frozen=True, tag="assignment"):
    """The updates to test, in member order. The tasks follow from them by the job's rules."""

    updates: Annotated[tuple[AssignedUpdate, ...], Meta(max_length=MAX_PARTICIPANTS)] = field(
        name="offers"
    )
    sums: Annotated[tuple[GroupSum, ...], Meta(max_length=MAX_PARTICIPANTS)] = ()
    """In a summed job, whose `updates` are the masked ones of these groups."""

    @property
    def id(self) -> bytes:
        """The same whichever aggregator sends it, so that finished tests carry over."""
        return digest("assignment", self)


class Report(Value, frozen=True, tag="report"):
    """Signed when the tests end, and kept secret until the ledger has the round's close."""

    assignment: Digest
    tallies: tuple[Tally, ...]
    salt: Digest
    data: Annotated[bytes, Meta(max_length=16)] = b""
    """Only reports from version 0.1.0 have this."""
    costs: ReportCosts | None = None
    """In privacy, of this release."""


class Commitment(Value, frozen=True, tag="commitment"):
    assignment: Digest
    report: Digest | None
    """From `commitment_to`. None if the site has too few examples to report."""


class Proposal(Value, frozen=True, tag="proposal"):
    """A sealed Close or Record, exactly as the aggregator would write it to the ledger."""

    stage: Stage
    revision: Count
    sealed: bytes


class Endorsement(Value, frozen=True, tag="endorsement"):
    proposal: Digest
    signature: Signature
    """Over `endorsement_digest`, for the contract to check."""


Message = (
    Update
    | UpdateCommitment
    | CommitmentList
    | Withdrawal
    | Absence
    | Unmasking
    | MaskSeeds
    | Attestation
    | Assignment
    | Report
    | Commitment
    | Proposal
    | Endorsement
)
M_co = TypeVar("M_co", bound=Message, covariant=True)
M = TypeVar("M", bound=Message)

AUTHOR_ROLE: dict[type, Role] = {
    Update: "trainer",
    UpdateCommitment: "trainer",
    CommitmentList: "witness",
    Withdrawal: "trainer",
    Unmasking: "trainer",
    MaskSeeds: "witness",
    Attestation: "witness",
    Assignment: "aggregator",
    Report: "tester",
    Commitment: "tester",
    Proposal: "aggregator",
    Endorsement: "witness",
}


class Close(Value, frozen=True):
    assignment: Assignment
    commitments: dict[Name, Digest]
    """The id of each tester's signed message."""

    @property
    def message_ids(self) -> tuple[bytes, ...]:
        return (
            *(update.message_id for update in self.assignment.updates),
            *self.commitments.values(),
        )


class Source(Value, frozen=True):
    """One assigned update, as the round's record ties it to the global model."""

    model: Digest
    data: DataVersion
    weight: Count
    """0 if it was refused or held out."""
    group: str = ""
    """In a summed job. The model and the weight are then those of this group's sum."""
    panel: Count = 0
    """From 1, in a round with panels. Its members keep each other's updates."""


class Record(Value, frozen=True):
    model: Digest
    model_bytes: Count
    sources: dict[Name, Source]
    reports: dict[Name, Digest]
    """The id of each tester's signed message."""
    verdict: Digest
    """Covers the verdict, with its credits, and the standing that the next round starts from."""
    keepers: tuple[Name, ...] = ()
    copies: Count = 1
    """How many of those witnesses must keep each update: so many that one of them is honest."""
    seed: bytes = b""
    """Of the round's draws. The next round's takes it in."""

    @property
    def candidates(self) -> dict[str, Source]:
        """By trainer or, in a summed job, by group."""
        return {source.group or trainer: source for trainer, source in self.sources.items()}

    def keepers_of(self, trainer: str) -> tuple[str, ...]:
        """Not the trainer itself, if that can be helped."""
        if trainer in self.sources and (panel := self.sources[trainer].panel):
            mates = (name for name, source in self.sources.items() if source.panel == panel)
            return tuple(sorted({*mates} - {trainer}))
        order = sorted(self.keepers, key=lambda keeper: keeper == trainer)
        return tuple(order[: self.copies])


class EpochLog(Value, frozen=True):
    """What a trainer's provenance entry seals beside the data version."""

    model: Digest
    epochs: tuple[Epoch, ...]

    @classmethod
    def of(cls, update: Update) -> "EpochLog":
        """Its hashes are salted: before the cut-off, a cheat could commit to a bare one."""

        def salted(model: bytes) -> bytes:
            return digest("model", update.salt, model) if update.salt else model

        return cls(
            salted(update.model), tuple(Epoch(salted(e.model), e.tally) for e in update.epochs)
        )


class Envelope(Value, frozen=True):
    """A signed message as it travels and is stored. Any member may relay it."""

    format: Literal[1]
    author: Name
    job: Digest
    round: Count
    body: Annotated[bytes, Meta(max_length=MAX_MESSAGE_BYTES)]
    signature: Signature


@dataclass(frozen=True, eq=False)
class SignedMessage(Generic[M_co]):
    """A decoded envelope. `round.validate.check_message` checks that `signer` is the author."""

    id: bytes
    signer: bytes
    message: M_co
    envelope: Envelope

    @property
    def author(self) -> str:
        return self.envelope.author

    def __hash__(self) -> int:
        return hash(self.id)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SignedMessage) and other.id == self.id


Messages = Mapping[bytes, SignedMessage[Message]]
"""By id."""


def sign(
    domain: Domain, signer: Signer, author: str, job: bytes, round: int, message: M
) -> SignedMessage[M]:
    body = encode(message)
    name = digest("message", domain, job, round, author, body)
    envelope = Envelope(1, author, job, round, body, signer.sign(name))
    return SignedMessage(name, signer.address, message, envelope)


def read(domain: Domain, envelope: Envelope) -> SignedMessage[Message]:
    """Raises InvalidError."""
    # In-process nodes read the same small messages. Large ones would fill the cache.
    return (_read_small if len(envelope.body) < 4096 else _read)(domain, envelope)


def _read(domain: Domain, envelope: Envelope) -> SignedMessage[Message]:
    name = digest("message", domain, envelope.job, envelope.round, envelope.author, envelope.body)
    message = decode(cast(type[Message], Message), envelope.body)
    if encode(message) != envelope.body:
        raise InvalidError("the message is not in its one encoding")  # It could be padded.
    return SignedMessage(name, recover(name, envelope.signature), message, envelope)


_read_small = lru_cache(maxsize=1024)(_read)


def commitment_to(signed: SignedMessage[Message]) -> bytes:
    """A message's id covers its author, round and salt. Hashed again, it cannot be asked for."""
    if isinstance(signed.message, Update) and signed.message.shares:
        return signed.id  # A masked update is no secret, and its group must be able to ask for it.
    return digest("commitment", signed.id)


def slot(message: Message) -> tuple[object, ...]:
    """An honest member signs one message for each slot of a round; two are proof of a fault."""
    match message:
        case Update():
            return ("update",)
        case UpdateCommitment():
            return ("update commitment",)
        case CommitmentList():
            return ("commitment list",)
        case Withdrawal():
            return ("withdrawal",)
        case Absence(duty, number):
            return ("absence", duty, number)
        case Unmasking():
            return ("unmasking",)
        case MaskSeeds(group):
            return ("mask seeds", group)
        case Attestation(work):
            return ("attestation", work)
        case Assignment(updates):
            return ("assignment", len(updates))
        case Report(assignment):
            return ("report", assignment)
        case Commitment(assignment):
            return ("commitment", assignment)
        case Proposal(stage, revision):
            return (stage, revision)
        case Endorsement(proposal, signature):
            return ("endorsement", proposal, signature)
