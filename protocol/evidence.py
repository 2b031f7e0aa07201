"""What a round's rules take in and give out."""

from collections.abc import Iterable
from typing import Annotated, Literal

from msgspec import Meta

from fedjury.protocol.codec import Count, Name, Value
from fedjury.protocol.job import Metric, Participant


class Candidate(Value, frozen=True):
    """A well-formed update, as far as the rules may know it."""

    trainer: Name
    examples: Count
    """As the trainer claims."""
    step: float | None = None
    """Euclidean distance of its parameters from the committed model's; the same bits everywhere."""
    members: tuple[Name, ...] = ()
    """In a summed job, where `trainer` names a group: the sites whose updates make up its sum."""


TaskKind = Literal["base", "global", "loo", "with", "solo", "subset", "probe"]


class Task(Value, frozen=True):
    """A recipe for a model: a weighted mean of updates, with noise if it is a probe."""

    kind: TaskKind
    subject: str = ""
    """The trainer that a loo, with or solo task is about; else a label."""
    weights: dict[str, int] = {}
    """By trainer. None at all means the last committed model."""
    noise: float = 0.0
    """Added to each trainable tensor, as a multiple of that tensor's root mean square."""
    noise_key: bytes = b""
    examples: Count = 0
    """Test on at most this many examples, the same for every task; 0 for all."""


LEVELLED = Metric("levelled-loss", 2**20, 2**17, False)


class Tally(Value, frozen=True, array_like=True):
    """One tester's result on one task: a sum for each of the workload's metrics, in order."""

    examples: Count
    sums: Annotated[tuple[Count, ...], Meta(max_length=16)]
    levelled: Annotated[int, Meta(ge=0, le=LEVELLED.ceiling)] = 0
    """A classifier's mean loss once its lean to some classes is taken out; 0 if there is none.

    It is evidence on updates only, and is not pooled.
    """


class NoisyReport(Value, frozen=True, array_like=True):
    """What a tester releases in a private job, in place of tallies: sums over its patients."""

    sums: tuple[Annotated[int, Meta(ge=-(2**53), le=2**53)], ...]
    """In units of 1/1024."""

    @classmethod
    def of(cls, values: Iterable[float]) -> "NoisyReport":
        return cls(tuple(round(1024 * value) for value in values))

    def value(self, place: int) -> float:
        return self.sums[place] / 1024


class Evidence(Value, frozen=True, kw_only=True):
    """All that one round's verdict rests on. Tallies lie within their metrics' bounds."""

    round: int
    seed: bytes
    roster: tuple[Participant, ...]
    metrics: tuple[Metric, ...]
    candidates: tuple[Candidate, ...]
    """In member order; none in the test-only round that ends a job."""
    refused: dict[str, str] = {}
    """Trainers whose update was malformed, and why."""
    tasks: tuple[Task, ...]
    """None if the job has turned testing off."""
    reports: dict[str, tuple[Tally, ...]]
    """By tester, one tally for each task."""
    withheld: tuple[str, ...] = ()
    """Testers that committed to a report and did not reveal a valid one."""
    classes: Count = 0
    """How many, if the workload is a classifier."""
    cross_entropy: bool = False
    """Whether the metric named loss is known to be the plain cross-entropy."""
    data: dict[str, bytes] = {}
    """By tester: a mark that changes when its data does.

    Empty, unless the committed model is the very average that was tested in the last round.
    """
    noisy: dict[str, NoisyReport] = {}
    """By tester, in a private job, where `reports` is empty."""
    report_cost: float = 0.0
    """Of each of those."""
    last: bool = False
    """Whether this is the test-only round that ends the job."""


class Standing(Value, frozen=True):
    """What the rules carry from round to round. A job starts with `Standing()`."""

    excluded_testers: dict[str, str] = {}
    held_out_trainers: dict[str, str] = {}
    memory: bytes = b""
    """The judging rule's own."""


class Estimate(Value, frozen=True):
    """A figure with its 95% interval."""

    value: float
    low: float
    high: float


class Verdict(Value, frozen=True, kw_only=True):
    round: int
    weights: dict[str, int]
    """The updates that make the next model. With none, the model stays as it is."""
    excluded_testers: dict[str, str] = {}
    """Each with the reason, in plain words."""
    held_out_trainers: dict[str, str] = {}
    """Likewise; refused updates are among them."""
    quality: dict[str, Estimate] = {}
    """By metric, pooled, for the model that the round started from."""
    agreement: dict[str, float] = {}
    """Each scored tester's Correlated Agreement."""
    contributions: dict[str, Estimate] = {}
    """By trainer: how much better the average is with its update, in the first metric."""
    credits: dict[str, int] = {}
    """By member: the round's reward for training and for testing."""
    site_quality: dict[str, dict[str, float]] = {}
    """By tester and metric: each site's own figure beside `quality`, an excluded site's too."""
    task_quality: dict[str, tuple[float, ...]] = {}
    """By metric, pooled, for each of the round's tasks."""
    leave_one_out: dict[str, dict[str, Estimate]] = {}
    """By metric and trainer: `contributions` in every metric. Positive always means better."""
    shapley: dict[str, dict[str, Estimate]] = {}
    """Likewise, if the plan sampled subsets of the trainers."""
    reputation: dict[str, float] = {}
    """Each of the round's testers, from 0 (out) to 1 (nothing against it)."""
    capped_testers: dict[str, str] = {}
    """Testers that counted for less than they reported, and why."""
    capped_trainers: dict[str, str] = {}
    """Likewise."""
