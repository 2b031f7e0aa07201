"""Moves that break off half way, and members that sign twice."""

from unittest.mock import patch

import pytest

from fedjury.node.admin.commands import MoveFederation
from fedjury.node.harness import in_memory
from fedjury.node.succession.messages import Pledge, Stance, Wish
from fedjury.node.succession.mover import Mover
from fedjury.protocol.codec import encode
from fedjury.protocol.errors import FedjuryError
from tests.node.test_schedules import TINY
from tests.node.test_succession import A, B, C, D, assert_all_agree, begin, forge, hosts


def hold_back(ledger):
    """The site agrees to a draft, and does not get to sign it. `del ledger.save` ends that."""
    save = ledger.save

    def unless_signed(pledge):
        if pledge.signed:
            raise FedjuryError("its disk is full")
        save(pledge)

    ledger.save = unless_signed


async def test_a_move_outlives_a_leader_that_is_lost_when_only_some_have_signed(five_sites):
    async with in_memory(five_sites[:4]) as federation:
        job, ledgers = await begin(federation), federation.ledgers
        await federation.stop(A)
        hold_back(ledgers[D])
        await federation.move(B, B, C, D)
        await federation.until(lambda: ledgers[C].pledge.signed)
        await federation.stop(B, C, D)
        del ledgers[D].save
        for site in (A, C, D):
            await federation.start(site)
        await federation.move(B, A)
        await federation.until(lambda: set(hosts(federation).values()) == {B}, 30)
        await federation.until(lambda: len(federation.nodes) == 3)
        await federation.move(C, A, C, D)
        await federation.finish(job)
        assert_all_agree(federation, job, [A, C, D])


@pytest.mark.parametrize("then", [A, B], ids=["another move", "that move"])
async def test_a_leader_that_signed_as_the_others_cancelled_is_freed_by_any_move(five_sites, then):
    async with in_memory(five_sites[:3]) as federation:
        job, ledgers = await begin(federation), federation.ledgers
        hold_back(ledgers[C])
        await federation.move(B, B, C)
        await federation.until(lambda: ledgers[B].pledge.signed)
        await federation.operators[C].execute(MoveFederation(""))
        del ledgers[C].save
        await federation.finish(job, [A, C])
        assert "is paused until" in federation.status(B).moving
        assert f"{B} has signed to move" in federation.status(A).moving
        for site in {C, then}:
            await federation.operators[site].execute(MoveFederation(then, abandon=True))
        await federation.until(lambda: all(ledger.moves for ledger in ledgers.values()), 30)
        await federation.finish(job)
        assert set(hosts(federation).values()) == {then}
        assert_all_agree(federation, job, [A, B, C])


async def test_a_restored_site_signs_no_second_statement(five_sites):
    async with in_memory(five_sites[:4]) as federation:
        await begin(federation)
        ledgers = federation.ledgers
        hold_back(ledgers[D])
        await federation.move(B, B, C, D)
        await federation.until(lambda: ledgers[C].pledge.signed)
        await federation.clock.sleep(2)
        await federation.stop(C)
        ledgers[C].pledge = Pledge(ledgers[C].domain)
        await federation.start(C)
        await federation.move(A, A, C, D)
        await federation.clock.sleep(20)
        assert not ledgers[C].pledge.signed
        assert f"{C} objects: it signed a move to {B}" in federation.status(A).moving


async def show_each_its_own_draft(federation, leader):
    ledger = federation.ledgers[leader]
    moves = {site: await forge(federation, leader, ledger.entries(), [leader]) for site in (A, C)}

    async def answer(mover, caller, body):
        draft, signatures = moves[caller.name].statement, moves[caller.name].signatures
        agreements = (ledger.signer.sign(draft.to_agree),)
        return encode(Stance((), Wish(leader), True, 0, b"", draft, "", agreements, signatures))

    await federation.stop(leader)
    with patch.object(Mover, "_answer", answer):
        await federation.start(leader)
    await federation.clock.sleep(5)


async def test_a_leader_that_signs_twice_cannot_split_two_who_are_linked(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        await federation.run(rounds=1, settings=TINY, privacy="open", figures=False)
        await show_each_its_own_draft(federation, B)
        federation.network.delay = (0.1, 0.1)
        await federation.move(B, A, C)
        await federation.clock.sleep(10)
        assert not any(ledger.moves for ledger in federation.ledgers.values())
        assert f"{B} has signed another statement" in federation.status(A).moving
        await federation.move(C, A, C)
        await federation.until(lambda: [hosts(federation).get(s) for s in (A, C)] == [C, C], 30)


async def test_two_of_three_that_were_split_while_apart_name_who_signed_twice(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        await federation.run(rounds=1, settings=TINY, privacy="open", figures=False)
        await federation.stop(A, C)
        await show_each_its_own_draft(federation, B)
        for site in (A, C):
            await federation.start(site)
            await federation.move(B, site)
            await federation.until(lambda site=site: federation.ledgers[site].moves)
            await federation.stop(site)
        await federation.start_all()
        await federation.clock.sleep(10)
        for site in (A, C):
            assert f"{B} signed both, which splits" in " ".join(federation.status(site).troubles)
