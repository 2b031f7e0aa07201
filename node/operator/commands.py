"""An operator's requests to a node, and the answers."""

from fedjury.node.operator.draft import Draft
from fedjury.protocol.codec import Value
from fedjury.protocol.job import Job
from fedjury.protocol.ledger import Motion


class GetStatus(Value, frozen=True, tag="status"):
    """Answered with a Status."""


class MakeInvitation(Value, frozen=True, tag="invite"):
    """Answered with the token."""

    name: str = ""
    hours: float = 72


class SubmitJob(Value, frozen=True, tag="submit"):
    """Answered with the Job."""

    draft: Draft
    nonce: bytes = b""
    """Fixed only to repeat an experiment; by default random."""


class ApproveJob(Value, frozen=True, tag="approve"):
    """Answered with the Job."""

    job: bytes


class CastVote(Value, frozen=True, tag="vote"):
    """Answered with a Ballot."""

    motion: Motion


Command = GetStatus | MakeInvitation | SubmitJob | ApproveJob | CastVote


class JobStatus(Value, frozen=True, kw_only=True, omit_defaults=False):
    id: bytes
    job: Job | None
    """None until its key has reached this site."""
    submitter: str
    state: str
    rounds_done: int
    phase: str = ""
    aggregator: str = ""
    waiting_for: tuple[str, ...] = ()
    halted: str = ""


class Status(Value, frozen=True, kw_only=True, omit_defaults=False):
    member: str
    jobs: tuple[JobStatus, ...]
    offline: dict[str, str]
    """Peers with no link, and why."""
    troubles: tuple[str, ...]
    halted: str = ""
