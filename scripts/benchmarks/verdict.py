"""A verdict for 1,000 testers and 100 tasks."""

import statistics
import time
from collections.abc import Iterator
from functools import partial

import numpy as np

from fedjury.protocol import rules
from fedjury.protocol.evidence import Candidate, Evidence, Standing, Tally, Task
from fedjury.protocol.job import Metric, Participant
from fedjury.scripts.benchmarks.context import BenchContext
from fedjury.scripts.benchmarks.results import Figure, Measure, Target

TESTERS, TASKS = 1000, 100
METRICS = (Metric("accuracy", 1, 1, True), Metric("loss", 8192, 1024, False))


def verdict(bench: BenchContext) -> Iterator[Measure]:
    name = f"a verdict for {TESTERS:,} testers and {TASKS} tasks"
    yield Measure(name, "s", Target("under", 1), partial(_time, bench.sizes.repeats))


def _time(repeats: int) -> Figure:
    judge = rules.resolve("judge", rules.newest("judge", "jury"))
    standing, times = Standing(), []
    for round in range(1, repeats + 1):
        evidence = synthetic_round(standing, round, TESTERS, TASKS)
        start = time.perf_counter()
        standing, found = judge.judge(standing, evidence)
        times.append(time.perf_counter() - start)
    note = f"median of {repeats} rounds of {len(evidence.tasks)} tasks; "
    return Figure(statistics.median(times), f"{note}{len(found.excluded_testers)} excluded")


def synthetic_round(standing: Standing, round: int, testers: int, tasks: int) -> Evidence:
    """The default plan, with enough trainers for so many tasks. Every tenth tester guesses."""
    random, seed = np.random.default_rng(round), round.to_bytes(32)
    roster = tuple(Participant(f"site-{n}", ("trainer", "tester")) for n in range(testers))
    planner = rules.resolve("plan", rules.newest("plan", "jury"))
    candidates: list[Candidate] = []
    planned: tuple[Task, ...] = ()
    while len(planned) < tasks:
        candidates.append(Candidate(roster[len(candidates)].member, 500, 1.0))
        planned = planner.plan(standing, candidates, roster, seed)
    skill = np.array([0.1 + 0.6 / (1 + 4 * task.noise**2) for task in planned])
    skill += random.normal(0, 0.005, len(planned)) * [task.kind != "probe" for task in planned]
    reports = {}
    for number, participant in enumerate(roster):
        examples = 30 + number % 170
        # An example is answered rightly by every model whose skill passes its difficulty.
        correct = np.searchsorted(np.sort(random.random(examples)), skill)
        if number % 10 == 9:
            correct = random.integers(0, examples, len(planned))
        losses = 300 * examples + 2000 * (examples - correct)
        sums = zip(correct.tolist(), losses.tolist(), strict=True)
        reports[participant.member] = tuple(Tally(examples, pair) for pair in sums)
    return Evidence(
        round=round,
        seed=seed,
        roster=roster,
        metrics=METRICS,
        candidates=tuple(candidates),
        tasks=planned,
        reports=reports,
    )
