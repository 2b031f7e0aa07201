import math
import random
from itertools import permutations

import numpy as np
import pytest
from msgspec.structs import replace

from fedjury.protocol.codec import digest
from fedjury.protocol.evidence import SCORE_SCALE, Candidate, ReportCosts, Standing, Tally
from fedjury.protocol.job import Participant
from fedjury.protocol.judging import accuse, memory
from fedjury.protocol.judging.jury import Jury
from fedjury.protocol.judging.plan import JuryPlanner
from fedjury.protocol.judging.published import NoJudge, PublishedJudge
from fedjury.protocol.judging.sheet import Sheet
from tests.protocol.judging.court import SITES, Court, constant, guessing, honest, skill, slanted


def accused(verdict):
    return [*verdict.excluded_testers, *verdict.held_out_trainers]


def test_among_honest_sites_every_update_enters_and_all_earn_alike():
    court = Court()
    for _ in range(10):
        verdict = court.hear()
        assert verdict.weights == dict.fromkeys(SITES, 100)
        assert verdict.credits == dict.fromkeys(SITES, 200)
        assert accused(verdict) == []


def test_a_harmful_update_goes_unused_without_an_accusation_and_returns_when_it_mends():
    court = Court()
    for _ in range(3):
        verdict = court.hear(poisoners=["s5", "s6"])
        assert sorted(verdict.unused_updates) == ["s5", "s6"]
        assert (list(verdict.weights), accused(verdict)) == (list(SITES[:5]), [])
        assert verdict.credits["s6"] == 100
    assert [len(court.hear().weights) for _ in range(20)][-1] == 7


def test_an_update_that_turns_harmful_in_the_last_round_is_unused_in_that_round():
    court = Court()
    for _ in range(9):
        court.hear()
    assert list(court.hear(poisoners=["s3"]).unused_updates) == ["s3"]


def test_a_flipper_is_accused_earns_nothing_and_is_cleared_only_by_better_updates():
    court = Court()
    verdict = court.hear(flippers=["s6"])
    assert (list(verdict.held_out_trainers), verdict.credits["s6"]) == (["s6"], 0)
    assert "s6" not in verdict.unused_updates
    assert accused(court.hear(absent=["s6"])) == ["s6"]
    held = [bool(accused(court.hear())) for _ in range(10)]
    assert held[0] and not held[-1]


def test_a_third_can_neither_frame_an_honest_trainer_nor_shield_their_own():
    lie = slanted(s0=-1, s1=-1, s2=-1, s3=-1, s4=-1, s5=1, s6=1)
    framing, shielding = Court(), Court()
    for _ in range(10):
        verdict = framing.hear(lies={"s5": lie, "s6": lie})
        assert (len(verdict.weights), accused(verdict)) == (7, [])
        verdict = shielding.hear(flippers=["s5", "s6"], lies={"s5": lie, "s6": lie})
        assert (list(verdict.weights), accused(verdict)) == (list(SITES[:5]), ["s5", "s6"])


def test_an_honest_update_that_goes_unused_lets_the_cheats_frame_no_other():
    lie = slanted(s1=-1)
    verdict = Court().hear(poisoners=["s0"], lies={"s5": lie, "s6": lie})
    assert list(verdict.unused_updates) == ["s0"]


def test_with_one_of_three_down_neither_of_the_others_can_unseat_the_other():
    roster = tuple(Participant(name, ("trainer", "tester")) for name in SITES[:3])
    court = Court(SITES[:3], roster=roster)
    for _ in range(10):
        verdict = court.hear(absent=["s2"], steps={"s0": 9.0}, lies={"s1": slanted(s0=-1)})
        assert (verdict.weights, accused(verdict)) == ({"s0": 11, "s1": 100}, [])


def test_the_last_model_stays_if_the_only_sum_ruins_it():
    court = Court()
    court.hear()
    group = (Candidate("group-1", 700, 1.0, SITES),)
    tasks = JuryPlanner().plan(Standing(), group, (), b"")
    for poisoned in ((), ("group-1",)):
        reports = {name: honest(name, tasks, flippers=poisoned) for name in SITES}
        veto, *rest = reports["s6"]
        reports["s6"] = (veto.with_details(score=-(10**9)), *rest)
        evidence = replace(court.evidence, candidates=group, tasks=tasks, reports=reports)
        verdict = Jury().judge(Standing(), evidence)[1]
        assert (list(verdict.unused_updates), accused(verdict)) == (list(poisoned), [])
        assert verdict.credits["s0"] == (100 if poisoned else 200)


