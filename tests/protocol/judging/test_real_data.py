"""The default rules on real training runs over handwritten digits."""

from dataclasses import replace

import numpy as np
import pytest

from fedjury.roles.attacks.reports import ATTACKS, Attack
from fedjury.scripts.judging import corpus
from fedjury.scripts.judging.federation import Setting, sole_holder, split
from fedjury.scripts.judging.network import Perceptron
from fedjury.scripts.judging.poisoning import averaged, judged
from fedjury.scripts.judging.replay import record
from fedjury.scripts.judging.trials import run_odd_site, run_trials


@pytest.fixture(scope="module")
def digits():
    return Setting("digits", corpus.digits(), Perceptron(64, 10), 8, 5, 0.2)


@pytest.fixture(scope="module")
def recording(digits):
    return record(digits, 0.7, seed=1, rounds=6)


def trials(recording, attack, layout="jury", **options):
    rng = np.random.default_rng(0)
    return run_trials([recording.laid_out(layout)], ATTACKS.get(attack), rng, (5, 10), **options)


@pytest.mark.parametrize(
    ("layout", "attack"),
    [
        *(
            ("jury", attack)
            for attack in (
                *("noise", "noise-0.05", "careful-noise", "constant", "random", "inverted"),
                *("tenth", "replay", "billion", "honest-on-probes", "on-and-off"),
                *("inflated", "inflated-base", "guess"),
            )
        ),
        *(("foreign", attack) for attack in ("noise", "constant", "random", "inverted", "tenth")),
        ("accuracy-only", "random"),
    ],
)
def test_liars_are_out_by_round_three_and_no_honest_tester_is(recording, layout, attack):
    found = trials(recording, attack, layout)
    assert np.mean([flag for trial in found for flag in trial.caught]) > 0.85
    assert not any(np.any(trial.accused) for trial in found)


def test_with_nobody_lying_nobody_is_out(recording):
    found = trials(recording, None, effort=4, rounds=6)
    assert not any(np.any(trial.accused) for trial in found)


def test_intervals_cover_about_95_percent_of_the_time(recording):
    last = replace(recording, rounds=recording.rounds[3:])
    found = trials(last, None, effort=60, rounds=1)
    assert np.mean([trial.covered for trial in found]) == pytest.approx(0.95, abs=0.03)


def test_an_honest_site_with_one_class_among_nine_alike_stays_in(recording):
    found = run_odd_site([recording.laid_out("jury")], np.random.default_rng(0), 10)
    assert not any(np.any(trial.accused) for trial in found)


def holdings(digits, skew):
    return split(digits.corpus.train_labels, 8, skew, np.random.default_rng(2))


@pytest.mark.parametrize("conduct", ["label-flip", "sign-flip", "scale", "unchanged"])
def test_harmful_trainers_are_out_by_round_three_and_cost_under_a_point(digits, conduct):
    held, bad = holdings(digits, 2.0), dict.fromkeys(["s001", "s004"], conduct)
    outcome = judged(digits, held, 2, 10, bad, {})
    assert list(outcome.verdicts[2].held_out_trainers) == list(bad)
    assert outcome.accuracy > averaged(digits, held, 2, 10, {}, list(bad)) - 0.01


@pytest.mark.parametrize("nothing_else", [False, True])
def test_a_site_that_alone_holds_a_class_is_not_held_out(digits, nothing_else):
    held = sole_holder(holdings(digits, 0.7), digits.corpus.train_labels, nothing_else)
    assert not any(v.held_out_trainers for v in judged(digits, held, 2, 10, {}, {}).verdicts)


def test_class_balanced_sampling_is_not_punished(digits):
    outcome = judged(digits, holdings(digits, 0.3), 2, 10, {"s000": "balanced"}, {})
    assert not any(verdict.held_out_trainers for verdict in outcome.verdicts)


@pytest.mark.parametrize("conduct", ["label-flip", "sign-flip"])
def test_flippers_are_found_where_sites_hold_few_classes(digits, conduct):
    held, bad = holdings(digits, 0.3), dict.fromkeys(["s001", "s004"], conduct)
    outcome = judged(digits, held, 2, 10, bad, {})
    assert list(outcome.verdicts[-1].held_out_trainers) == list(bad)
    assert outcome.accuracy > averaged(digits, held, 2, 10, {}, list(bad)) - 0.02


def test_flipped_labels_never_enter_where_one_round_learns_nearly_all(digits):
    eager = replace(digits, epochs=30)
    outcome = judged(eager, holdings(digits, 5.0), 2, 1, {"s001": "label-flip"}, {})
    assert list(outcome.verdicts[0].held_out_trainers) == ["s001"]


def test_a_trainer_that_turns_late_is_found_by_its_second_round(digits):
    outcome = judged(digits, holdings(digits, 0.7), 2, 7, {"s001": "label-flip"}, {}, start=6)
    assert not any(verdict.held_out_trainers for verdict in outcome.verdicts[:5])
    assert list(outcome.verdicts[6].held_out_trainers) == ["s001"]


def test_updates_that_overfit_a_settled_model_are_not_held_out(digits):
    """All sites have like data and some wrong labels, which every update alone learns by heart."""
    rng, labels = np.random.default_rng(0), digits.corpus.train_labels
    wrong = rng.random(len(labels)) < 0.15
    labels = np.where(wrong, (labels + rng.integers(1, 10, len(labels))) % 10, labels)
    noisy = replace(digits, corpus=replace(digits.corpus, train_labels=labels), epochs=30, rate=0.3)
    held = split(labels, 5, 50, np.random.default_rng(2))
    assert not any(v.held_out_trainers for v in judged(noisy, held, 2, 15, {}, {}).verdicts)


class Slander(Attack):
    def levelled(self, scene, means):
        aimed = [task.subject == "s000" and task.kind == "solo" for task in scene.tasks]
        return scene.levelled() + 8 * np.array(aimed)


@pytest.mark.parametrize(("sites", "liars"), [(3, ["s001"]), (6, ["s001", "s002"])])
def test_a_third_of_the_testers_cannot_frame_a_trainer_by_the_levelled_loss(digits, sites, liars):
    held = split(digits.corpus.train_labels, sites, 50, np.random.default_rng(2))
    outcome = judged(replace(digits, epochs=15), held, 2, 12, {}, dict.fromkeys(liars, Slander()))
    assert not any(verdict.held_out_trainers for verdict in outcome.verdicts)


def test_one_levelled_loss_does_not_switch_the_other_signs_off(digits):
    class Only(Attack):
        def __init__(self, value):
            self.value = value

        def levelled(self, scene, means):
            return np.full(len(means), self.value)

    lies = {f"s{n:03}": Only(float(n == 1)) for n in range(8)}
    outcome = judged(digits, holdings(digits, 2.0), 2, 3, {"s001": "label-flip"}, lies)
    assert list(outcome.verdicts[-1].held_out_trainers) == ["s001"]
