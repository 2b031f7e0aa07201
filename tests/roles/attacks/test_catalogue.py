import numpy as np
import pytest

from fedjury.protocol.evidence import Tally, Task
from fedjury.protocol.job import Metric
from fedjury.roles import adversary
from fedjury.roles.adversary import Coalition, HookContext
from fedjury.roles.attacks.catalogue import TRAINER_ATTACKS, find
from fedjury.roles.attacks.combined import Combined
from fedjury.roles.attacks.reports import ATTACKS

CONTEXT = HookContext("site-1", 1)
BASE = {"w": np.array([1.0, 2.0], np.float32), "count": np.array(3)}
TRAINED = {"w": np.array([2.0, 0.0], np.float32), "count": np.array(7)}


def built(name, **params):
    return find(name, params).build(Coalition(("site-1",)))


@pytest.mark.parametrize(
    ("name", "params", "weights", "count"),
    [
        ("sign-flip", {}, [0, 4], 7),
        ("sign-flip", {"factor": 2}, [-1, 6], 7),
        ("scale", {}, [11, -18], 7),
        ("unchanged", {}, [1, 2], 3),
    ],
)
def test_an_attack_changes_the_step_as_its_name_says(name, params, weights, count):
    update = built(name, **params).update(CONTEXT, BASE, TRAINED)
    assert (update["w"].tolist(), update["count"]) == (weights, count)


def test_noise_takes_the_place_of_the_step_and_repeats():
    base, trained = {"w": np.ones(10_000)}, {"w": np.full(10_000, 1.5)}
    first, again = (built("update-noise").update(CONTEXT, base, trained)["w"] for _ in range(2))
    assert (first.mean(), first.std()) == pytest.approx((1, 1), abs=0.04)
    assert (first == again).all()


def test_an_inflated_size_stays_within_what_a_message_holds():
    assert built("inflated-size", factor=10).claimed_size(CONTEXT, 70) == 700
    assert built("inflated-size", factor=1e300).claimed_size(CONTEXT, 70) == 2**53


def test_each_attack_needs_its_own_role():
    assert {find(name, {}).sides for name in ATTACKS} == {("tester",)}
    assert {find(name, {}).sides for name in TRAINER_ATTACKS.keys() - {"saboteur"}} == {
        ("trainer",)
    }
    assert find("saboteur", {}).sides == ("tester", "trainer")


def test_one_lie_can_be_the_parameter_of_another():
    liar = built("on-and-off", period=3, lie="inverted")
    testing = adversary.ReportContext((Task("base"),), (Metric("accuracy", 1, 1, True),), None)
    reports = [
        liar.report(HookContext("site-1", n), testing, (Tally(10, (9,)),)) for n in range(1, 5)
    ]
    assert [report[0].sums[0] for report in reports] == [1, 9, 9, 1]


def test_combined_attacks_act_in_turn_and_only_in_their_rounds():
    both = Combined([(built("sign-flip"), range(1, 3)), (built("scale"), range(2, 4))])
    moved = [both.update(HookContext("site-1", n), BASE, TRAINED)["w"][0] - 1 for n in range(1, 5)]
    assert moved == [-1, -10, 10, 1]


def test_combined_passes_on_every_hook():
    hooks = {name for name in vars(adversary.Adversary) if not name.startswith("_")} - {"random"}
    assert hooks <= vars(Combined).keys()
