"""The jury, where each update is tested by one panel."""

import random

import pytest

from fedjury.protocol.evidence import SCORE_SCALE
from fedjury.protocol.job import Participant
from fedjury.protocol.judging.jury import HARMFUL
from tests.protocol.judging.court import Court, guessing, skill, slanted

SITES = tuple(f"s{number}" for number in range(10))
CHEATS, HONEST = SITES[:3], SITES[3:]
TOGETHER = SITES[:5], SITES[5:]
APART = SITES[::2], SITES[1::2]
PLOT = dict.fromkeys(CHEATS, slanted(**dict.fromkeys(HONEST, -1), **dict.fromkeys(CHEATS, 1)))


@pytest.fixture
def court():
    return Court(SITES, roster=tuple(Participant(name, ("trainer", "tester")) for name in SITES))


def draws(count):
    chance = random.Random(0)
    for _ in range(count):
        order = chance.sample(SITES, len(SITES))
        yield tuple(order[:5]), tuple(order[5:])


def test_a_tester_gets_only_its_panels_updates(court):
    court.hear(panels=APART)
    court.hear(panels=TOGETHER)
    own = [task for task in court.evidence.tasks if task.is_for("s7")]
    assert len(own) == 2 * 5 + 14
    assert {name for task in own for name in task.weights} == set(TOGETHER[1])


def test_a_panel_with_an_honest_majority_leaves_harm_unused_at_once(court):
    verdict = court.hear(poisoners=CHEATS, lies=PLOT, panels=APART)
    assert set(verdict.unused_updates) == set(CHEATS)


def test_cheats_that_are_most_of_a_panel_gain_nothing_once_they_have_met_the_others(court):
    for panels in draws(4):
        court.hear(poisoners=CHEATS, lies=PLOT, panels=panels)
    for _ in range(3):
        assert set(court.hear(poisoners=CHEATS, lies=PLOT, panels=TOGETHER).weights) == set(HONEST)


def test_a_site_that_one_panel_has_framed_is_heard_and_used_in_the_next_round(court):
    assert set(court.hear(lies=PLOT, panels=TOGETHER).unused_updates) == {"s3", "s4"}
    assert not court.hear(lies=PLOT, panels=APART).unused_updates
    [average, _] = (task for task in court.evidence.tasks if task.kind == "global")
    assert "s4" in average.weights


def test_one_panel_never_accuses_but_several_do(court):
    for _ in range(3):
        assert not court.hear(flippers=["s0"], panels=TOGETHER).held_out_trainers
    verdicts = [court.hear(flippers=["s0"], panels=panels) for panels in draws(3)]
    assert set(verdicts[-1].held_out_trainers) == {"s0"}


def test_framers_get_nobody_accused(court):
    for panels in (TOGETHER, TOGETHER, *draws(8)):
        verdict = court.hear(lies=PLOT, panels=panels)
        assert not {*verdict.held_out_trainers, *verdict.excluded_testers} & {*HONEST}


def test_testers_are_compared_across_panels_however_bad_one_panels_average_is(court):
    for _ in range(5):
        verdict = court.hear(poisoners=CHEATS, lies={"s9": guessing}, panels=TOGETHER)
    assert set(verdict.excluded_testers) == {"s9"}


def test_a_tasks_figure_comes_from_those_who_tested_it(court):
    verdict = court.hear(poisoners=["s0"], panels=TOGETHER)
    expected = [skill(task, ["s0"]) for task in court.evidence.tasks]
    assert verdict.task_quality["accuracy"] == pytest.approx(expected, abs=0.04)
    # Its panel's average gains 0.7 / 5 without it, and the whole average half of that.
    assert verdict.contributions["s0"].value == pytest.approx(-0.07, abs=0.015)
    assert not verdict.shapley


def test_an_honest_update_that_goes_unused_does_not_let_the_liars_frame_others(court):
    lies = dict.fromkeys(CHEATS, slanted(**dict.fromkeys(HONEST, -1)))
    for panels in (TOGETHER, APART, *draws(2)):
        verdict = court.hear(poisoners=["s9"], lies=lies, panels=panels)
        firm = {name for name, why in verdict.unused_updates.items() if why == HARMFUL}
        assert firm <= {"s9"}
    assert firm


def test_two_liars_are_no_majority_where_the_honest_have_no_say(court):
    def no_say(report, tasks):
        return tuple(tally.with_details(patients=0) for tally in report)

    lies = dict.fromkeys(HONEST, no_say) | PLOT
    assert not court.hear(lies=lies, panels=APART).unused_updates


def test_one_word_of_gross_harm_is_a_dispute_until_its_site_is_excluded(court):
    def lie(report, tasks):
        return slanted(s4=-1)(guessing(report, tasks), tasks)

    court.hear(panels=TOGETHER)
    assert not court.standing.disputed
    while not court.hear(lies={"s0": lie}, panels=TOGETHER).excluded_testers:
        assert court.standing.disputed
    assert court.round > 2 and not court.standing.disputed


@pytest.mark.parametrize(
    ("liars", "victims", "harm", "unused", "disputed"),
    [
        (CHEATS, ["s4"], 0.6, 1, False),
        (CHEATS, ["s3", "s4"], 0.6, 2, True),
        (["s0"], ["s3", "s4"], 0.6, 0, False),
        (["s0"], ["s4"], 0.8, 0, True),
    ],
)
def test_quiet_words_are_a_dispute_if_they_cost_many_updates(
    court, liars, victims, harm, unused, disputed
):
    score = round(harm * len(TOGETHER) / len(SITES) * SCORE_SCALE)

    def lie(report, tasks):
        return tuple(
            tally.with_details(score=score) if t.kind == "loo" and t.subject in victims else tally
            for t, tally in zip(tasks, report, strict=True)
        )

    verdict = court.hear(lies=dict.fromkeys(liars, lie), panels=TOGETHER)
    assert (len(verdict.unused_updates), court.standing.disputed) == (unused, disputed)
