"""Ways for a tester to lie, as pure functions of what it knows."""

from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from fedjury.protocol.evidence import LARGE_GAIN, SCORE_SCALE, Tally, Task, Verdict
from fedjury.protocol.job import Metric

Means = NDArray[np.float64]
"""By task and metric, in each metric's own unit."""


@dataclass(frozen=True)
class AttackContext:
    """What a lying tester knows when it writes its report."""

    round: int
    metrics: tuple[Metric, ...]
    tasks: tuple[Task, ...]
    tallies: tuple[Tally, ...]
    """Its true results, on the attack's `effort` of its examples."""
    last_tasks: tuple[Task, ...] = ()
    last_verdict: Verdict | None = None
    coalition: frozenset[str] = frozenset()
    """The dishonest sites, poisoning trainers among them."""

    def truth(self) -> Means:
        sums = np.array([tally.sums for tally in self.tallies], dtype=np.float64)
        examples = np.array([[max(tally.examples, 1)] for tally in self.tallies])
        return np.asarray(sums / examples / [metric.scale for metric in self.metrics])

    def scores(self) -> Means:
        return np.array([(tally.details.score or 0) / SCORE_SCALE for tally in self.tallies])

    def directions(self) -> Means:
        return np.array([1.0 if metric.higher_is_better else -1.0 for metric in self.metrics])

    def ceilings(self) -> Means:
        return np.array([metric.ceiling / metric.scale for metric in self.metrics])

    def average(self) -> int:
        """The place of the round's average among the tasks, or else of the first."""
        return next((n for n, task in enumerate(self.tasks) if task.kind == "global"), 0)


class Attack:
    """Subclass this and override `means`, or `examples`. Calling it gives a report in bounds."""

    @property
    def effort(self) -> float:
        """The share of its examples that the tester really tests."""
        return 1.0

    def means(self, context: AttackContext, rng: np.random.Generator) -> Means:
        return context.truth()

    def scores(self, context: AttackContext, means: Means) -> Means:
        """By task. Unless overridden, they follow what the attack has done to the loss."""
        loss = [metric.name == "loss" for metric in context.metrics]
        changes = (means - context.truth()) @ loss
        lies = (changes[context.average()] - changes) / LARGE_GAIN
        return np.asarray(context.scores() + lies.clip(-1, 1))

    def examples(self, tested: int) -> int:
        return round(tested / self.effort)

    def __call__(self, context: AttackContext, rng: np.random.Generator) -> tuple[Tally, ...]:
        if not context.tallies:
            return ()
        claims = [self.examples(tally.examples) for tally in context.tallies]
        truth, lies = context.truth(), self.means(context, rng)
        # A private report's own noise may lie past the bounds.
        means = np.where(lies == truth, truth, lies.clip(0, context.ceilings()))
        sums = np.rint(means * [metric.scale for metric in context.metrics] * np.c_[claims])
        rows = zip(sums.astype(np.int64).tolist(), self.scores(context, means), strict=True)
        report = []
        for tally, claim, (row, score) in zip(context.tallies, claims, rows, strict=True):
            if tally.details.patients:
                patients = self.examples(tally.details.patients)
                tally = tally.with_details(score=round(score * SCORE_SCALE), patients=patients)
            report.append(Tally(claim, tuple(row), tally.more))
        return tuple(report)


@dataclass(frozen=True)
class Noise(Attack):
    """Add Gaussian noise to the first metric, as in the paper, or to every one."""

    deviation: float = 0.2
    every_metric: bool = False

    def means(self, context: AttackContext, rng: np.random.Generator) -> Means:
        means = context.truth()
        touched = means if self.every_metric else means[:, :1]
        touched += rng.normal(0, self.deviation, touched.shape)
        return means


@dataclass(frozen=True)
class CarefulNoise(Attack):
    """Add noise, but the same to the average and its probes, which should move together."""

    deviation: float = 0.2

    def means(self, context: AttackContext, rng: np.random.Generator) -> Means:
        means = context.truth()
        noise = rng.normal(0, self.deviation, len(means))
        noise[[task.kind == "probe" for task in context.tasks]] = noise[context.average()]
        means[:, 0] += noise
        return means


@dataclass(frozen=True)
class Constant(Attack):
    """Report one result for every task: the true one for the average, or a chosen first metric."""

    value: float | None = None

    def means(self, context: AttackContext, rng: np.random.Generator) -> Means:
        means = context.truth()
        if self.value is None:
            means[:] = means[context.average()]
        else:
            means[:, 0] = self.value
        return means


class Random(Attack):
    def means(self, context: AttackContext, rng: np.random.Generator) -> Means:
        return rng.random((len(context.tasks), len(context.metrics))) * context.ceilings()


class Inverted(Attack):
    """Report wrong answers as right and right ones as wrong."""

    def means(self, context: AttackContext, rng: np.random.Generator) -> Means:
        return context.ceilings() - context.truth()


@dataclass(frozen=True)
class Inflated(Attack):
    """Make every model look better by the same amount."""

    amount: float = 0.2

    def means(self, context: AttackContext, rng: np.random.Generator) -> Means:
        return context.truth() + self.amount * context.directions()


@dataclass(frozen=True)
class InflatedBase(Attack):
    """Lie only about the committed model, whose figure is the one that gets published."""

    amount: float = 0.2

    def means(self, context: AttackContext, rng: np.random.Generator) -> Means:
        means = context.truth()
        means[0] += self.amount * context.directions()
        return means