def test_a_refused_update_accuses_only_if_honest_training_cannot_give_it():
    court = Court(roster=tuple(Participant(name, ("trainer", "tester")) for name in SITES))
    court.hear(absent=["s5", "s6"])
    refused = {"s5": "tensor 'w' holds NaN or infinity", "s6": "it lacks 'w'", "group 1": "any"}
    verdict = Jury().judge(Standing(), replace(court.evidence, refused=refused))[1]
    assert (accused(verdict), list(verdict.unused_updates)) == (["s6"], ["s5", "group 1"])


def test_an_update_that_diverges_is_no_evidence():
    verdict = Court().hear(flippers=["s6"], steps={"s6": 30.0})
    assert accused(verdict) == [] and verdict.weights.get("s6", 0) <= 3


def test_an_update_beyond_the_bound_counts_in_full_only_if_no_tester_minds():
    steps = {"s5": 8.0, "s6": 10.0}
    weights = Court().hear(steps=steps).weights
    assert (weights["s5"], weights["s6"]) == (100, 10)
    minding = dict.fromkeys(("s0", "s1"), slanted(s5=-1, s6=-1))
    weights = Court().hear(steps=steps, lies=minding).weights
    assert (weights["s5"], weights["s6"]) == (12, 10)
    assert "s6" in Court().hear(steps=steps, poisoners=["s6"]).unused_updates


def roster_of(trainers, testers):
    roles = {"trainer": trainers, "tester": testers}
    every = dict.fromkeys((*trainers, *testers))
    return tuple(Participant(n, tuple(r for r in roles if n in roles[r])) for n in every)


def rejudged(court, roster, testers, lies, **conduct):
    """The court's last round, among other testers."""
    tasks = court.evidence.tasks
    reports = {name: honest(name, tasks, **conduct) for name in testers}
    reports |= {name: lie(reports[name], tasks) for name, lie in lies.items()}
    return Jury().judge(Standing(), replace(court.evidence, roster=roster, reports=reports))[1]


def test_a_cheat_that_alone_reports_is_not_believed():
    court = Court(SITES[:4])
    court.hear()
    lie = slanted(s0=-1, s1=-1, s2=-1)
    verdict = rejudged(court, roster_of(SITES[:4], SITES[:4]), ["s3"], {"s3": lie})
    assert (len(verdict.weights), accused(verdict)) == (4, [])


def test_a_tester_that_does_not_train_cannot_shield_and_few_testers_limit_nothing():
    court, testers = Court(), ("t0", "t1", "t2", "t3")
    court.hear()
    lies = {"t3": slanted(s5=1, s6=1)}
    verdict = rejudged(court, roster_of(SITES, testers), testers, lies, poisoners=["s5", "s6"])
    assert sorted(verdict.unused_updates) == ["s5", "s6"]


def test_liars_of_earlier_panels_do_not_add_up():
    pool = [f"t{number}" for number in range(100)]
    court, lie = Court(SITES[:4], roster=roster_of(SITES[:4], pool)), slanted(s0=-1)
    court.hear()
    standing, tasks = Standing(), court.evidence.tasks
    for first in range(0, 100, 20):
        reports = {name: honest(name, tasks) for name in pool[first : first + 20]}
        reports |= {name: lie(reports[name], tasks) for name in pool[first : first + 6]}
        standing, verdict = Jury().judge(standing, replace(court.evidence, reports=reports))
        assert (len(verdict.weights), accused(verdict)) == (4, [])


