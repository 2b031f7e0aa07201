"""Moves between real ledgers, by real homes over TLS, and the audits across them."""

import asyncio
import shutil
from functools import partial

import pytest

from fedjury.contracts.embedded.host import EmbeddedChain
from fedjury.contracts.embedded.methods import Methods
from fedjury.node.admin.commands import (
    CastVote,
    Departed,
    LeaveFederation,
    MoveFederation,
    Moving,
    ReplaceKeys,
    SupportMotion,
)
from fedjury.node.admin.member_list import own_card
from fedjury.node.admin.motions import Ballot
from fedjury.node.audit.access import grant, make_auditor
from fedjury.node.audit.chain import block_hash
from fedjury.node.audit.collect import collect_as_auditor, collect_as_member
from fedjury.node.audit.jobs import audit
from fedjury.node.audit.session import Options
from fedjury.node.audit.trace import trace
from fedjury.node.cli.members import meet_member as meet
from fedjury.node.config.settings import Access
from fedjury.node.maintenance.backup import back_up, restore
from fedjury.node.succession import home_ledgers
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Remove
from tests.contracts.networks import anvil
from tests.node.admin.homes import eventually
from tests.node.admin.test_ledgers import rewind, rpc
from tests.node.admin.test_moving import lose
from tests.node.audit.runs import sql

pytestmark = pytest.mark.usefixtures("impatient")


async def begin(homes, rounds=3):
    await homes.federate("b", "c")
    job = await homes.submit(rounds=rounds, grace=1, figures=False)
    await eventually(lambda: (status := homes.job_status("b", job)) and status.rounds_done)
    return job


async def move(homes, to, *names, **options):
    before = len(homes[to].membership().moves)
    for name in names:
        await homes.ask(name, MoveFederation(to, **options), Moving)
    await moved(homes, before + 1, *names)


async def moved(homes, times, *names):
    def has_moved(name):
        membership = homes[name].membership()
        return (
            len(membership.moves) == times and homes.node(name).ledger.domain == membership.ledger
        )

    await eventually(lambda: all(map(has_moved, names)))


def assert_clean(result):
    assert (result.findings, result.unchecked) == ((), ())


async def test_the_others_go_on_from_a_destroyed_host_and_every_audit_is_clean(homes, tmp_path):
    job = await begin(homes)
    await homes.stop("a")
    shutil.rmtree(homes["a"].folder)
    first = homes.node("b").store.outcome(job.id, 1)
    anchor = block_hash(homes["b"].folder, 3)
    await move(homes, "b", "c", "b")
    await homes.finish(job)
    assert homes.node("c").store.outcome(job.id, 1) == first
    assert block_hash(homes["b"].folder, 3, past=1) == anchor

    result = await audit(homes["c"].folder, Options(offline=True))
    assert_clean(result)
    assert (result.jobs[0].verdicts, result.jobs[0].global_models) == (4, 4)
    assert "which b set up; signed by b, c" in " ".join(result.notes)
    assert not (await trace(homes["c"].folder, Options(offline=True), "")).findings

    ballot = await homes.ask("b", CastVote(Remove("a")), Ballot)
    assert (await homes.ask("c", SupportMotion(ballot.id), Ballot)).carried
    invitation = await homes.invite("b")
    await eventually(lambda: homes.status("c").motions)
    await homes.ask("c", SupportMotion(homes.status("c").motions[0].id), Ballot)
    await homes.join("d", invitation)
    await homes.start("d")
    await eventually(lambda: homes.node("d").ledger.entries() == homes.node("b").ledger.entries())

    request = make_auditor(tmp_path / "office", "inspector").request
    for name in "bc":
        _, audit_pass = await grant(homes[name], request, "")
    await eventually(lambda: homes.node("b").registry.jobs[job.id].grants)
    assert_clean(
        await collect_as_auditor(tmp_path / "office", tmp_path / "1", Options(), audit_pass)
    )
    assert_clean(await collect_as_member(homes["c"].folder, tmp_path / "2", Options()))
    anchored = Options(block=block_hash(homes["d"].folder, result.jobs[0].block)[1])
    for bundle in "12":
        assert_clean(await audit(tmp_path / bundle, anchored))

    for file, table, key in (
        ("ledgers/0/ledger.sqlite", "blocks SET block", "number"),
        ("ledger.sqlite", "blocks SET block", "number"),
        ("ledger.sqlite", "entries SET entry", "position"),
    ):
        copy = shutil.copytree(tmp_path / "2", tmp_path / "copy")
        sql(copy / file, f"UPDATE {table} = x'00' WHERE {key} = 2")
        assert (await audit(copy, anchored)).exit_code == 3
        shutil.rmtree(copy)
    manifest = (tmp_path / "1" / "bundle.json").read_text()
    (tmp_path / "1" / "bundle.json").write_text(manifest.replace('"leader": "b"', '"leader": "c"'))
    assert "too few" in (await audit(tmp_path / "1", anchored)).findings[0].detail

    # Both of the new host's files come back from the members, as on a first ledger.
    await homes.stop("b", "c")
    lose(homes["b"].chain, homes["c"].mirror)
    await homes.start("b", "c")
    await homes.invite("c")


