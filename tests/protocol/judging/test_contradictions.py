"""Testers that contradict themselves, and honest ones that could seem to."""

import numpy as np
import pytest
from msgspec.structs import replace

from fedjury.protocol.evidence import Tally
from fedjury.protocol.judging.contradictions import too_little_loss
from fedjury.protocol.judging.jury import Jury
from fedjury.protocol.judging.sheet import tabulate
from tests.protocol.judging.court import SITES, Court, honest

RECANTED = "its result for the committed model is not what it reported a round ago"


def recalling(court, shift=0, added=0):
    """Report for the committed model what was reported for the last round's average."""

    def report_of(name):
        def report(true, tasks):
            right, loss = court.evidence.reports[name][1].sums
            return (Tally(200 + added, (right + shift, loss)), *true[1:])

        return report

    return report_of


def three_rounds(court, **odd):
    court.hear()
    for _ in range(2):
        lies = {name: recalling(court)(name) for name in SITES}
        verdict = court.hear(lies=lies | {"s2": recalling(court, **odd)("s2")})
    return verdict


def test_a_tester_that_takes_back_its_result_is_out_the_second_time():
    assert three_rounds(Court(), shift=10).excluded_testers == {"s2": RECANTED}


@pytest.mark.parametrize("odd", [{"shift": 1}, {"shift": 10, "added": 10}])
def test_a_borderline_example_or_new_data_is_no_contradiction(odd):
    assert three_rounds(Court(), **odd).reputation["s2"] == 1


def test_tensors_of_a_sites_own_are_no_contradiction():
    class Personalised:
        def judge(self, standing, evidence):
            return Jury().judge(standing, replace(evidence, personalised=True))

    assert three_rounds(Court(judge=Personalised()), shift=10).reputation["s2"] == 1


def test_nobody_is_doubted_if_the_committed_model_is_not_the_average():
    court = Court()
    for _ in range(3):
        verdict = court.hear()
    assert court.evidence.reports["s2"][0] != court.evidence.reports["s2"][1]
    assert set(verdict.reputation.values()) == {1}


def lightly(report, tasks):
    """The site holds a common class only, whose loss the fair sampler weighs at a twentieth."""
    return tuple(Tally(t.examples, (t.sums[0], t.sums[1] // 20)) for t in report)


def test_a_loss_weighted_by_class_is_no_contradiction():
    court = Court()
    assert [court.hear(lies={"s2": lightly}).reputation["s2"] for _ in range(3)] == [1] * 3


def test_wrong_answers_that_the_loss_cannot_pay_for_are_one():
    def inverted(name):
        def report(_, tasks):
            true = lightly(honest(name, tasks), tasks)
            return tuple(Tally(200, (200 - t.sums[0], t.sums[1])) for t in true)

        return report

    court = Court()
    court.hear(lies={"s2": inverted("s2")})
    sheet = tabulate(court.evidence, None)
    assert list(too_little_loss(sheet, np.ones(7, bool)) > 1) == [name == "s2" for name in SITES]
