"""What a round asks of its node. Each is tried until it succeeds or is no longer wanted."""

from dataclasses import dataclass, field

from fedjury.protocol.ledger import Settle
from fedjury.protocol.messages import Assignment, Letter, Message, Record
from fedjury.protocol.round.terms import Judgement, Opening

Reports = tuple[tuple[str, bytes], ...]
"""Testers and their letters, sorted."""


@dataclass(frozen=True)
class Say:
    """Sign a message, save it and put it on the board. Only what is on the board is sent."""

    message: Message


@dataclass(frozen=True)
class Send:
    peer: str
    letter: Letter[Message]


@dataclass(frozen=True)
class FetchLetters:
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
    """Train from the round's base, and say the Update."""


@dataclass(frozen=True)
class InspectUpdate:
    """Fetch an update's model and put its Inspection on the board."""

    letter: Letter[Message]


@dataclass(frozen=True)
class RunTests:
    """Run an assignment's tasks, and say the Report."""

    assignment: Assignment


@dataclass(frozen=True)
class JudgeReports:
    """Put the Judgement of these reports on the board."""

    reports: Reports


@dataclass(frozen=True)
class BuildModel:
    """Average the updates as that Judgement says, and put the Record on the board."""

    reports: Reports


@dataclass(frozen=True)
class Submit:
    settle: Settle


@dataclass(frozen=True)
class Accuse:
    """Keep signed letters that prove a member's fault."""

    member: str
    reason: str
    proof: tuple[Letter[Message], ...]


@dataclass(frozen=True)
class Finish:
    """Get the committed model and save the round."""

    record: Record = field(compare=False)
    judgement: Judgement = field(compare=False)
    following: Opening = field(compare=False)
    evidence: tuple[bytes, ...]
    """The letters that the round rests on."""


Action = (
    Say
    | Send
    | FetchLetters
    | FetchKey
    | TrainUpdate
    | InspectUpdate
    | RunTests
    | JudgeReports
    | BuildModel
    | Submit
    | Accuse
    | Finish
)
