"""The round's rules, each as a short script of what one member receives and then does."""

import msgspec
import pytest
from msgspec.structs import replace

from fedjury.protocol.ledger import HistoryError, Remove, Vote
from fedjury.protocol.messages import (
    Absence,
    Assignment,
    Close,
    Commitment,
    Endorsement,
    Proposal,
    Record,
    Report,
    Update,
)
from fedjury.protocol.round import actions, validate
from fedjury.protocol.round.timeouts import Tick, Timeouts, Transfer
from fedjury.protocol.work import Inspection
from tests.protocol.script import GRACE, Script, word


def assigned_by(script):
    """The trainers of each assignment that this member has signed."""
    script.step()
    own = script.state.own(Assignment)
    return ["".join(update.trainer for update in signed.message.updates) for signed in own]


def closed(me="b", **report):
    script = Script(me)
    script.train()
    script.settle("close", script.commit(script.assignment(), **report))
    return script


def judged(me="b"):
    script = closed(me)
    script.reveal()
    return script, script.compute()


def test_only_the_first_aggregator_assigns_and_as_soon_as_all_updates_are_in():
    first, second = Script("a"), Script("b")
    for script in (first, second):
        script.train()
    assert (assigned_by(first), assigned_by(second)) == (["abcd"], [])


def test_an_update_counts_only_once_its_model_has_been_inspected():
    script = Script("a")
    script.train("abc")
    script.train("d", inspected=False)
    assert script.step(actions.InspectUpdate) == [actions.InspectUpdate(script.updates["d"])]
    assert assigned_by(script) == []


def test_without_a_majority_of_updates_no_time_is_long_enough():
    script = Script("a")
    script.train("ab")
    script.step()
    script.now = 10**6
    assert assigned_by(script) == []
    assert script.state.progress.waiting_for == ("c", "d")


@pytest.mark.parametrize(
    ("majority_took", "offline", "deadline"),
    [(1, {}, 1 + 4 * GRACE), (100, {}, 100 + 10 * 100), (1, {"d": 0}, GRACE)],
    ids=["online", "online in a long round", "offline"],
)
def test_a_missing_trainer_is_waited_for_as_the_manual_says(majority_took, offline, deadline):
    script = Script("a")
    script.train("")
    script.step()
    script.now, script.offline = majority_took, offline
    script.train("abc")
    assert assigned_by(script) == []
    assert script.tick.wake == deadline
    script.now = deadline
    assert assigned_by(script) == ["abc"]


def test_a_removed_trainer_is_not_waited_for():
    script = Script("a")
    script.train("abc")
    for voter in "abc":
        script.write(voter, Vote(Remove("d")))
    assert assigned_by(script) == ["abc"]


@pytest.mark.parametrize(("offline", "turn"), [({}, GRACE / 3), ({"a": 0}, 3)])
def test_the_next_aggregator_steps_in_when_the_first_is_late_or_offline(offline, turn):
    script = Script("b")
    script.offline = offline
    script.train()
    assert (assigned_by(script), script.tick.wake) == ([], turn)
    script.now = turn
    assert assigned_by(script) == ["abcd"]


def test_a_false_assignment_is_proof_and_passes_the_turn_at_once():
    script = Script("b")
    script.train()
    script.receive("a", script.assignment(inspection=Inspection.refused("it smells")))
    assert script.accused() == {"a": "its assignment is false: it misreports a's update"}
    assert ("c", "a") in script.sent(Assignment)
    assert assigned_by(script) == ["abcd"]


def test_an_assignment_out_of_member_order_is_false():
    script = Script("c")
    script.train()
    script.receive("a", script.assignment("badc"))
    assert "member order" in script.accused()["a"]
    assert script.step(actions.RunTests) == []


def test_a_tester_sends_its_commitment_before_the_close_and_its_report_only_after():
    script = Script("b")
    script.train()
    assignment = script.receive("a", script.assignment()).message
    assert script.step(actions.RunTests) == [actions.RunTests(assignment)]
    close = script.commit(assignment)
    assert (len(script.sent(Commitment)), script.sent(Report)) == (3, set())
    script.settle("close", close)
    assert script.sent(Report) == {("a", "b"), ("c", "b"), ("d", "b")}


def test_a_witness_endorses_a_whole_close():
    script = Script("b")
    script.train()
    script.receive("a", script.proposal("a", "close", script.commit(script.assignment())))
    assert script.sent(Endorsement) == {("a", "b")}


def test_a_witness_forwards_an_omitted_update_and_does_not_endorse():
    script = Script("b")
    script.train()
    script.receive("a", script.proposal("a", "close", script.commit(script.assignment("abc"))))
    assert ("a", "d") in script.sent(Update)
    assert (script.sent(Endorsement), script.accused()) == (set(), {})


def test_a_witness_forwards_an_omitted_commitment_and_does_not_endorse():
    script = Script("b")
    script.train()
    close = script.commit(script.assignment())
    short = Close(close.assignment, {name: close.commitments[name] for name in "abc"})
    script.receive("a", script.proposal("a", "close", short))
    assert ("a", "d") in script.sent(Commitment)
    assert script.sent(Endorsement) == set()


