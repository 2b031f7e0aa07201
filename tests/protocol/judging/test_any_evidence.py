"""No evidence within the bounds can break a judge."""

import json
import random

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from fedjury.protocol.codec import decode, encode
from fedjury.protocol.evidence import (
    Candidate,
    Details,
    Evidence,
    ReportCosts,
    Standing,
    Tally,
    Verdict,
)
from fedjury.protocol.job import Metric
from fedjury.protocol.judging.jury import Jury
from fedjury.protocol.judging.memory import recall
from fedjury.protocol.judging.plan import JuryPlanner
from fedjury.protocol.judging.published import NoJudge, PublishedJudge, PublishedPlanner

SIZES = (0, 1, 2, 30, 1000, 2**53)
STEPS = (None, 0.0, 1e-300, 1.0, 1.0, 1e300)
METRICS = (
    Metric("accuracy", 1, 1, True),
    Metric("loss", 8192, 1024, False),
    Metric("errors", 1, 1, False),
    Metric("wide", 2**20, 1, True),
    Metric("narrow", 1, 2**20, False),
)


def report(chance, tasks, metrics, private):
    size, style = chance.choice(SIZES[chance.random() > 0.1 :]), chance.randrange(5)

    def tally():
        examples = chance.choice(SIZES[1:]) if style == 4 else size
        tops = [min(examples * metric.ceiling, 2**53) for metric in metrics]
        sums = [
            (0, top, chance.choice((0, top)), chance.randint(0, top))[min(style, 3)] for top in tops
        ]
        sums = [chance.choice((own, -own, 2**53)) if private else own for own in sums]
        score = chance.choice((None, 0, 1, -(2**53), 2**53, chance.randint(-(2**16), 2**16)))
        spreads = tuple(chance.choice((0, 1e-300, 1, 1e40)) for _ in metrics) * (style % 2)
        return Tally(examples, tuple(sums), Details(score, chance.choice(SIZES), spreads))

    return tuple(tally() for _ in tasks)


@pytest.mark.filterwarnings("error")
@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(
    seed=st.integers(0, 2**32),
    metrics=st.lists(st.sampled_from(METRICS), min_size=1, max_size=2, unique=True),
    planner=st.sampled_from([JuryPlanner(), JuryPlanner(permutations=2), PublishedPlanner()]),
    judge=st.sampled_from([Jury()] * 4 + [NoJudge(), PublishedJudge(delta="learned")]),
)
def test_every_verdict_is_finite_encodable_and_blind_to_order(seed, metrics, planner, judge):
    chance, standing = random.Random(seed), Standing()
    costs = chance.choice((None, ReportCosts(1e-9, 1e-9, 1e-9, 1e-9, 1e-9), ReportCosts(1.0)))
    for round in (1, 2, 3):
        trainers, testers = (sorted(chance.sample("abcdefg", chance.randint(0, 7))) for _ in "ab")
        candidates = tuple(
            Candidate(n, chance.choice(SIZES), chance.choice(STEPS)) for n in trainers
        )
        tasks = planner.plan(standing, candidates, (), b"")
        reports = {name: report(chance, tasks, metrics, costs) for name in testers}
        evidence = Evidence(
            round=round,
            seed=b"",
            roster=(),
            metrics=tuple(metrics),
            candidates=candidates,
            tasks=tasks,
            reports=reports,
            costs=costs,
        )
        backwards = replace(evidence, reports=dict(reversed(reports.items())))
        outcome = judge.judge(standing, evidence)
        assert encode(outcome) == encode(judge.judge(standing, backwards))
        standing, verdict = decode(tuple[Standing, Verdict], encode(outcome))
        json.dumps(msgspec.to_builtins([verdict, recall(standing)]), allow_nan=False)
        assert set(verdict.weights) <= set(trainers) - set(verdict.held_out_trainers)
        for metric in metrics:
            if figure := verdict.quality.get(metric.name):
                assert 0 <= figure.low <= figure.value <= figure.high
                assert figure.high <= metric.ceiling / metric.scale
