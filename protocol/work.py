"""Requests to a site's worker, and its answers. Models go in and out as hashes."""

from fedjury.protocol.codec import Count, Digest, Value
from fedjury.protocol.evidence import ReportCosts, Tally, Task
from fedjury.protocol.job import WorkloadSpec
from fedjury.protocol.tuning import Tuning


class Prepare(Value, frozen=True, tag="prepare"):
    """Complete a workload's spec for a new job, and store the starting model."""

    workload: WorkloadSpec
    seed: int
    weights: str = ""
    """A file on the submitter's machine that holds starting weights. It is no part of the job."""
    start: Digest | None = None
    """Or an earlier job's model to start from, with that job's workload."""
    privacy_cost: float = 0.0
    """If not 0, the job's. A part of it may go on filling in settings from the submitter's data."""
    validates: bool = False
    """Whether the weights are to be tested as they are, so that nothing may be guessed for them."""


class Prepared(Value, frozen=True, tag=True):
    workload: WorkloadSpec
    model: Digest
    model_bytes: Count
    settings_cost: float = 0.0
    update_bytes: Count = 0


class CheckData(Value, frozen=True, tag="survey"):
    """Check that this site runs the job's workload, and read its data for the job."""

    job: Digest
    workload: WorkloadSpec
    parent: Digest | None = None
    """The job that this one retrains, whose site-local tensors it goes on from."""
    private: bool = False
    added: tuple[str, ...] = ()
    """Newly labelled data that the job learns from, beside what its parent did."""


class DataChecked(Value, frozen=True, tag=True):
    """The site can do its part. The counts are for its own operator."""

    patients: Count = 0
    """Those that it trains on."""
    parameters: Count = 0
    """Those that are trained."""


class Train(Value, frozen=True, tag="train"):
    """Train from `base`. The same request on the same data gives the same update."""

    job: Digest
    workload: WorkloadSpec
    round: int
    base: Digest
    seed: int
    class_counts: tuple[int, ...] = ()
    privacy_cost: float = 0.0
    """If not 0, training is private, and its noise makes every update another."""
    rounds: int = 1
    trainers: int = 1
    """How many the job has of each."""


class Epoch(Value, frozen=True):
    """The model after one local epoch, and how it did on the site's own test examples."""

    model: Digest
    tally: Tally | None
    """None at a site with too few test examples to report."""


class DataVersion(Value, frozen=True):
    root: Digest
    """Of a Merkle tree over the examples' content, each with a secret salt."""
    examples: Count
    time: Count
    """When the site read them, in seconds since 1970."""


class Trained(Value, frozen=True, tag=True):
    model: Digest
    examples: Count
    data: DataVersion
    epochs: tuple[Epoch, ...]


class Evaluate(Value, frozen=True, tag="evaluate"):
    """Build each task's model from the updates and test it on this site's test examples."""

    job: Digest
    workload: WorkloadSpec
    round: int
    base: Digest
    updates: dict[str, Digest]
    tasks: tuple[Task, ...]
    final: bool = False
    """Whether this is the test-only round that ends the job."""
    costs: ReportCosts | None = None
    """If given, the report is private."""
    class_counts: tuple[int, ...] = ()
    """From this site's last private report."""


class Evaluated(Value, frozen=True, tag=True):
    tallies: tuple[Tally, ...]
    """One for each task, or none at a site with too few test examples to report."""


class CountClasses(Value, frozen=True, tag="count-classes"):
    """Count this site's examples of each class."""

    job: Digest
    workload: WorkloadSpec
    privacy_cost: float = 0.0
    """If not 0, patients are counted, with noise."""
    seat: tuple[int, int] = (0, 1)
    """For a job's statistics: the site's place among those that count, and their number."""


class Summarise(Value, frozen=True, tag="summarise"):
    """Count the final model's answers and scores, as `roles.classifier.summary` lays them out."""

    job: Digest
    workload: WorkloadSpec
    model: Digest
    privacy_cost: float = 0.0
    """If not 0, patients are counted, with noise."""


class Counted(Value, frozen=True, tag=True):
    """Private: it may leave the site only inside a secure sum."""

    values: tuple[int, ...]


class Assess(Value, frozen=True, tag="assess"):
    """Test a job's models for this site's own use."""

    job: Digest
    workload: WorkloadSpec
    models: tuple[Digest, ...]
    path: str = ""
    """Labelled data, all of which is used; by default, the examples this site never trained on."""
    since: tuple[Digest, ...] = ()
    """Roots of data versions whose examples are to be left out."""
    trained_on: bool = False
    """Whether to use those that it trained on too."""
    tuning: Tuning = Tuning()
    headlines: bool = False
    """Whether to give these too."""
    balance: bool = False
    """Whether a classifier's is balanced accuracy even if no class is rare."""
    rival: Digest | None = None
    """Another job of this workload, on whose examples the models are tested instead."""


class Measurement(Value, frozen=True):
    examples: Count
    sums: tuple[int, ...]
    squares: tuple[int, ...]
    independent: float
    """How many unrelated examples these are worth, if one patient's are all alike."""
    classes: tuple[int, ...] = ()
    right: tuple[int, ...] = ()
    """A classifier's examples, and its right answers, by true class."""


class Headline(Value, frozen=True):
    """The one figure by which a site judges a model."""

    name: str
    higher_is_better: bool
    value: float
    constant: float
    """That of the best answer that is the same for all."""
    is_clear: bool
    """Whether the model beats that answer by more than chance."""
    can_tell: bool
    """Whether the patients are enough to tell the two apart."""
    patients: Count


class Assessed(Value, frozen=True, tag=True):
    measurements: tuple[Measurement, ...]
    """One for each model."""
    version: Digest
    """The root of all that was read, for a later request's `since`."""
    class_counts: tuple[int, ...] = ()
    """Of all that was read."""
    headlines: tuple[Headline, ...] = ()
    """One for each model, if they were asked for and there are examples."""


MAX_REFUSAL = 120
"""Characters. A refusal can quote an update's own text, and must not make a close too large."""


class Inspection(Value, frozen=True):
    """What anyone who holds an update and its base finds, bit for bit."""

    refusal: str = ""
    """Why the update is malformed, naming the tensor; empty if it is not."""
    step: float = 0.0
    """Euclidean distance of its parameters from the base's."""

    @classmethod
    def refused(cls, reason: str) -> "Inspection":
        return cls(reason[:MAX_REFUSAL])


Request = Prepare | CheckData | Train | Evaluate | CountClasses | Summarise | Assess
Answer = Prepared | DataChecked | Trained | Evaluated | Counted | Assessed
