from itertools import permutations

import pytest
from msgspec.structs import replace

from fedjury.protocol.codec import digest
from fedjury.protocol.evidence import Candidate, Standing, Tally
from fedjury.protocol.job import Participant
from fedjury.protocol.judging.jury import Jury
from fedjury.protocol.judging.plan import JuryPlanner
from fedjury.protocol.judging.published import NoJudge, PublishedJudge
from tests.protocol.judging.court import SITES, Court, honest, noisy, skill


def noise(report, tasks):
    return noisy(report, tasks[-6].noise_key)


def about(trainer, correct, loss):
    """A lie that the trainer's update alone gives this result, and the average follows it."""

    def lie(report, tasks):
        claims = {"solo": (correct, loss), "with": (correct, loss)}
        claims["loo"] = (200 - correct, 200 * 8192 - loss)
        return tuple(
            Tally(200, claims[task.kind]) if task.subject == trainer else tally
            for task, tally in zip(tasks, report, strict=True)
        )

    return lie


def test_honest_reports_are_pooled_by_size_and_all_updates_enter():
    court = Court()
    verdict = court.hear(lies={"s0": lambda _, tasks: honest("s0", tasks, examples=500)})
    bases = [report[0] for report in court.evidence.reports.values()]
    accuracy = verdict.quality["accuracy"]
    assert accuracy.value == pytest.approx(sum(t.sums[0] for t in bases) / 1700)
    assert (accuracy.high - accuracy.low) / 2 == pytest.approx(1.96 * (0.16 / 1700) ** 0.5, rel=0.1)
    assert verdict.weights == dict.fromkeys(SITES, 100)
    assert not verdict.excluded_testers and not verdict.held_out_trainers


def test_a_liar_is_told_why_keeps_its_own_figure_and_earns_only_for_training():
    court = Court()
    verdict = court.hear(lies={"s2": noise})
    assert verdict.excluded_testers == {"s2": "its accuracy differs between copies of one model"}
    assert verdict.site_quality["s2"]["accuracy"] == court.evidence.reports["s2"][0].sums[0] / 200
    assert verdict.agreement["s2"] < min(verdict.agreement[name] for name in SITES[3:]) / 2
    assert sum(verdict.credits.values()) == pytest.approx(700 + 600, abs=60)
    assert "s2" in verdict.weights


def test_a_liar_that_mends_its_ways_returns_but_not_at_once():
    court = Court()
    court.hear(lies={"s2": noise})
    out = ["s2" in court.hear().excluded_testers for _ in range(7)]
    assert out[:2] == [True, True] and out == sorted(out, reverse=True) and not out[-1]


def test_being_offline_neither_costs_nor_clears():
    court = Court()
    court.hear(lies={"s2": noise})
    for _ in range(8):
        verdict = court.hear(absent=["s1", "s2"])
    assert list(verdict.excluded_testers) == ["s2"]
    assert court.hear().reputation["s1"] == 1


def test_withholding_repeatedly_excludes_a_tester_until_reports_come_again():
    court = Court()
    assert [list(court.hear(withheld=["s1"]).excluded_testers) for _ in range(4)] == [
        [],
        [],
        ["s1"],
        ["s1"],
    ]
    assert ["s1" in court.hear().excluded_testers for _ in range(5)] == [True] * 4 + [False]


def test_two_testers_are_not_scored_but_still_hold_a_poisoner_out():
    verdict = Court().hear(poisoners=["s6"], absent=SITES[2:])
    assert verdict.agreement == {} and list(verdict.held_out_trainers) == ["s6"]


def test_no_untested_update_enters_unless_testing_is_off():
    court = Court()
    assert court.hear(absent=SITES).weights == {}
    untested = replace(court.evidence, tasks=())
    assert Jury().judge(Standing(), untested)[1].weights == dict.fromkeys(SITES, 100)


def test_sizes_are_capped_by_the_job_or_the_median_and_the_site_is_told():
    def vast(report, tasks):
        return tuple(
            Tally(10**9, tuple(s * 5 * 10**6 + n for s in t.sums)) for n, t in enumerate(report)
        )

    roster = (
        Participant("s1", ("trainer",), train_size=5000),
        Participant("s2", ("trainer",), train_size=60),
    )
    verdict = Court(roster=roster).hear(sizes={"s0": 10**9, "s1": 4000}, lies={"s3": vast})
    assert [verdict.weights[name] for name in SITES[:4]] == [300, 4000, 60, 100]
    assert list(verdict.capped_trainers) == ["s0", "s2"]
    assert verdict.capped_testers["s3"].startswith("20 of its 1,000,000,000 examples count")


