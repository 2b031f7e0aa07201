"""Moving to another ledger, and withdrawing, on the network in memory."""

import pytest

from fedjury.node.admin.commands import MoveFederation
from fedjury.node.harness import in_memory
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import RefusedError, Remove, Vote
from fedjury.protocol.succession import Move, Statement, needed
from tests.node.test_schedules import TINY

A, B, C, D, E = (f"site-{number}" for number in range(5))


@pytest.mark.parametrize(
    ("members", "signers"), [(1, 1), (2, 2), (3, 2), (4, 3), (5, 4), (6, 4), (7, 5), (10, 7)]
)
def test_how_many_must_sign(members, signers):
    assert needed(members) == signers


async def begin(federation, rounds=3, until=1, privacy="open"):
    federation.work_seconds = lambda site, request: 1
    job = await federation.submit(
        rounds=rounds, settings=TINY, privacy=privacy, figures=False, grace=3
    )
    await federation.until(lambda: done(federation, B, job) >= until)
    return job


def done(federation, site, job):
    driver = federation.nodes[site].jobs.get(job.id)
    return driver.rounds_done if driver else 0


def hosts(federation):
    return {site: federation.ledgers[site].shared.host for site in federation.nodes}


def assert_all_agree(federation, job, sites, rounds=3):
    histories = [federation.history(site, job) for site in sites]
    assert len({tuple(r.record.model for r in history.rounds) for history in histories}) == 1
    assert len(histories[0].rounds) == rounds
    assert not any(history.faults for history in histories)


