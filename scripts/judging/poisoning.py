"""Whole jobs with harmful trainers, where each verdict shapes the next round's training."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from fedjury.protocol.evidence import Evidence, Standing, Verdict
from fedjury.protocol.judging.jury import Jury
from fedjury.protocol.judging.plan import JuryPlanner
from fedjury.roles.attacks.reports import Attack, AttackContext
from fedjury.scripts.judging.corpus import Labels
from fedjury.scripts.judging.federation import Federation, Setting, draw_examples, site
from fedjury.scripts.judging.network import METRICS


@dataclass(frozen=True)
class Outcome:
    accuracy: float
    """Of the final model, on the whole test set."""
    verdicts: tuple[Verdict, ...]


def judged(
    setting: Setting,
    holdings: Sequence[Labels],
    seed: int,
    rounds: int,
    conduct: Mapping[str, str],
    liars: Mapping[str, Attack],
    start: int = 1,
) -> Outcome:
    """Every site trains and tests, under the default rules. Conduct begins in round `start`."""
    federation = Federation(setting, holdings, seed)
    rng = np.random.default_rng(seed)
    sizes = [min(max(len(held) // 4, 25), 300) for held in holdings]
    drawn = draw_examples(setting.corpus.test_labels, federation.mixes, sizes, rng)
    standing, verdicts = Standing(), []
    for round in range(1, rounds + 1):
        candidates = federation.train(round, conduct if round >= start else {})
        tasks = JuryPlanner().plan(standing, candidates, (), rng.bytes(32))
        reports = {site(n): report for n, report in enumerate(federation.reports(tasks, drawn))}
        for name, attack in liars.items():
            scene = AttackContext(round, METRICS, tasks, reports[name], coalition=frozenset(liars))
            reports[name] = attack(scene, rng)
        evidence = Evidence(
            round=round,
            seed=b"",
            roster=(),
            metrics=METRICS,
            classes=setting.corpus.classes,
            candidates=candidates,
            tasks=tasks,
            reports=reports,
            cross_entropy=True,
            data=dict.fromkeys(reports, b""),
        )
        standing, verdict = Jury().judge(standing, evidence)
        federation.model = federation.average(verdict.weights)
        verdicts.append(verdict)
    return Outcome(federation.accuracy(), tuple(verdicts))


def averaged(
    setting: Setting,
    holdings: Sequence[Labels],
    seed: int,
    rounds: int,
    conduct: Mapping[str, str],
    absent: Sequence[str] = (),
    start: int = 1,
) -> float:
    """The final accuracy of plain averaging, without the `absent` sites."""
    federation = Federation(setting, holdings, seed)
    for round in range(1, rounds + 1):
        candidates = federation.train(round, conduct if round >= start else {})
        weights = {c.trainer: c.examples for c in candidates if c.trainer not in absent}
        federation.model = federation.average(weights)
    return federation.accuracy()