def test_among_like_sites_no_lie_about_the_published_figure_moves_it_two_points():
    truth = Court().hear().quality["accuracy"].value
    for correct in range(0, 201, 10):

        def lie(report, tasks, correct=correct):
            return (Tally(200, (correct, report[0].sums[1])), *report[1:])

        verdict = Court().hear(lies={"s0": lie})
        assert verdict.quality["accuracy"].value == pytest.approx(truth, abs=0.02)
        if correct < 120:
            assert "so far from the others'" in verdict.capped_testers["s0"]


def test_poisoners_never_reach_the_model_and_return_when_they_stop():
    court = Court()
    for _ in range(3):
        verdict = court.hear(poisoners=["s5", "s6"])
        assert list(verdict.weights) == list(SITES[:5])
        assert max(verdict.contributions[name].high for name in ("s5", "s6")) < 0
    assert ["s6" in court.hear().weights for _ in range(6)][::5] == [False, True]


def test_a_trainers_own_report_neither_saves_nor_sinks_it():
    lies = {"s6": about("s6", 200, 0), "s0": about("s0", 0, 200 * 8192)}
    assert list(Court().hear(poisoners=["s6"], lies=lies).held_out_trainers) == ["s6"]


def test_a_trainer_that_turns_bad_cannot_plead_unusual_data():
    def plea(report, tasks):
        return (Tally(200, (20, 200 * 4000)), *about("s6", 200, 0)(report, tasks)[1:])

    court = Court()
    court.hear()
    verdicts = [court.hear(poisoners=["s6"], lies={"s6": plea}) for _ in range(2)]
    assert list(verdicts[-1].held_out_trainers) == ["s6"]


def test_colluders_neither_shield_a_poisoner_nor_frame_an_honest_trainer():
    shielded, framed = Court(), Court()
    for _ in range(3):
        lies = dict.fromkeys(SITES[4:6], about("s6", 200, 0))
        assert list(shielded.hear(poisoners=["s6"], lies=lies).held_out_trainers) == ["s6"]
        lies = dict.fromkeys(SITES[4:6], about("s0", 0, 200 * 8192))
        assert framed.hear(lies=lies).held_out_trainers == {}


def test_an_unchanged_model_is_held_out_unless_nothing_trains():
    assert list(Court().hear(steps={"s1": 0.0}).held_out_trainers) == ["s1"]
    assert Court().hear(steps=dict.fromkeys(SITES, 0.0)).held_out_trainers == {}


def test_a_wild_update_is_kept_out_of_the_average_that_tests_the_others():
    court = Court()
    court.hear(steps={"s1": 50.0})
    holding = [task.kind for task in court.evidence.tasks if "s1" in task.weights]
    assert holding == ["with", "solo"]


def test_a_vouched_trainer_is_not_held_out():
    assert Court(judge=Jury(vouched=("s6",))).hear(poisoners=["s6"]).held_out_trainers == {}


def test_probes_grow_stronger_for_a_model_that_shrugs_them_off():
    def sturdy(name):
        def report(_, tasks):
            return honest(name, [replace(task, noise=task.noise / 2) for task in tasks])

        return report

    court = Court()
    for _ in range(8):
        court.hear(lies={name: sturdy(name) for name in SITES})
    middle = next(task for task in court.evidence.tasks if task.subject == "probe-1")
    assert middle.noise == pytest.approx(2, rel=0.15)


def test_sampled_shapley_values_converge_on_the_exact_ones():
    weights = {name: 50 + 20 * number for number, name in enumerate(SITES[:6])}
    candidates = tuple(Candidate(name, weight, 1.0) for name, weight in weights.items())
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
    verdict = court.hear(poisoners=["s6"], lies={"s2": noise}, sizes={"s6": 10**9})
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
        (Jury(), "f191ac833a821a12"),
        (PublishedJudge(), "69a9476909ba6e18"),
        (PublishedJudge(delta="learned"), "a4c5eea59646ab00"),
    ],
)
def test_verdicts_have_the_same_bits_on_every_machine(judge, expected):
    """Records hash these. If this fails, the rule has changed and needs a new version."""
    court = Court(judge=judge)
    verdicts = [court.hear(poisoners=["s6"], lies={"s2": noise}) for _ in range(3)]
    assert digest("golden", verdicts, court.standing).hex()[:16] == expected