@pytest.mark.parametrize("patients", [30, 300])
def test_framers_and_privacy_noise_do_not_raise_the_rate_of_accusations(patients):
    sites = [f"s{number}" for number in range(20)]
    court = Court(sites, roster=roster_of(sites, sites))
    court.hear()
    costs, chance = ReportCosts(1, 0.01, 0.003, 0.003, 1000), random.Random(0)
    sheet, noise = (
        Sheet.of(replace(court.evidence, costs=costs)),
        costs.lesson_scale(20) / 0.003**0.5,
    )

    def is_accused():
        lessons = [chance.gauss(-accuse.MARGIN * patients, noise) for _ in range(13)]
        heard = [memory.Testimony(1, patients, 0, lesson, 1) for lesson in lessons]
        framers = [memory.Testimony(1, 1, 0, -1e9, 1)] * 6
        return accuse.teaches_wrong_labels(heard + framers, sheet, 0.02, accused=False)

    assert 20 < sum(is_accused() for _ in range(2000)) < 55


@pytest.mark.parametrize(
    ("lesson", "harm", "unused", "held_out"),
    [(-0.06, 0, [], []), (-0.12, 0, ["s6"], []), (-0.6, 0, ["s6"], []), (-0.6, 0.6, [], ["s6"])],
)
def test_a_private_job_chooses_by_the_lesson_but_accuses_only_if_there_is_harm_too(
    lesson, harm, unused, held_out
):
    scores = {"solo": lesson, "loo": harm / len(SITES)}

    def taught(report, tasks):
        return tuple(
            tally.with_details(score=round(scores[task.kind] * SCORE_SCALE))
            if task.subject == "s6" and task.kind in scores
            else tally
            for task, tally in zip(tasks, report, strict=True)
        )

    court = Court()
    assert len(court.hear(lies=dict.fromkeys(SITES, taught)).weights) == 7 - bool(harm)
    private = replace(court.evidence, costs=ReportCosts(1, 0.01, 0.01, 0.003, 1))
    verdict = Jury().judge(Standing(), private)[1]
    assert (list(verdict.unused_updates), accused(verdict)) == (unused, held_out)


def test_a_tester_that_reports_wrong_answers_as_right_is_excluded():
    def inverted(report, tasks):
        return tuple(replace(t, sums=(t.examples - t.sums[0], t.sums[1])) for t in report)

    court = Court()
    verdicts = [court.hear(lies={"s3": inverted}) for _ in range(10)]
    assert accused(verdicts[-1]) == ["s3"]


def test_an_update_that_makes_the_model_less_sure_but_does_no_harm_accuses_nobody():
    def doubting(report, tasks):
        pairs = zip(tasks, report, strict=True)
        return tuple(x.with_details(score=-(2**15)) if t.kind == "solo" else x for t, x in pairs)

    court = Court()
    assert [accused(court.hear(lies=dict.fromkeys(SITES, doubting))) for _ in range(5)] == [[]] * 5


def test_a_vouched_trainer_is_used_whatever_the_testers_say():
    assert "s6" in Court(judge=Jury(vouched=("s6",))).hear(flippers=["s6"]).weights


def test_reports_without_scores_are_judged_by_their_loss():
    court = Court()
    court.hear(poisoners=["s6"])
    reports = {
        name: tuple(Tally(tally.examples, tally.sums) for tally in report)
        for name, report in court.evidence.reports.items()
    }
    verdict = Jury().judge(Standing(), replace(court.evidence, reports=reports))[1]
    assert (list(verdict.unused_updates), accused(verdict)) == (["s6"], [])


@pytest.mark.parametrize("lie", [guessing, constant])
def test_a_liar_scores_no_agreement_and_is_excluded_until_it_has_long_been_truthful(lie):
    court = Court()
    verdicts = [court.hear(lies={"s2": lie}) for _ in range(6)]
    assert np.mean([v.agreement["s2"] for v in verdicts]) < 0.15 < 0.3 < verdicts[0].agreement["s1"]
    last = verdicts[-1]
    assert (accused(last), last.credits["s2"], last.reputation["s2"]) == (["s2"], 0, 0)
    others = [own["accuracy"] for name, own in last.site_quality.items() if name != "s2"]
    assert last.quality["accuracy"].value == pytest.approx(np.mean(others))
    assert "s2" in last.site_quality
    assert accused(court.hear(absent=["s2"])) == ["s2"]
    excluded = [bool(accused(court.hear())) for _ in range(10)]
    assert excluded[0] and not excluded[-1]


