"""Testers that contradict themselves, and honest ones that could seem to."""

import numpy as np

from fedjury.protocol.evidence import Tally
from fedjury.protocol.judging.contradictions import too_little_loss
from fedjury.protocol.judging.sheet import tabulate
from tests.protocol.judging.court import SITES, Court, honest

RECANTED = "its result for the committed model is not what it reported a round ago"


def recalling(court, name, shift):
    """Report for the committed model what was reported for the last round's average."""

    def report(true, tasks):
        right, loss = court.evidence.reports[name][1].sums
        return (Tally(200, (right + shift, loss)), *true[1:])

    return report


def three_rounds(shifts, marks=(b"a", b"a", b"a")):
    court = Court()
    for mark in marks:
        court.data = dict.fromkeys(SITES, b"a") | {"s2": mark}
        lies = {name: recalling(court, name, shifts.get(name, 0)) for name in SITES}
        verdict = court.hear(lies=lies if court.round else {})
    return verdict


def test_a_tester_that_takes_back_its_result_is_out_the_second_time():
    assert three_rounds({"s2": 10}).excluded_testers == {"s2": RECANTED}


def test_a_borderline_example_is_no_contradiction():
    assert three_rounds({"s2": 1}).reputation["s2"] == 1


def test_other_data_is_no_contradiction():
    assert three_rounds({"s2": 10}, (b"a", b"b", b"c")).reputation["s2"] == 1


def test_nobody_is_doubted_where_few_results_repeat():
    assert three_rounds(dict.fromkeys(SITES, 1) | {"s2": 10}).reputation["s2"] == 1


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
