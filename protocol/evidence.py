"""What a round's rules take in and give out."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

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
    testers: tuple[str, ...] = ()
    """The panel that tests it, if not every tester does."""

    def is_for(self, tester: str) -> bool:
        return not self.testers or tester in self.testers


SCORE_SCALE = 2**16
LARGE_GAIN = 0.05
"""A patient who gains this much in the Brier score counts in full, and for no more."""
BASE_WEIGHT = 0.25
"""The committed model differs far more from the average than the others, and so needs less say."""

Signed = Annotated[int, Meta(ge=-(2**53), le=2**53)]
Cost = Annotated[float, Meta(ge=0, le=1000)]


class Details(Value, frozen=True):
    """What a tally may have beside its sums."""

    score: Signed | None = None
    """From `scaled_score`; higher is better. `roles/scores.py` says what it measures."""
    patients: Count = 0
    """How many the score is a mean over."""
    spreads: Annotated[tuple[Annotated[float, Meta(ge=0, le=1e40)], ...], Meta(max_length=16)] = ()
    """The variance of each sum; for a loo or with task, of its difference from the average's."""
    classes: tuple[Signed, ...] = ()
    """With a private report's first task: the site's patients in each class."""


_NO_DETAILS = Details()


class Tally(Value, frozen=True, array_like=True):
    """One tester's result on one task. In a private job every number has noise."""

    examples: Count
    sums: Annotated[tuple[Signed, ...], Meta(max_length=16)]
    """For each of the workload's metrics, in order."""
    more: Count | Details = 0
    """Version 0.1.0 had a number here."""

    @property
    def details(self) -> Details:
        return self.more if isinstance(self.more, Details) else _NO_DETAILS

    def with_details(self, **changes: Any) -> "Tally":
        return replace(self, more=replace(self.details, **changes))


def scaled_score(total: float, patients: int) -> int:
    return round(total / max(patients, 1) * SCORE_SCALE)


class ReportCosts(Value, frozen=True):
    """What each part of a private report costs in privacy, which sets its noise."""

    figure: Cost
    """The held-out patients pay this, and all patients the rest."""
    harm: Cost = 0.0
    lesson: Cost = 0.0
    probe: Cost = 0.0
    classes: Cost = 0.0

    @property
    def of_all_patients(self) -> float:
        return self.harm + self.lesson + self.probe + self.classes

    @staticmethod
    def lesson_scale(solos: int) -> float:
        """A patient has a lesson from every update, so each takes so many times the noise."""
        return math.sqrt(max(solos / 4, 1))


class Evidence(Value, frozen=True, kw_only=True):
    """All that one round's verdict rests on. Exact tallies lie within their metrics' bounds."""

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
    rounds: int = 1
    """Those of the job that train."""
    costs: ReportCosts | None = None
    """Of each report, in a private job."""
    has_panels: bool = False
    """Whether the job has, in the rounds that follow no dispute."""
    classes: Count = 0
    cross_entropy: bool = False
    data: dict[str, bytes] = {}
    """Only traces from version 0.1.0 have these three."""


class Standing(Value, frozen=True):
    """What the rules carry from round to round. A job starts with `Standing()`."""

    excluded_testers: dict[str, str] = {}
    held_out_trainers: dict[str, str] = {}
    memory: bytes = b""
    """The judging rule's own."""
    disputed: bool = False
    """Whether the next round goes without panels, so that every site tests every update."""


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
    """Those that stand accused, each with the reason in plain words."""
    held_out_trainers: dict[str, str] = {}
    """Likewise; those whose update was malformed are among them."""
    unused_updates: dict[str, str] = {}
    """The other updates that do not count, and why. This accuses nobody."""
    quality: dict[str, Estimate] = {}
    """By metric, pooled, for the model that the round started from."""
    quality_range: dict[str, tuple[float, float]] = {}
    """What the honest testers' pool may be, if as many as are tolerated have lied."""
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
    class_counts: dict[str, tuple[int, ...]] = {}
    """By tester, in a private job: its last noisy counts, which its next report starts from."""