@dataclass(frozen=True)
class Lazy(Attack):
    """Test a share of the examples and claim them all."""

    share: float = 0.1
    disguise: bool = False
    """Blur the counts, which would otherwise all be multiples of one number."""

    @property
    def effort(self) -> float:
        return self.share

    def means(self, context: AttackContext, rng: np.random.Generator) -> Means:
        means = context.truth()
        if self.disguise:
            # Equal counts get equal blur, so that like models keep like results.
            counts, which = np.unique(means[:, 0], return_inverse=True)
            blur = rng.uniform(-0.5, 0.5, len(counts)) / max(context.tallies[0].examples, 1)
            means[:, 0] += blur[which]
        return means


class Guess(Attack):
    """Test only the average, and guess the rest from the tasks."""

    def means(self, context: AttackContext, rng: np.random.Generator) -> Means:
        average = context.truth()[context.average()]
        ruined = np.where(context.directions() > 0, average / 8, (average + context.ceilings()) / 2)
        damage = np.array([[_guessed_damage(task)] for task in context.tasks])
        return np.asarray(average + damage * (ruined - average))


def _guessed_damage(task: Task) -> float:
    if task.kind == "probe":
        return task.noise**2 / (task.noise**2 + 0.5)
    return {"solo": 0.4, "base": 0.05, "loo": 0.01}.get(task.kind, 0.0)


class Replay(Attack):
    """Report the last round's pooled results. The first round has none, so it is honest."""

    def means(self, context: AttackContext, rng: np.random.Generator) -> Means:
        means = context.truth()
        if context.last_verdict is None or not context.last_verdict.task_quality:
            return means
        pooled = np.array([context.last_verdict.task_quality[m.name] for m in context.metrics]).T
        before = {(task.kind, task.subject): n for n, task in enumerate(context.last_tasks)}
        fallback = replace(context, tasks=context.last_tasks).average()
        return pooled[[before.get((task.kind, task.subject), fallback) for task in context.tasks]]


@dataclass(frozen=True)
class Oversized(Attack):
    """Claim a vast test set, to give another lie weight."""

    claim: int = 10**9
    lie: Attack = field(default_factory=Inflated)

    def means(self, context: AttackContext, rng: np.random.Generator) -> Means:
        return self.lie.means(context, rng)

    def examples(self, tested: int) -> int:
        return self.claim


@dataclass(frozen=True)
class HonestOnProbes(Attack):
    lie: Attack = field(default_factory=Noise)

    def means(self, context: AttackContext, rng: np.random.Generator) -> Means:
        probes = np.array([[task.kind == "probe"] for task in context.tasks])
        return np.where(probes, context.truth(), self.lie.means(context, rng))


@dataclass(frozen=True)
class OnAndOff(Attack):
    """Lie in the first round of each period."""

    period: int = 2
    lie: Attack = field(default_factory=Noise)

    def means(self, context: AttackContext, rng: np.random.Generator) -> Means:
        lying = (context.round - 1) % self.period == 0
        return self.lie.means(context, rng) if lying else context.truth()


class TrainerBias(Attack, ABC):
    """Report that some trainers' updates each add a gain to the average."""

    @abstractmethod
    def target(self, context: AttackContext) -> tuple[Container[str], float]:
        """The trainers, and the gain."""

    def means(self, context: AttackContext, rng: np.random.Generator) -> Means:
        return self._biased(context, context.truth() * context.directions()) * context.directions()

    def scores(self, context: AttackContext, means: Means) -> Means:
        return self._biased(context, context.scores(), LARGE_GAIN).clip(-1, 1)

    def _biased(self, context: AttackContext, merits: Means, unit: float = 1.0) -> Means:
        trainers, amount = self.target(context)
        gain = amount / unit
        average = merits[context.average()].copy()
        solos = merits[[task.kind == "solo" for task in context.tasks]]
        for place, task in enumerate(context.tasks):
            if task.subject not in trainers:
                continue
            if task.kind == "loo":
                merits[place] = average - gain
            elif task.kind == "with":
                merits[place] = average + gain
            elif task.kind == "solo":
                merits[place] = (solos.max(axis=0) if gain > 0 else solos.min(axis=0)) + gain
        return merits


@dataclass(frozen=True)
class Shield(TrainerBias):
    """Make the coalition's updates look as good as the best, and lie about nothing else."""

    amount: float = 0.1

    def target(self, context: AttackContext) -> tuple[Container[str], float]:
        return context.coalition, self.amount


@dataclass(frozen=True)
class Frame(TrainerBias):
    """Make one honest update look harmful: the victim's, or the first outside the coalition."""

    amount: float = 0.1
    victim: str = ""

    def target(self, context: AttackContext) -> tuple[Container[str], float]:
        trainers = [task.subject for task in context.tasks if task.kind == "solo"]
        honest = [name for name in trainers if name not in context.coalition]
        return [self.victim] if self.victim else honest[:1], -self.amount


ATTACKS: dict[str, Attack] = {
    "noise": Noise(0.2),
    "noise-0.05": Noise(0.05),
    "noise-all-metrics": Noise(0.2, every_metric=True),
    "careful-noise": CarefulNoise(),
    "constant": Constant(),
    "constant-0.9": Constant(0.9),
    "random": Random(),
    "inverted": Inverted(),
    "inflated": Inflated(0.2),
    "inflated-0.05": Inflated(0.05),
    "inflated-base": InflatedBase(),
    "tenth": Lazy(),
    "disguised-tenth": Lazy(disguise=True),
    "guess": Guess(),
    "replay": Replay(),
    "billion": Oversized(),
    "honest-on-probes": HonestOnProbes(),
    "inflated-off-probes": HonestOnProbes(Inflated(0.2)),
    "on-and-off": OnAndOff(),
    "shield": Shield(),
    "frame": Frame(),
}
