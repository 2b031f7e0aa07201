"""An operator's requests to a node, and the answers."""

from fedjury.node.admin.draft import Draft
from fedjury.node.admin.motions import Ballot
from fedjury.node.admin.tokens import Card
from fedjury.node.config.settings import Access
from fedjury.node.store.account import Terms
from fedjury.node.transport.wire import GetChunk, GetKey, GetMessages
from fedjury.protocol.codec import Name, Value
from fedjury.protocol.job import Job
from fedjury.protocol.ledger import Motion
from fedjury.protocol.work import DataChecked


class GetStatus(Value, frozen=True, tag="status"):
    """Answered with a Status."""


class MakeInvitation(Value, frozen=True, tag="invite"):
    """Answered with the token, at once. Other members may yet have to vote."""

    name: str = ""
    hours: float = 72


class SubmitJob(Value, frozen=True, tag="submit"):
    """Answered with the Job."""

    draft: Draft
    nonce: bytes = b""
    """Fixed only to repeat an experiment; by default random."""
    beyond_policy: bool = False


class Retrain(Value, frozen=True, tag="retrain"):
    """Answered with the Job that goes on from this one."""

    job: bytes
    reason: str
    added: tuple[str, ...] = ()


class ReviewJob(Value, frozen=True, tag="review"):
    """Answered with a Review of the job that awaits this site's consent."""

    selector: str = ""
    only_show: bool = False
    """Then it may be one that has ended."""


class ApproveJob(Value, frozen=True, tag="approve"):
    """Answered with a Review."""

    job: bytes
    beyond_policy: bool = False


class CancelJob(Value, frozen=True, tag="cancel"):
    """Answered with a Ballot."""

    selector: str = ""


class PurgeJob(Value, frozen=True, tag="purge"):
    """Answered with a Purge."""

    selector: str
    deployed: bool = False
    """Whether its model goes even if it is in use."""
    force: bool = False
    """Whether updates go even if they cannot be handed on."""


class Refetch(Value, frozen=True, tag="refetch"):
    """Get the model files that this site has lost. Answered with how many came."""


class CastVote(Value, frozen=True, tag="vote"):
    """Answered with a Ballot."""

    motion: Motion


class SupportMotion(Value, frozen=True, tag="support"):
    """Answered with a Ballot."""

    id: str


class ReplaceKeys(Value, frozen=True, tag="replace-keys"):
    """Answered with the new ledger address."""


class MeetMember(Value, frozen=True, tag="meet"):
    """Answered with the number of ledger entries that this site then has."""

    card: Card


class WithdrawFromJob(Value, frozen=True, tag="withdraw"):
    """Answered with a Departed."""

    selector: str = ""


class LeaveFederation(Value, frozen=True, tag="leave"):
    """Answered with a Departed."""


class RevokeInvitation(Value, frozen=True, tag="revoke"):
    """Answered with its id."""

    selector: str


class DismissAuditor(Value, frozen=True, tag="dismiss"):
    """Answered with the job's id."""

    auditor: str
    selector: str = ""


class MoveFederation(Value, frozen=True, tag="move"):
    """Answered with a Moving, at once. With no leader, it takes this site's agreement back."""

    leader: str
    access: Access | None = None
    abandon: bool = False


class Relay(Value, frozen=True, tag="relay"):
    """Ask a peer for evidence over the daemon's own link. Answered with the peer's bytes."""

    peer: str
    request: GetMessages | GetKey | GetChunk


Command = (
    GetStatus
    | MakeInvitation
    | SubmitJob
    | Retrain
    | ReviewJob
    | ApproveJob
    | CancelJob
    | PurgeJob
    | Refetch
    | CastVote
    | SupportMotion
    | ReplaceKeys
    | MeetMember
    | WithdrawFromJob
    | LeaveFederation
    | RevokeInvitation
    | DismissAuditor
    | MoveFederation
    | Relay
)


class Departed(Value, frozen=True, kw_only=True, omit_defaults=False):
    job: bytes | None
    recorded: bool
    """Whether the ledger shows it yet."""
    hosts_ledger: bool


class Moving(Value, frozen=True, kw_only=True):
    moves: int
    """How many the federation has made before."""
    needed: int
    running: bool
    already: bool = False
    """Whether this site had followed that move before its operator asked for it."""


class Review(Value, frozen=True, kw_only=True, omit_defaults=False):
    id: bytes
    job: Job
    submitter: Name
    consented: bool
    waiting_for: tuple[str, ...]
    """The sites that have yet to approve."""
    state: str
    terms: Terms
    size: DataChecked | None = None
    """Of this site's data, which is read only while a private job awaits its consent."""
    problem: str = ""
    """Why that data does not fit the job."""
    newcomers: dict[str, str] = {}
    """As in the status, those who submit the job or are on its roster."""


class Purge(Value, frozen=True, kw_only=True, omit_defaults=False):
    job: bytes
    files: int
    size: int
    """Of the files that have gone, in bytes."""
    handed_on: int
    abandoned: int
    """Updates that this site kept for others, and could not hand on."""
    in_use: bool
    """Whether the job's model is still deployed."""
    kept: dict[str, str]
    """The models that stay, by their hash in hex, and why."""


class JobStatus(Value, frozen=True, kw_only=True, omit_defaults=False):
    id: bytes
    job: Job | None
    """None until its key has reached this site."""
    submitter: str
    state: str
    rounds_done: int
    model: bytes | None = None
    """The last committed one."""
    phase: str = ""
    aggregator: str = ""
    waiting_for: tuple[str, ...] = ()
    reasons: dict[str, str] = {}
    """For each of those, what is known of it."""
    notices: tuple[str, ...] = ()
    """What the last verdict held against this site."""
    faults: tuple[str, ...] = ()
    """Members' faults of which this site keeps signed proof."""
    halted: str = ""
    failed: str = ""
    """Why it has ended without training anything."""
    declined: str = ""
    """Why this site has not put its model to use."""


class Status(Value, frozen=True, kw_only=True, omit_defaults=False):
    member: str
    running: bool = True
    """If not, all else is as the daemon last saw it."""
    removed: bool = False
    jobs: tuple[JobStatus, ...]
    linked: tuple[str, ...] = ()
    offline: dict[str, str]
    """Peers with no link, and why."""
    troubles: tuple[str, ...]
    motions: tuple[Ballot, ...] = ()
    """Those that await this site's vote."""
    deployed: str = ""
    """The model that this site has put to use."""
    dashboard: str = ""
    halted: str = ""
    left: bool = False
    """Whether this site's operator has left the federation."""
    moving: str = ""
    """Where a move to another ledger stands."""
    newcomers: dict[str, str] = {}
    """The fingerprint of each member that has joined after this site, and in no job with it."""