def test_two_testers_are_not_scored():
    court = Court(SITES[:2])
    assert [accused(court.hear(lies={"s1": guessing})) for _ in range(5)] == [[]] * 5


def test_a_tester_that_disagrees_as_often_as_is_assumed_reaches_odds_of_20_in_under_5_percent():
    chance, reached = np.random.default_rng(0), np.zeros(2)
    for _ in range(300):
        odds, highest = (0, 0.0, 0.0), np.zeros(2)
        for _ in range(40):
            found = tuple(chance.random((1, 5)) < rate for rate in accuse.HONEST_RATES)
            trials = (np.ones((1, 5), bool),) * 2
            odds = accuse.raise_odds(
                odds, accuse.Agreement(np.zeros(1), trials, found), 0, math.inf
            )
            highest = np.maximum(highest, odds[1:])
        reached += highest >= 20
    assert reached.sum() > 0 and reached.max() <= 15


def test_sampled_shapley_values_converge_on_the_exact_ones():
    weights = {name: 50 + 20 * number for number, name in enumerate(SITES[:6])}
    candidates = tuple(Candidate(name, weight) for name, weight in weights.items())
    court = Court()
    court.hear()

    def worth(members):
        task = replace(court.evidence.tasks[1], weights={name: weights[name] for name in members})
        return skill(task, ["s1"])

    exact = dict.fromkeys(weights, 0.0)
    for order in permutations(weights):
        for place, name in enumerate(order):
            exact[name] += (worth(order[: place + 1]) - worth(order[:place])) / 720

    def sampled(orders, seed):
        tasks = JuryPlanner(permutations=orders).plan(Standing(), candidates, (), bytes([seed]))
        report = tuple(Tally(10**9, (round(10**9 * skill(task, ["s1"])), 0)) for task in tasks)
        reports = {"a": report, "b": report}
        evidence = replace(court.evidence, candidates=candidates, tasks=tasks, reports=reports)
        found = Jury().judge(Standing(), evidence)[1].shapley["accuracy"]
        return [(found[name], exact[name]) for name in weights]

    few, more = ([pair for seed in range(8) for pair in sampled(n, seed)] for n in (1, 4))
    errors = [sum(abs(got.value - true) for got, true in pairs) for pairs in (few, more)]
    assert errors[1] < errors[0] / 2
    assert sum(got.low <= true <= got.high for got, true in few + more) >= 0.85 * 96
    assert all(got.value == pytest.approx(true, abs=1e-8) for got, true in sampled(100, 0))


def test_with_no_judge_everything_is_believed():
    court = Court(judge=NoJudge())
    verdict = court.hear(poisoners=["s6"], lies={"s2": guessing}, sizes={"s6": 10**9})
    assert verdict.weights["s6"] == 10**9 and not verdict.excluded_testers
    correct = sum(report[0].sums[0] for report in court.evidence.reports.values())
    assert verdict.quality["accuracy"].value == pytest.approx(correct / 1400)


def test_the_published_judge_leaves_out_totals_under_its_threshold():
    court = Court(judge=PublishedJudge())
    court.hear()
    ladder = tuple(Tally(100, (3 * number, 0)) for number in range(len(court.evidence.tasks)))
    reports = dict.fromkeys(SITES, ladder) | {"s2": (Tally(100, (100, 0)),) * len(ladder)}
    verdict = PublishedJudge().judge(Standing(), replace(court.evidence, reports=reports))[1]
    assert list(verdict.excluded_testers) == ["s2"]
    assert verdict.quality["accuracy"].value == 0
    assert verdict.credits["s2"] == 0 < verdict.credits["s1"]


@pytest.mark.parametrize(
    ("judge", "expected"),
    [
        (Jury(), "e451f887ddf49d30"),
        (PublishedJudge(), "476ed09b394050fe"),
        (PublishedJudge(delta="learned"), "ff36ccac89f3fefa"),
    ],
)
def test_verdicts_have_the_same_bits_on_every_machine(judge, expected):
    """Records hash these. If this fails, the rule has changed and needs a new version."""
    court = Court(judge=judge)
    verdicts = [court.hear(poisoners=["s6"], lies={"s2": guessing}) for _ in range(3)]
    assert digest("golden", verdicts, court.standing).hex()[:16] == expected