async def test_two_of_three_go_on_without_the_founder_who_follows_when_it_returns(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        job = await begin(federation, rounds=4)
        first = federation.history(B, job).rounds[0].record
        await federation.stop(A)
        await federation.move(B, B)
        await federation.clock.sleep(60)
        assert hosts(federation) == {B: A, C: A}
        assert "needs 1 more" in federation.status(B).moving
        assert f"fedjury move DIR --to {B}" in federation.status(C).moving
        await federation.move(B, C)
        assert (await federation.finish(job)).rounds[0].record == first
        await federation.start(A)
        await federation.finish(job)
        assert set(hosts(federation).values()) == {B}
        assert_all_agree(federation, job, [A, B, C], 4)
        for site in (B, C):
            await federation.nodes[site].ledger.send(Vote(Remove(A)))
        await federation.until(lambda: federation.nodes[C].registry.is_removed(A))


async def test_a_federation_moves_twice_while_its_host_is_well(five_sites):
    async with in_memory(five_sites[:4]) as federation:
        job = await begin(federation, privacy="private")
        spent = federation.nodes[D].account.statement()
        for leader in (B, C):
            await federation.move(leader, B, C, D)
            await federation.until(lambda to=leader: list(hosts(federation).values()) == [to] * 4)
        await federation.finish(job)
        assert_all_agree(federation, job, [A, B, C, D])
        assert federation.nodes[D].account.statement().epsilon == spent.epsilon


async def test_an_agreement_can_be_taken_back_until_it_is_signed(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        job = await begin(federation)
        await federation.move(B, B)
        await federation.move(C, C)
        await federation.clock.sleep(2)
        await federation.operators[B].execute(MoveFederation(""))
        await federation.move(B, C)
        await federation.finish(job)
        assert set(hosts(federation).values()) == {A}


async def forge(federation, leader, entries, signers):
    ledger = federation.ledgers[leader]
    statement = Statement.of(ledger.domain, await ledger.set_up(entries, external=False))
    return Move(
        statement, tuple(federation.ledgers[s].signer.sign(statement.to_sign) for s in signers)
    )


async def claim(federation, cheat, move):
    """The cheat tells its peers that the federation has moved, and would serve that history."""
    ledger = federation.ledgers[cheat]
    entries = ledger.chains.by_domain[move.statement.successor].chain.entries
    ledger.moves, ledger.entries = (move,), lambda after=0, most_bytes=0: entries[after:]
    await federation.stop(*{cheat} & federation.nodes.keys())
    await federation.start(cheat)
    await federation.clock.sleep(3)
    assert "too few members have signed" in " ".join(federation.status(C).troubles)
    ledger.moves = ()
    del ledger.entries


@pytest.mark.parametrize("past", ["whole", "before anyone joined"])
async def test_the_host_and_one_more_of_four_cannot_move_anyone(five_sites, past):
    async with in_memory(five_sites[:4]) as federation:
        job = await begin(federation)
        entries = federation.ledgers[A].entries()[: None if past == "whole" else 1]
        await federation.move(B, C)  # Now C would even fetch the blocks that the claim rests on.
        await claim(federation, A, await forge(federation, A, entries, [A, B, B, A]))
        await federation.finish(job)
        assert not any(ledger.moves for ledger in federation.ledgers.values())


async def test_a_member_that_signs_twice_and_the_old_host_get_no_second_successor(five_sites):
    async with in_memory(five_sites[:4]) as federation:
        job, ledgers = await begin(federation), federation.ledgers
        await federation.stop(A)
        await federation.move(B, B, C, D)

        def withhold(pledge):
            raise FedjuryError("the cheat holds its signature back")

        ledgers[D].save = withhold
        await federation.until(lambda: ledgers[C].pledge.signed)
        await federation.stop(C)
        await federation.start(C)
        for leader in (A, ""):
            with pytest.raises(FedjuryError, match="signs no other"):
                await federation.move(leader, C)
        await claim(federation, A, await forge(federation, A, ledgers[A].entries(), [A, D]))
        assert done(federation, C, job) == 1
        del ledgers[D].save
        await federation.finish(job)
        assert set(hosts(federation).values()) == {B}
        assert_all_agree(federation, job, [A, B, C, D])


async def test_sites_that_ran_ahead_on_a_dropped_branch_go_back_and_pay_for_it(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        job = await begin(federation, rounds=4, privacy="private")
        reserved = federation.nodes[C].account.statement().epsilon
        await federation.stop(B)
        await federation.until(lambda: done(federation, C, job) >= 3)
        await federation.stop(A, C)
        kept = federation.ledgers[B].entries()
        move = await forge(federation, B, kept, [A, B])
        await federation.start(C)
        await federation.ledgers[B].adopt(move, move.statement.inherits(kept))
        await federation.start(B)
        await federation.until(lambda: federation.ledgers[C].moves and C in federation.nodes)
        assert done(federation, C, job) == 1
        await federation.start(A)
        await federation.finish(job)
        assert_all_agree(federation, job, [A, B, C], 4)
        statement = federation.nodes[C].account.statement()
        assert [charge.state for charge in statement.charges] == ["abandoned", "finished"]
        assert statement.epsilon > reserved == federation.nodes[B].account.statement().epsilon


async def test_a_leader_that_is_behind_takes_the_rounds_that_it_lacks(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        job = await begin(federation, rounds=4)
        await federation.stop(B)
        await federation.until(lambda: done(federation, C, job) >= 3)
        await federation.stop(A)
        before = [round.record for round in federation.history(C, job).rounds]
        await federation.start(B)
        await federation.move(B, B, C)
        history = await federation.finish(job)
        assert [round.record for round in history.rounds][:3] == before
        assert_all_agree(federation, job, [B, C], 4)


async def refuse(call):
    raise RefusedError("there is no such call")


@pytest.mark.parametrize(
    ("how", "privacy"), [("withdraw", "summed"), ("leave", "open"), ("unrecorded", "open")]
)
async def test_a_site_that_wants_out_is_in_no_later_round_and_holds_none_up(
    five_sites, how, privacy
):
    async with in_memory(five_sites) as federation:
        job = await begin(federation, privacy=privacy)
        began = federation.clock.now()
        if how == "unrecorded":  # As on a registry from 0.1.0.
            federation.ledgers[C].send = refuse
        await (federation.leave(C) if how == "leave" else federation.withdraw(C, job))
        history = await federation.finish(job)
        assert [C in round.record.sources for round in history.rounds] == [True, False, False]
        assert C not in history.final_test.record.reports
        assert federation.nodes[A].registry.is_removed(C) == (how == "leave")
        assert federation.clock.now() - began < 4 * job.grace + 3 * 3
        assert_all_agree(federation, job, [A, B, D, E])


async def test_a_withdrawal_holds_without_the_ledger_and_across_a_restart(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        job = await begin(federation)
        await federation.stop(A)
        await federation.withdraw(C, job)
        await federation.stop(C)
        asked = []
        federation.work_seconds = lambda site, request: asked.append(site) or 1
        await federation.start_all()
        history = await federation.finish(job)
        assert C not in asked and C not in history.rounds[-1].record.sources
        assert not history.job_entry.takes_part(C)
        assert federation.status(C).jobs[0].halted == "this site has withdrawn from it"


async def test_a_backup_from_before_a_job_learns_what_its_withdrawn_site_spent(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        backup = federation.back_up(C)
        job = await begin(federation, privacy="private")
        await federation.withdraw(C, job)
        await federation.finish(job)
        spent = federation.nodes[C].account.statement().epsilon
        await federation.restore(backup)
        await federation.clock.sleep(10)
        assert federation.nodes[C].account.statement().epsilon == spent > 0


@pytest.mark.parametrize("alone", [False, True])
async def test_a_restored_home_recovers_what_it_signed_and_contradicts_nothing(five_sites, alone):
    async with in_memory(five_sites[:3]) as federation:
        job = await begin(federation, privacy="private")
        backup = federation.back_up(C)
        federation.work_seconds = lambda site, request: 1 if site == C else 5
        await federation.until(lambda: done(federation, C, job) == 2)
        store = federation.nodes[B].store
        await federation.until(lambda: any(e.author == C for e in store.messages(job.id, 3)))
        await federation.stop(*[A, B] * alone)
        await federation.restore(backup)
        await federation.clock.sleep(20 * alone)
        await federation.start_all()
        await federation.finish(job)
        assert_all_agree(federation, job, [A, B, C])
