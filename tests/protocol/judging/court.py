"""Made-up rounds in which the right answer is known, from Python's stable random stream."""

import random

from msgspec.structs import replace

from fedjury.protocol.evidence import SCORE_SCALE, Candidate, Details, Evidence, Standing, Tally
from fedjury.protocol.job import Metric
from fedjury.protocol.judging.jury import Jury
from fedjury.protocol.judging.panel_tasks import shared_out, tasks_of, widened
from fedjury.protocol.judging.plan import JuryPlanner

METRICS = (Metric("accuracy", 1, 1, True), Metric("loss", 8192, 1024, False))
SITES = tuple(f"s{number}" for number in range(7))


def skill(task, poisoners):
    """The accuracy of a task's model."""
    if not task.weights:
        return 0.7 / (1 + task.noise * task.noise) + 0.1
    total = sum(task.weights.values())
    poison = sum(task.weights.get(name, 0) for name in poisoners) / total
    alone = 0.05 * (len(task.weights) == 1)
    return (0.75 - alone - 0.7 * poison) / (1 + task.noise * task.noise) + 0.1


def honest(tester, tasks, poisoners=(), flippers=(), examples=200):
    """Each example has a difficulty, and a model gets those right that are within its skill.

    Poisoners only do harm. Flippers also teach wrong labels.
    """
    chance = random.Random(tester)
    difficulties = [chance.random() for _ in range(examples)]
    harmful, report = {*poisoners, *flippers}, []
    for task in tasks:
        level = skill(task, harmful)
        score = level - skill(tasks[min(1, len(tasks) - 1)], harmful)
        if task.kind == "solo":
            score = -0.8 if task.subject in flippers else 0.2
        level += random.Random(f"{tester} {task.weights} {task.noise_key}").random() / 100
        right = sum(difficulty < level for difficulty in difficulties)
        sums = (right, int(examples * 3000 * (1 - level)))
        report.append(Tally(examples, sums, Details(round(score * SCORE_SCALE), examples)))
    return tuple(report)


def guessing(report, tasks):
    chance = random.Random(tasks[-1].noise_key)
    return tuple(replace(t, sums=(int(chance.random() * t.examples), t.sums[1])) for t in report)


def constant(report, tasks):
    return tuple(replace(tally, sums=report[0].sums) for tally in report)


def slanted(**opinions):
    """A lie that gives these trainers' updates the best (1) or the worst (-1) of scores."""

    def lie(report, tasks):
        return tuple(
            tally.with_details(
                score=opinions[task.subject] * (-1 if task.kind == "loo" else 1) * 10**9,
                patients=10**6,
            )
            if task.subject in opinions
            else tally
            for task, tally in zip(tasks, report, strict=True)
        )

    return lie


class Court:
    """Runs rounds under the default rules and keeps the standing."""

    def __init__(self, sites=SITES, judge=None, roster=(), planner=None):
        self.sites, self.judge, self.roster = sites, judge or Jury(), roster
        self.planner = planner or JuryPlanner()
        self.standing, self.round = Standing(), 0

    def hear(
        self, poisoners=(), flippers=(), lies=None, absent=(), steps=None, sizes=None, panels=()
    ):
        """`lies` maps a tester to a function of (its true report, the tasks)."""
        self.round += 1
        seed = bytes([self.round])
        present = [name for name in self.sites if name not in absent]
        candidates = tuple(
            Candidate(name, (sizes or {}).get(name, 100), (steps or {}).get(name, 1.0))
            for name in present
        )
        tasks = self.planner.plan(self.standing, candidates, self.roster, seed)
        tasks = shared_out(tasks, panels, self.round == 1) if panels else tasks
        own = {name: tasks_of(name, tasks) for name in present}
        reports = {name: honest(name, own[name], poisoners, flippers) for name in present}
        reports |= {name: lie(reports[name], own[name]) for name, lie in (lies or {}).items()}
        reports = {name: widened(name, tasks, report) for name, report in reports.items()}
        self.evidence = Evidence(
            round=self.round,
            seed=seed,
            roster=self.roster,
            metrics=METRICS,
            candidates=candidates,
            tasks=tasks,
            reports=reports,
            rounds=10,
            has_panels=bool(panels),
        )
        self.standing, verdict = self.judge.judge(self.standing, self.evidence)
        return verdict
