"""What a site takes back alone, and what no member can pile up."""

import asyncio
import gc
import logging
import tracemalloc

import pytest

from fedjury.node.admin.commands import (
    CastVote,
    Departed,
    DismissAuditor,
    LeaveFederation,
    Review,
    ReviewJob,
    RevokeInvitation,
    WithdrawFromJob,
)
from fedjury.node.admin.member_list import read_members
from fedjury.node.admin.motions import Ballot
from fedjury.node.audit.access import grant, make_auditor
from fedjury.node.audit.collect import collect_as_auditor
from fedjury.node.audit.jobs import audit
from fedjury.node.audit.session import Options
from fedjury.node.cli.status import describe
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Cancel, Post, Provenance, Remove, Submit, Vote
from tests.contracts.members import EVERY_ROLE, word
from tests.node.admin.homes import eventually
from tests.node.admin.test_succession import assert_clean, begin

pytestmark = pytest.mark.usefixtures("impatient")


async def test_a_site_withdraws_while_the_ledger_is_down_and_then_leaves(homes, monkeypatch):
    monkeypatch.setattr("fedjury.node.admin.leaving.RECORDING_SECONDS", 0.2)
    job = await begin(homes, rounds=4)
    await homes.stop("a")
    assert not (await homes.ask("c", WithdrawFromJob(), Departed)).recorded
    last = homes.node("c").registry.jobs[job.id].current_round
    await homes.start("a")
    await eventually(lambda: homes.job_status("a", job).state == "finished")
    assert last < 4 and all(homes.trainers(job, r) == {"a", "b"} for r in range(last + 1, 5))
    assert not homes.node("a").registry.jobs[job.id].takes_part("c")
    for name in "ac":
        assert_clean(await audit(homes[name].folder, Options(), data=False))
    await homes.stop("c")
    monkeypatch.setattr("fedjury.node.admin.leaving.RECORDING_SECONDS", 30)
    assert (await homes.ask("c", LeaveFederation(), Departed)).recorded
    await eventually(lambda: list(homes.node("a").registry.profiles()) == ["a", "b"])
    result = await audit(homes["c"].folder, Options(), data=False)
    assert result.unchecked and not result.findings  # Nobody owes it the rounds that it missed.


async def test_a_stray_token_is_withdrawn_and_every_site_is_told_who_joins(homes, caplog):
    caplog.set_level(logging.INFO, "fedjury")
    await homes.federate("b")
    stray, named = await homes.invite(), await homes.invite(name="west")
    with pytest.raises(FedjuryError, match="no open invitation is known as 'east'"):
        await homes.ask("b", RevokeInvitation("east"), str)
    listed = await asyncio.to_thread(read_members, homes["b"].folder)
    await homes.ask("b", RevokeInvitation(listed.invitations[0].id), str)
    with pytest.raises(FedjuryError, match="used or withdrawn"):
        await homes.join("thief", stray)
    await homes.join("west", named)
    news = (
        f"west has joined, with the fingerprint {homes['west'].identity().profile(()).fingerprint}"
    )
    for name in "ab":
        await eventually(lambda name=name: news in describe(homes.status(name), ""))
    assert {r.member for r in caplog.records if news in r.message} == {"a", "b"}
    assert (await homes.ask("a", CastVote(Remove("west")), Ballot)).carried


async def test_a_stranger_does_not_hide_behind_a_job_of_its_own(homes):
    await homes.federate("b", "stranger")
    await homes.join("c", await homes.invite(), consents=False)
    await homes.start("c")
    for name in ("a", "stranger"):
        await homes.node(name).ledger.send(Submit(word(name), ((name, EVERY_ROLE),), b""))
    await eventually(lambda: len(homes.node("b").registry.jobs) == 2)
    assert "stranger" in homes.status("b").newcomers
    job = await homes.submit()
    fingerprints = {n: homes[n].identity().profile(()).fingerprint for n in ("stranger", "c")}
    assert (await homes.ask("b", ReviewJob(job.id.hex(), True), Review)).newcomers == fingerprints


async def test_one_site_ends_an_auditors_grant(homes, tmp_path):
    await homes.federate("b")
    job = await homes.run(figures=False)
    request = make_auditor(tmp_path / "office", "inspector").request
    for name in "ba":
        _, audit_pass = await grant(homes[name], request, "")
    await collect_as_auditor(tmp_path / "office", tmp_path / "1", Options(), audit_pass)
    assert await homes.ask("b", DismissAuditor("inspector"), bytes) == job.id
    await eventually(lambda: not homes.node("a").registry.jobs[job.id].grants)
    with pytest.raises(FedjuryError, match="cannot reach a"):
        await collect_as_auditor(tmp_path / "office", tmp_path / "2", Options(), audit_pass)
    with pytest.raises(FedjuryError, match="needs new keys"):
        await grant(homes["a"], request, "")


async def test_what_a_member_writes_stays_out_of_the_others_memory(homes, monkeypatch):
    monkeypatch.setattr("fedjury.node.driver.node.MAX_OPEN_PROPOSALS", 2)
    await homes.federate("b")
    await homes.run(figures=False)
    send, junk = homes.node("b").ledger.send, bytes(range(256)) * 1000
    for number in range(8):
        alone, both = word(f"alone {number}"), word(f"both {number}")
        await send(Submit(alone, (("b", EVERY_ROLE),), junk))
        await send(Provenance(alone, 1, b"", junk))
        await send(Post(alone, 3, junk))
        await send(Submit(both, (("a", EVERY_ROLE), ("b", EVERY_ROLE)), junk))
        await send(Vote(Cancel(both)))
    await eventually(lambda: homes.node("a").registry.position == homes.node("b").registry.position)
    assert len(homes.node("a").jobs) == 1 + 2
    await homes.stop("a", "b")
    tracemalloc.start()
    try:
        await homes.start("a")
        gc.collect()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert len(homes.node("a").registry.jobs) == 17
    assert held < 32 * len(junk) / 4