def test_an_aggregator_submits_with_a_majority_of_endorsements_and_not_before():
    script = Script("a")
    script.train()
    script.commit(script.assignment())
    script.step()
    [proposal] = script.state.own(Proposal)
    script.endorse(proposal, "b")
    assert script.step(actions.Submit) == []
    script.endorse(proposal, "c")
    [submit] = script.step(actions.Submit)
    script.write("a", submit.settle)
    assert script.state.quorum_certificate("close").signers == ("a", "b", "c")


def test_a_member_that_reloads_its_messages_signs_nothing_new():
    script = Script("a")
    script.train()
    script.commit(script.assignment())
    before, saved = script.step(), script.state
    script.state = script.empty_state()
    script.state.inspections = saved.inspections
    for signed in saved.messages.values():
        script.state.add(signed)
    assert script.step() == before
    assert script.state.messages == saved.messages


def test_a_report_that_is_withheld_is_waited_for_one_grace():
    script = closed()
    script.reveal("abc")
    assert (script.step(actions.JudgeReports), script.tick.wake) == ([], GRACE)
    script.now = GRACE
    assert set(script.compute().reports) == set("abc")


def test_a_report_other_than_the_one_committed_to_is_not_judged():
    script = closed()
    script.reveal("abc")
    script.receive("d", replace(script.reports["d"].message, salt=word("another")))
    script.step()
    script.now = GRACE
    assert set(script.compute().reports) == set("abc")


def test_reports_out_of_bounds_are_not_judged():
    script = closed(correct=11)
    script.reveal()
    assert script.compute().reports == {}


def test_a_witness_endorses_the_record_that_it_has_rebuilt():
    script, record = judged()
    script.receive("a", script.proposal("a", "record", record))
    assert script.sent(Endorsement) == {("a", "b")}


def test_a_record_with_another_model_is_proof_and_the_next_aggregator_proposes():
    script, record = judged()
    script.receive("a", script.proposal("a", "record", replace(record, model=word("tampered"))))
    assert "model that the evidence does not give" in script.accused()["a"]
    assert ("a", "b") not in script.sent(Endorsement)
    assert ("c", "b") in script.sent(Proposal)


@pytest.mark.parametrize("field", msgspec.structs.fields(Record), ids=lambda field: field.name)
def test_no_field_of_a_record_goes_unchecked(field):
    _, record = judged()
    value = getattr(record, field.name)
    other = value + 1 if isinstance(value, int) else type(value)()
    assert list(validate.record_faults(record, record)) == []
    assert list(validate.record_faults(replace(record, **{field.name: other}), record))


def test_a_committed_round_finishes_and_the_next_starts_from_its_model():
    script, record = judged()
    script.settle("record", record)
    [finish] = script.step(actions.Finish)
    assert (finish.next_start.round, finish.next_start.base) == (2, word("average"))
    assert len(finish.evidence) == 12  # Each member's update, commitment and report.


@pytest.mark.parametrize(
    ("change", "last", "cause"),
    [({"verdict": word("false")}, False, "verdict"), ({}, True, "ends the job before")],
)
def test_a_quorum_does_not_make_a_false_record_true(change, last, cause):
    script, record = judged()
    script.settle("record", replace(record, **change), last)
    with pytest.raises(HistoryError, match=cause):
        script.step()


@pytest.mark.parametrize(
    ("rate", "stops_at", "ends"),
    [(0, 0, 120), (3000, 1, 120), (25_000, 1, 320), (25_000, 0.5, 220), (5000, 100, 1200)],
    ids=["mute", "trickling", "slow", "stopping halfway", "never ending"],
)
def test_a_members_time_follows_its_transfer_only_while_that_is_on_pace(rate, stops_at, ends):
    context, size = Script("a").context, 5_000_000
    context.job = replace(context.job, model_bytes=size)

    def is_late(now):
        at = min(now, size * stops_at / rate) if rate else 0
        tick = Tick(now, {}, {"d": Transfer(int(rate * at), at)})
        return tick.reached(Timeouts(context, tick).for_work("d", 0, 1))

    assert next(filter(is_late, range(10_000))) == ends


def test_a_witness_checks_its_own_work_before_it_accuses():
    script = Script("b")
    script.train()
    own = script.updates["c"].id
    script.state.inspections[own] = Inspection(step=7.0)
    script.receive("a", script.assignment())
    assert script.step(actions.Recheck) == [actions.Recheck("a")]
    assert not script.state.faults
    script.state.inspections[own] = Inspection(step=1.0)
    script.state.rechecked.add("a")
    assert script.accused() == {}


@pytest.mark.parametrize(
    ("duty", "notices", "waits"),
    [("trainer", 1, False), ("trainer", 2, True), ("trainer", 3, False), ("tester", 1, True)],
)
def test_a_member_is_waited_for_unless_its_last_word_is_that_it_cannot(duty, notices, waits):
    script = Script("a")
    script.announce("abc")
    for number in range(notices, 0, -1):
        script.receive("d", Absence(duty, number))
    assert bool(script.step(actions.EnterProvenance)) != waits


def test_absences_do_not_make_a_minority_enough():
    script = Script("a")
    script.announce("ab")
    for name in "cd":
        script.receive(name, Absence("trainer", 1))
    assert not script.step(actions.EnterProvenance)
