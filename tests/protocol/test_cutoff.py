"""No update is seen before all that count are committed to, and the draws follow from them."""

import pytest
from msgspec.structs import replace

from fedjury.protocol import ledger
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.messages import (
    Assignment,
    Close,
    Endorsement,
    Update,
    UpdateCommitment,
    Withdrawal,
)
from fedjury.protocol.round import actions
from fedjury.protocol.round.context import RoundContext
from tests.protocol.script import GRACE, JOB, SOUND, Script, profile, update_of, word

OTHERS = {("a", "b"), ("c", "b"), ("d", "b")}


def entered(script):
    entries = script.step(actions.EnterProvenance)
    return ["".join(listed.trainer for listed in entry.commitments) for entry in entries]


def counted(script):
    """As a node finds it that reads the whole ledger at once."""
    context = script.context
    cutoff = RoundContext(context.registry, context.job_entry, JOB, context.start).cutoff
    return cutoff and cutoff.commitments


def test_a_trainer_sends_only_its_commitment_until_a_majority_have_made_their_entries():
    script = Script("b")
    assert script.step() == [actions.TrainUpdate()]
    script.announce()
    assert (script.sent(UpdateCommitment), entered(script)) == (OTHERS, ["abcd"])
    script.enter("ab", map(script.listed, "abcd"))
    assert (script.sent(Update), script.step(actions.RevealUpdate)) == (set(), [])
    script.enter("c", ())
    assert script.sent(Update) == OTHERS
    assert script.step(actions.RevealUpdate) == [actions.RevealUpdate(update_of("b"))]


@pytest.mark.parametrize(("offline", "deadline"), [({}, 100 + 10 * 100), ({"d": 90}, 190)])
def test_a_trainer_makes_its_entry_only_when_it_has_waited_for_the_others(offline, deadline):
    script = Script("b")
    script.now, script.offline = 100, offline
    script.announce("abc")
    assert (entered(script), script.tick.wake) == ([], deadline)
    script.now = deadline
    assert entered(script) == ["abc"]


def test_one_honest_entry_keeps_a_trainer_in():
    script = Script("b")
    script.write("c", ledger.Provenance(JOB.id, 1, b"", b"junk"))
    script.enter("d", [replace(script.listed("a"), update=word("forged"))])
    script.enter("b", map(script.listed, "abcd"))
    assert counted(script) == {name: script.listed(name).update for name in "abcd"}


def test_a_commitment_that_is_entered_after_the_cutoff_does_not_count():
    script = Script("b")
    script.enter("abc", map(script.listed, "abc"))
    script.enter("d", map(script.listed, "abcd"))
    assert set(counted(script)) == set("abc")
    script.train()
    script.receive("a", script.proposal("a", "close", Close(script.assignment(), {})))
    assert "d did not commit to that update" in script.accused()["a"]
    assert ("a", "b") not in script.sent(Endorsement)


def test_of_two_commitments_by_one_trainer_the_first_on_the_ledger_binds_it():
    script = Script("b")
    first = script.signed("d", replace(update_of("d"), model=word("first")))
    script.enter("a", [script.listed("d", first)])
    script.enter("bc", map(script.listed, "abcd"))
    script.train()
    script.receive("a", script.assignment())
    assert "d did not commit to that update" in script.accused()["a"]


def test_a_late_update_never_leaves_its_site():
    script = Script("b")
    script.announce()
    script.enter("acd", map(script.listed, "acd"))
    assert script.step(actions.Send | actions.RevealUpdate | actions.TrainUpdate) == []


def test_a_key_that_a_trainer_takes_later_does_not_change_the_cutoff():
    script, later = Script("b"), Signer(word("later"))
    listed = script.listed("d")
    message = script.signed("d", UpdateCommitment(listed.update))
    script.enter("abc", [replace(listed, signature=later.sign(message.id))])
    script.write("d", ledger.Change(replace(profile("d"), address=later.address)))
    assert counted(script) == {}


def test_a_removal_can_complete_the_majority():
    script = Script("b")
    script.enter("ab", map(script.listed, "abcd"))
    assert counted(script) is None
    for voter in "abc":
        script.write(voter, ledger.Vote(ledger.Remove("d")))
    assert set(counted(script)) == set("abc")


def test_a_quorum_cannot_close_a_round_before_its_cutoff():
    script = Script("b")
    script.settle("close", Close(Assignment(()), {}))
    script.train()
    with pytest.raises(ledger.HistoryError, match="before a majority of the trainers"):
        script.step()


def test_a_restored_home_withdraws_and_is_not_waited_for():
    restored, witness = Script("b"), Script("a")
    restored.train("acd")
    assert (restored.sent(Withdrawal), restored.step(actions.TrainUpdate)) == (OTHERS, [])
    witness.train("acd")
    witness.step()
    assert (witness.state.own(Assignment), witness.tick.wake) == ([], 4 * GRACE)
    witness.receive("b", Withdrawal())
    witness.step()
    assert [a.message for a in witness.state.own(Assignment)] == [witness.assignment("acd")]


def test_a_restored_home_that_meets_its_earlier_update_shows_nobody_its_second():
    script = Script("b")
    second = script.receive("b", replace(update_of("b"), model=word("second")))
    script.train()
    assert script.accused() == {}
    assert second not in [send.signed for send in script.step(actions.Send)]
    assert script.step(actions.RevealUpdate) == [actions.RevealUpdate(update_of("b"))]


def test_the_seed_depends_on_every_trainers_salt_and_an_aggregator_cannot_choose_one():
    script = Script("b")
    script.train()
    true = script.assignment()
    seeds = {script.context.seed(true)}
    for place, assigned in enumerate(true.updates):
        updates = list(true.updates)
        updates[place] = replace(assigned, inspection=SOUND, salt=word("chosen"))
        seeds.add(script.context.seed(Assignment(tuple(updates))))
    assert len(seeds) == 5
    script.receive("a", Assignment(tuple(updates)))
    assert "misreports the salt of d's update" in script.accused()["a"]
