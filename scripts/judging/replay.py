"""Record honest training once; then draw testers and replay attacks on it without training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedjury.protocol.evidence import Candidate, Evidence, Standing, Task, Verdict
from fedjury.protocol.judging.caps import MEDIAN_MULTIPLE, update_weights
from fedjury.protocol.judging.plan import JuryPlanner
from fedjury.protocol.rules import Judge
from fedjury.roles.attacks.reports import Attack, AttackContext
from fedjury.roles.data.partition import dirichlet
from fedjury.scripts.judging.corpus import Labels
from fedjury.scripts.judging.federation import (
    Federation,
    Mixes,
    Results,
    Setting,
    draw_examples,
    site,
    split,
    tallies,
)
from fedjury.scripts.judging.network import METRICS

FOREIGN_NOISE = np.geomspace(0.2, 2.5, 12).tolist()
LAYOUTS = ("jury", "foreign", "accuracy-only", "loo-only")
"""Our own plan, and three that `fedjury score` may be given: with probes of unknown strength,
the same without loss, and the paper's tasks alone, without loss."""


@dataclass(frozen=True)
class Round:
    candidates: tuple[Candidate, ...]
    tasks: tuple[Task, ...]
    results: Results

    def laid_out(self, layout: str) -> "Round":
        def wanted(task: Task) -> bool:
            if layout == "jury":
                return not task.subject.startswith("foreign")
            if layout == "loo-only":
                return task.kind in ("global", "loo")
            return task.kind != "base" and not task.subject.startswith(("probe", "copy"))

        columns = [column for column, task in enumerate(self.tasks) if wanted(task)]
        tasks = [self.tasks[column] for column in columns]
        if layout != "jury":
            tasks = [Task(task.kind, task.subject, noise=min(task.noise, 1)) for task in tasks]
        metrics = 2 if layout in ("jury", "foreign") else 1
        results = np.ascontiguousarray(self.results[:, columns, :metrics])
        return Round(self.candidates, tuple(tasks), results)


@dataclass(frozen=True)
class Recording:
    data: str
    skew: float
    labels: Labels
    mixes: Mixes
    rounds: tuple[Round, ...]

    def laid_out(self, layout: str) -> "Recording":
        return replace(self, rounds=tuple(round.laid_out(layout) for round in self.rounds))


def record(setting: Setting, skew: float, seed: int, rounds: int) -> Recording:
    corpus = setting.corpus
    holdings = split(corpus.train_labels, setting.trainers, skew, np.random.default_rng(seed))
    federation = Federation(setting, holdings, seed)
    recorded = []
    for number in range(1, rounds + 1):
        candidates = federation.train(number, {})
        weights = update_weights(candidates, (), MEDIAN_MULTIPLE)
        tasks = JuryPlanner().plan(Standing(), candidates, (), f"{seed} {number}".encode())
        tasks += tuple(
            Task(
                "probe",
                f"foreign-{rung}",
                weights,
                noise * setting.sturdiness,
                f"{seed} {number} {rung}".encode(),
            )
            for rung, noise in enumerate(FOREIGN_NOISE)
        )
        recorded.append(Round(candidates, tasks, federation.test(tasks)))
        federation.model = federation.average(weights)
    return Recording(setting.name, skew, corpus.test_labels, federation.mixes, tuple(recorded))


@dataclass(frozen=True)
class Panel:
    """Testers drawn from a recording's test set."""

    examples: dict[str, Labels]
    mixes: Mixes
    liars: frozenset[str]


def draw_panel(
    recording: Recording, testers: int, size: int, liars: int, rng: np.random.Generator
) -> Panel:
    """Sites of about `size` examples. Those that also train test on the same mix of classes."""
    mixes = dirichlet(recording.skew, testers, recording.mixes.shape[1], rng)
    both = min(testers, len(recording.mixes)) if rng.random() < 0.5 else 0
    mixes[:both] = recording.mixes[:both]
    sizes = np.maximum(size * rng.lognormal(0, 0.35, testers), 10).astype(int).tolist()
    names = [site(n) if n < both else f"t{n:03}" for n in range(testers)]
    drawn = draw_examples(recording.labels, mixes, sizes, rng)
    lying = frozenset(names[n] for n in rng.choice(testers, liars, replace=False))
    return Panel(dict(zip(names, drawn, strict=True)), mixes, lying)


def replay(
    rounds: Sequence[Round], panel: Panel, attack: Attack, judge: Judge, rng: np.random.Generator
) -> Iterator[tuple[Evidence, Verdict]]:
    standing = Standing()
    verdict = None
    last_tasks: tuple[Task, ...] = ()
    for number, round in enumerate(rounds, 1):
        metrics = METRICS[: round.results.shape[2]]
        reports = {}
        for name, examples in panel.examples.items():
            if name in panel.liars:
                tested = examples[: max(int(len(examples) * attack.effort), 1)]
                truth = tallies(round.results[tested], round.tasks)
                scene = AttackContext(
                    number, metrics, round.tasks, truth, last_tasks, verdict, panel.liars
                )
                reports[name] = attack(scene, rng)
            else:
                reports[name] = tallies(round.results[examples], round.tasks)
        evidence = Evidence(
            round=number,
            seed=rng.bytes(32),
            roster=(),
            metrics=metrics,
            candidates=round.candidates,
            tasks=round.tasks,
            reports=reports,
            cross_entropy=True,
            data=dict.fromkeys(reports, b""),
        )
        standing, verdict = judge.judge(standing, evidence)
        last_tasks = round.tasks
        yield evidence, verdict
