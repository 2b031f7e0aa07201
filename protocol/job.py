"""A job: who takes part, on which workload, from which model, under which rules."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from fedjury.protocol.codec import Count, Digest, Name, Value, digest

MAX_PARTICIPANTS = 2000
MAX_COLLUDERS = 9
"""More would take groups too large for a secure sum."""

Privacy = Literal["private", "summed", "open"]
Role = Literal["trainer", "tester", "aggregator", "witness"]


class Participant(Value, frozen=True):
    """A member's place in a job. Every aggregator is a witness too."""

    member: Name
    roles: tuple[Role, ...]
    train_size: Count = 0
    """The most training examples that the members let this site count; 0 if none was agreed."""
    test_size: Count = 0
    """The same for test examples."""


class Metric(Value, frozen=True):
    """A summable figure. One example adds an integer in 0..ceiling; `scale` of them make 1.0."""

    name: Name
    ceiling: Annotated[int, Meta(ge=1, le=2**20)]
    scale: Annotated[int, Meta(ge=1, le=2**20)]
    higher_is_better: bool


class WorkloadSpec(Value, frozen=True):
    """Names a workload and a data alias. Each site resolves both itself."""

    name: Name
    data: Name
    settings: dict[str, Any]
    metrics: Annotated[tuple[Metric, ...], Meta(max_length=16)] = ()
    fingerprint: bytes = b""
    """What every site's own copy of the workload must hash to."""
    classes: tuple[str, ...] = ()
    """Their names, if it is a classifier."""
    wants_class_counts: bool = False
    """Whether its training needs the sites' pooled class counts."""
    statistics: Count = 0
    """If not 0, the job trains nothing: its sites only pool so many counts about their data."""
    survival: bool = False
    """Whether it predicts the time to an event, so that its final figure is a concordance."""


class Rule(Value, frozen=True):
    """Names installed code. What one name and version computes never changes."""

    name: Name
    version: Count
    params: dict[str, Any] = {}


class Rules(Value, frozen=True):
    recruit: Rule
    plan: Rule
    judge: Rule
    average: Rule


class Job(Value, frozen=True, kw_only=True):
    format: Literal[1, 2]
    name: Name
    nonce: bytes
    """Keeps the id, which the ledger shows, from confirming a guess at the job."""
    roster: Annotated[tuple[Participant, ...], Meta(min_length=1, max_length=MAX_PARTICIPANTS)]
    """Its order is the member order in which models are summed."""
    workload: WorkloadSpec
    rules: Rules
    model: Digest
    model_bytes: Count
    rounds: Annotated[int, Meta(ge=0, le=1_000_000)]
    """Rounds that train. One more follows, which only tests. With none, the job validates."""
    seed: Count
    testing: bool = True
    patience: Count = 0
    """End after so many rounds in which the pooled loss reached no new low; 0 never does."""
    grace: Annotated[float, Meta(gt=0, le=86_400)] = 30.0
    """The least seconds that a round waits for a site that has just gone offline.

    The other least waits are in proportion to it.
    """

    figures: bool = False
    """Whether a classifier's final confusion matrix and scores are pooled, by a secure sum."""
    parent: Digest | None = None
    """The job whose model this one retrains."""
    reason: Annotated[str, Meta(max_length=1000)] = ""
    """Why it does."""
    privacy: Privacy = "open"
    privacy_cost: Annotated[float, Meta(ge=0, le=1000)] = 0.0
    """Of all that one site releases in a private job; `privacy.accounting` turns it into ε."""
    settings_cost: Annotated[float, Meta(ge=0, le=1000)] = 0.0
    """The part of it that the submitter spent on filling in the settings from its data."""
    colluders: Annotated[int, Meta(ge=0, le=MAX_COLLUDERS)] = 0
    """How many sites together can learn no single update of a summed job. It sizes the groups."""
    panels: bool = False
    """Whether each round shares its updates out among panels, as `protocol.panels` says."""

    @property
    def id(self) -> bytes:
        return digest("job", self)

    @property
    def is_retired(self) -> bool:
        """Whether fedjury 0.1.0 made it. Such a job can be read, but runs no further round."""
        return self.format == 1

    @property
    def pools_class_counts(self) -> bool:
        """Only training needs them."""
        return self.workload.wants_class_counts and bool(self.rounds)

    def members(self, role: Role) -> tuple[str, ...]:
        return tuple(participant.member for participant in self.roster if role in participant.roles)
