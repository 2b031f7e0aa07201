"""Reports from real runs in which an honest site is easily taken for a liar."""

from fedjury.protocol.evidence import Candidate, Evidence, Standing, Tally
from fedjury.protocol.job import Metric, Participant
from fedjury.protocol.judging.jury import Jury
from fedjury.protocol.judging.plan import JuryPlanner

# GhostNet under the fair sampler: base, global, three loo, three solo and three probes.
EXAMPLES = {"s0": 174, "s1": 239, "s2": 186}
CORRECT = {
    "s0": [64, 92, 88, 96, 95, 83, 89, 90, 0, 8, 47],
    "s1": [100, 145, 143, 141, 144, 129, 149, 131, 9, 16, 82],
    "s2": [72, 98, 98, 105, 105, 98, 102, 97, 5, 18, 68],
}
LOSS = {
    "s0": [0.97, 0.8601, 0.8587, 0.8334, 0.8338, 0.9837, 0.8708, 0.8367, 31.8, 30.53, 23.36],
    "s1": [1.92, 1.9367, 1.8555, 1.9314, 1.9197, 1.9792, 1.703, 1.9126, 30.54, 29.86, 21.02],
    "s2": [1.68, 1.6607, 1.6325, 1.6316, 1.6319, 1.686, 1.4551, 1.6606, 30.7, 28.9, 20.3],
}


def report(site):
    results = list(zip(CORRECT[site], LOSS[site], strict=True))
    results += [(0, 32)] * 4 + [results[1]] * 5
    size = EXAMPLES[site]
    return tuple(Tally(size, (right, round(loss * size * 1024))) for right, loss in results)


def test_a_weighted_loss_that_stands_still_over_four_models_accuses_nobody():
    roster = tuple(Participant(site, ("trainer", "tester")) for site in EXAMPLES)
    candidates = tuple(Candidate(site, 800, 1.0) for site in EXAMPLES)
    evidence = Evidence(
        round=1,
        seed=b"",
        roster=roster,
        metrics=(Metric("accuracy", 1, 1, True), Metric("loss", 32 * 1024, 1024, False)),
        candidates=candidates,
        tasks=JuryPlanner().plan(Standing(), candidates, roster, b""),
        reports={site: report(site) for site in EXAMPLES},
    )
    assert Jury().judge(Standing(), evidence)[1].reputation == dict.fromkeys(EXAMPLES, 1.0)
