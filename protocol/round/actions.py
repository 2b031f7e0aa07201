"""What a round asks of its node. Each is tried until it succeeds or is no longer wanted."""

from dataclasses import dataclass, field
from functools import cached_property

from fedjury.protocol.codec import digest
from fedjury.protocol.ledger import Settle
from fedjury.protocol.messages import (
    Assignment,
    ListedCommitment,
    Message,
    Record,
    SignedMessage,
    Update,
)
from fedjury.protocol.privacy.secure_sum import Dealt
from fedjury.protocol.round.context import RoundStart
from fedjury.protocol.round.results import Judgement

ReportIds = tuple[tuple[str, bytes], ...]
"""Testers and their reports' ids, sorted."""


@dataclass(frozen=True)
class Sign:
    """Sign a message and add it to the state. Only what is in the state, and saved, is sent."""

    message: Message


@dataclass(frozen=True)
class Send:
    peer: str
    signed: SignedMessage[Message]


@dataclass(frozen=True)
class FetchMessages:
    names: tuple[bytes, ...]
    source: str
    settled: bool
    """Whether the ledger names them, or as yet only the source."""


@dataclass(frozen=True)
class FetchKey:
    fingerprint: bytes
    source: str


@dataclass(frozen=True)
class TrainUpdate:
    """Train from the round's base, and sign the Update."""


@dataclass(frozen=True)
class EnterProvenance:
    """Write this site's provenance entry for its update."""

    update: SignedMessage[Update]
    commitments: tuple[ListedCommitment, ...] = field(default=(), compare=False)


@dataclass(frozen=True)
class RevealUpdate:
    """Let peers fetch this site's update."""

    update: Update


@dataclass(frozen=True)
class InspectUpdate:
    """Fetch an update's model and add its Inspection to the state."""

    signed: SignedMessage[Message]


@dataclass(frozen=True)
class UnmaskSum:
    """Sign the Unmasking for these contributors to this site's group."""

    dealt: Dealt = field(compare=False)


@dataclass(frozen=True)
class OpenSum:
    """Add up a group's masked updates, and add the GroupSum to the state."""

    group: str
    seeds: bytes
    updates: tuple[SignedMessage[Update], ...] = field(compare=False)


@dataclass(frozen=True)
class RunTests:
    """Run an assignment's tasks, and sign the Report."""

    assignment: Assignment


@dataclass(frozen=True)
class JudgeReports:
    """Add the Judgement of these reports to the state."""

    reports: ReportIds


@dataclass(frozen=True)
class Input:
    """An update or a slice, with the weights of the updates in it, and whom to ask for it first."""

    model: bytes
    size: int
    weights: tuple[int, ...]
    holder: str


@dataclass(frozen=True)
class AveragePanel:
    """Average a panel's updates, and add so many slices of that to the state."""

    inputs: tuple[Input, ...]
    count: int

    @cached_property
    def work(self) -> bytes:
        return digest("average", [(x.model, x.weights) for x in self.inputs], self.count)


@dataclass(frozen=True)
class MergeSlices:
    """Average the same slice from each panel, and add the merged one to the state."""

    inputs: tuple[Input, ...]

    @cached_property
    def work(self) -> bytes:
        return digest("merge", [(x.model, x.weights) for x in self.inputs])


@dataclass(frozen=True)
class BuildModel:
    """Average the updates as that Judgement says, and add the Record to the state."""

    reports: ReportIds
    inputs: tuple[Input, ...]
    joins: bool = False
    """Whether panels have done the averaging, so that the inputs are its merged slices."""


@dataclass(frozen=True)
class Submit:
    """Write a close or a record, with its quorum of signatures, to the ledger."""

    settle: Settle


@dataclass(frozen=True)
class Recheck:
    """Verify this node's files and do its work again, before a member is accused by the result."""

    member: str


@dataclass(frozen=True)
class Accuse:
    """Keep signed messages that prove a member's fault."""

    member: str
    reason: str
    proof: tuple[SignedMessage[Message], ...]


@dataclass(frozen=True)
class Finish:
    """Get the committed model and save the round."""

    record: Record = field(compare=False)
    judgement: Judgement = field(compare=False)
    next_start: RoundStart = field(compare=False)
    evidence: tuple[bytes, ...]
    """The messages that the round rests on."""


Action = (
    Sign
    | Send
    | FetchMessages
    | FetchKey
    | TrainUpdate
    | EnterProvenance
    | RevealUpdate
    | InspectUpdate
    | UnmaskSum
    | OpenSum
    | RunTests
    | JudgeReports
    | AveragePanel
    | MergeSlices
    | BuildModel
    | Submit
    | Recheck
    | Accuse
    | Finish
)