async def test_the_members_leave_a_forked_chain_and_its_host_follows(homes, tmp_path, monkeypatch):
    job = await begin(homes, rounds=4)
    await homes.stop("a", "c")
    shutil.copytree(homes["a"].folder, tmp_path / "backup")
    await homes.start("a")
    await eventually(lambda: homes.job_status("b", job).rounds_done >= 3)
    kept = homes.node("b").store.outcomes(job.id)
    await homes.stop("b")
    await rewind(homes, tmp_path / "backup")
    monkeypatch.setattr(Methods, "stop_waiting", Methods._confirm)
    monkeypatch.setattr(EmbeddedChain, "open", partial(EmbeddedChain.open, sync_timeout=0))
    await homes.start("a", "c")
    await homes.invite(name="on the other branch")
    await eventually(lambda: homes.job_status("c", job).rounds_done >= 2)
    await homes.start("b")
    await eventually(lambda: all("two histories" in homes.status(n).halted for n in "bc"))
    assert "fedjury move" in homes.status("c").halted
    await move(homes, "c", "b", "c")
    await moved(homes, 1, "a")
    await homes.finish(job)
    assert homes.node("c").store.outcomes(job.id)[: len(kept)] == kept
    for name in "bc":
        result = await audit(homes[name].folder, Options())
        assert_clean(result)
        assert "sealed two histories" in " ".join(result.notes)
        assert not homes.node(name).store.faults(job.id)
    assert "that the members dropped" in " ".join(result.notes)
    assert not homes["a"].authority_file.exists()


async def test_a_restored_host_that_starts_first_waits_and_loses_nothing(
    homes, tmp_path, monkeypatch
):
    monkeypatch.setattr(EmbeddedChain, "open", partial(EmbeddedChain.open, sync_timeout=0))
    job = await begin(homes, rounds=4)
    await asyncio.to_thread(back_up, homes["a"], tmp_path / "backup.zip")
    await eventually(lambda: homes.job_status("b", job).rounds_done >= 4)
    await homes.stop("a", "b", "c")
    shutil.rmtree(homes["a"].folder)
    restore(tmp_path / "backup.zip", homes["a"].folder)
    await homes.start("a")
    with pytest.raises(FedjuryError, match="waits for all 3 members"):
        await homes.invite()
    await homes.start("b", "c")
    await homes.finish(job)
    assert_clean(await audit(homes["b"].folder, Options(), data=False))
    assert not any(homes.node(name).store.faults(job.id) for name in "abc")


async def test_a_member_that_missed_newcomers_and_a_move_follows_by_the_signed_blocks(homes):
    await homes.federate("b", "c")
    await homes.stop("c")
    for name in "de":
        await homes.join(name, await homes.invite())
        await homes.start(name)
    await homes.ask("a", ReplaceKeys(), bytes)
    await eventually(lambda: len({homes.node(n).registry.position for n in "abde"}) == 1)
    await move(homes, "b", *"abde")
    await homes.start("c")
    await moved(homes, 1, "c")
    await eventually(lambda: len(homes.node("c").registry.profiles()) == 5)
    for already in (True, False):
        assert (await homes.ask("c", MoveFederation("b"), Moving)).already == already
        assert bool(homes.status("c").moving) != already


