"""Made-up rounds in which the right answer is known, from Python's stable random stream."""

import random

from fedjury.protocol.evidence import Candidate, Evidence, Standing, Tally
from fedjury.protocol.job import Metric
from fedjury.protocol.judging.jury import Jury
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


def honest(tester, tasks, poisoners=(), examples=200):
    """Each example has a difficulty, and a model gets those right that are within its skill."""
    chance = random.Random(tester)
    difficulties = [chance.random() for _ in range(examples)]
    report = []
    for task in tasks:
        level = skill(task, poisoners)
        level += random.Random(f"{tester} {task.weights} {task.noise_key}").random() / 100
        right = sum(difficulty < level for difficulty in difficulties)
        report.append(Tally(examples, (right, int(examples * 3000 * (1 - level)))))
    return tuple(report)


def noisy(report, seed):
    chance = random.Random(seed)
    return tuple(
        Tally(t.examples, (int(chance.random() * t.examples), *t.sums[1:])) for t in report
    )


class Court:
    """Runs rounds under the default rules and keeps the standing."""

    def __init__(self, sites=SITES, judge=None, roster=()):
        self.sites, self.judge, self.roster = sites, judge or Jury(), roster
        self.standing, self.round, self.data = Standing(), 0, {}

    def hear(self, poisoners=(), lies=None, absent=(), withheld=(), steps=None, sizes=None):
        """`lies` maps a tester to a function of (its true report, the tasks)."""
        self.round += 1
        seed = bytes([self.round])
        candidates = tuple(
            Candidate(name, (sizes or {}).get(name, 100), (steps or {}).get(name, 1.0))
            for name in self.sites
        )
        tasks = JuryPlanner().plan(self.standing, candidates, self.roster, seed)
        present = [name for name in self.sites if name not in (*absent, *withheld)]
        reports = {name: honest(name, tasks, poisoners) for name in present}
        reports |= {name: lie(reports[name], tasks) for name, lie in (lies or {}).items()}
        self.evidence = Evidence(
            round=self.round,
            seed=seed,
            roster=self.roster,
            metrics=METRICS,
            candidates=candidates,
            tasks=tasks,
            reports=reports,
            withheld=tuple(withheld),
            data=dict(self.data),
        )
        self.standing, verdict = self.judge.judge(self.standing, self.evidence)
        return verdict