async def test_a_site_with_only_an_old_backup_of_its_keys_finds_the_successor_by_a_card(homes):
    await homes.federate("b", "c")
    before = homes["c"].membership_file.read_bytes()
    await homes.stop("a")
    await move(homes, "b", "b", "c")
    await homes.stop("c")
    lose(homes["c"].mirror, homes["c"].pledge_file)
    shutil.rmtree(homes["c"].folder / "ledgers")
    homes["c"].membership_file.write_bytes(before)
    await homes.start("c")
    card = own_card(homes["b"].folder)
    assert await asyncio.to_thread(meet, homes["c"].folder, card) >= card.member.position
    await homes.linked("c", "b")


async def test_from_the_embedded_chain_to_anvil_and_back_with_a_host_that_leaves(homes, tmp_path):
    job = await begin(homes)
    assert (await homes.ask("a", LeaveFederation(), Departed)).hosts_ledger
    with anvil(tmp_path, bytes(20)) as url:
        for name in "abc":
            account = "0x" + homes[name].identity().signer.address.hex()
            await rpc(url, "anvil_setBalance", account, hex(10**24))
        await move(homes, "b", "b", "c", access=Access(1, url))
        await eventually(lambda: "--ledger URL" in " ".join(homes.status("a").troubles))
        await homes.ask("a", MoveFederation("b", Access(1, url)), Moving)
        await eventually(lambda: homes.node("b").registry.is_removed("a"))
        await homes.stop("a")
        await homes.finish(job)
        assert_clean(await collect_as_member(homes["c"].folder, tmp_path / "bundle", Options()))
        assert_clean(await audit(tmp_path / "bundle", Options(ledger=url)))
    await move(homes, "c", "b", "c")
    await homes.invite("b")
    assert_clean(await audit(homes["b"].folder, Options()))
    assert not homes["b"].access_file.exists()


async def test_a_site_that_was_away_passes_over_a_network_that_is_gone(homes, tmp_path):
    await homes.federate("b", "c")
    await homes.stop("c")
    with anvil(tmp_path, homes["b"].identity().signer.address) as url:
        await move(homes, "b", "a", "b", access=Access(1, url))
    await move(homes, "a", "a", "b")
    await homes.start("c")
    await moved(homes, 2, "c")
    await homes.invite("c")


@pytest.mark.parametrize("files_moved", range(4))
async def test_a_crash_while_the_files_are_moved_is_made_good(homes, monkeypatch, files_moved):
    await homes.federate()
    await homes.invite(name="before")
    put, calls = home_ledgers._put, iter(range(99))

    def crash(source, target):
        if next(calls) == files_moved:
            raise FedjuryError("crashed")
        put(source, target)

    monkeypatch.setattr(home_ledgers, "_put", crash)
    await homes.ask("a", MoveFederation("a"), Moving)
    await asyncio.wait([task := homes._tasks.pop("a")])
    assert str(task.exception()) == "crashed"
    await homes.start("a")
    await homes.invite(name="after")
    assert [i.name for i in homes.node("a").registry.invitations.values()] == ["before", "after"]
    assert_clean(await audit(homes["a"].folder, Options()))


async def test_all_are_told_to_move_while_a_host_that_has_left_keeps_the_ledger(homes):
    def is_told(name):
        said = homes.status(name).moving
        return said.startswith("a has left") and "`fedjury move DIR --to NAME`" in said

    await homes.federate("b", "c")
    await homes.linked("a", "b")
    await homes.stop("c")
    assert not is_told("a") and not is_told("b")
    await homes.ask("a", LeaveFederation(), Departed)
    await homes.start("c")
    await eventually(lambda: all(map(is_told, "abc")))
    await move(homes, "b", "b", "c")
    assert not is_told("b") and not is_told("c")
