import asyncio
import shutil
import time
from functools import partial

import pytest

from fedjury.contracts.client.ledger import Client
from fedjury.contracts.embedded.host import EmbeddedChain
from fedjury.node.admin import founding
from fedjury.node.admin.commands import ApproveJob, CastVote, MakeInvitation, SupportMotion
from fedjury.node.admin.member_list import read_members
from fedjury.node.admin.motions import Ballot
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Remove
from tests.node.admin.homes import eventually


async def member_list(homes, name):
    return await asyncio.to_thread(read_members, homes[name].folder)


async def test_an_invitation_admits_one_site_under_its_name(homes):
    await homes.federate()
    invitation = await homes.invite(name="b")
    assert [unused.name for unused in (await member_list(homes, "a")).invitations] == ["b"]
    with pytest.raises(FedjuryError, match="is for b"):
        await homes.join("x", invitation)
    await homes.join("b", invitation)
    with pytest.raises(FedjuryError, match="has been used"):
        await founding.join(homes["again"], invitation, "b", homes.config())
    listed = await member_list(homes, "a")
    assert [member.name for member in listed.members] == ["a", "b"]
    assert not listed.invitations
    assert len(list(homes["b"].keys.glob("*.pem"))) == 1


async def test_an_expired_invitation_neither_joins_nor_reads_the_ledger(homes):
    await homes.federate()
    invitation = await homes.invite(hours=3 / 3600)
    (invite,) = homes.node("a").registry.invitations.values()
    await eventually(lambda: time.time() > invite.expires)
    with pytest.raises(FedjuryError, match="has expired"):
        await homes.join("b", invitation)
    assert not homes["b"].mirror.exists()


@pytest.mark.parametrize("landed", [False, True])
async def test_a_join_that_broke_off_can_be_repeated(homes, monkeypatch, landed):
    await homes.federate()
    invitation, send = await homes.invite(), Client.send

    async def break_off(client, call):
        if landed:
            await send(client, call)
        raise ConnectionAbortedError

    with monkeypatch.context() as patch, pytest.raises(ConnectionAbortedError):
        patch.setattr(Client, "send", break_off)
        await homes.join("b", invitation)
    await homes.join("b", invitation)  # With another address, which its daemon then announces.
    await homes.start("b")
    members, advertise = homes.node("a").registry.members, homes["b"].config().advertise
    await eventually(lambda: "b" in members and members["b"].profile.endpoints == advertise)


async def test_invitations_outlast_a_ledger_whose_clock_was_once_far_ahead(homes, monkeypatch):
    ahead = partial(EmbeddedChain.open, clock=lambda: time.time() + 10**8)
    with monkeypatch.context() as patch:
        patch.setattr(EmbeddedChain, "open", ahead)
        await founding.found(homes["a"], "a", homes.config())
    await homes.start("a")
    await homes.join("b", await homes.invite(hours=1))
    assert homes["b"].membership().name == "b"


async def test_a_taken_name_does_not_use_up_the_invitation(homes):
    await homes.federate()
    invitation = await homes.invite()
    with pytest.raises(FedjuryError, match="name is taken"):
        await founding.join(homes["b"], invitation, "a", homes.config())
    await homes.join("b", invitation)
    assert homes["b"].membership().name == "b"


async def test_a_stopped_host_can_invite_but_a_newcomer_must_wait_for_it(homes, monkeypatch):
    monkeypatch.setattr(founding, "JOINING_SECONDS", 1)
    await founding.found(homes["a"], "a", homes.config())
    invitation = await homes.invite()
    with pytest.raises(FedjuryError, match=r"nothing accepts connections there.*its daemon runs"):
        await homes.join("b", invitation)
    await homes.start("a")
    await homes.join("b", invitation)


async def test_nothing_in_the_folder_is_overwritten(homes):
    await founding.found(homes["a"], "a", homes.config())
    homes["b"].folder.mkdir()
    shutil.copytree(homes["a"].folder, homes["c"].folder)
    homes["c"].membership_file.unlink()
    homes["b"].config_file.write_text("mine")
    for name, complaint in (
        ("a", "already a node's home"),
        ("b", "is in the way"),
        ("c", "restore its"),
    ):
        before = homes[name].config_file.read_text()
        with pytest.raises(FedjuryError, match=complaint):
            await founding.found(homes[name], name, homes.config())
        assert homes[name].config_file.read_text() == before


@pytest.mark.parametrize("running", [False, True])
async def test_a_command_does_not_wait_for_ever_for_the_ledger(homes, impatient, running):
    await homes.federate("b")
    await homes.stop("a", *["b"] * (not running))
    with pytest.raises(
        FedjuryError, match=r"ledger is unavailable: no link to a .*nothing was sent"
    ):
        await homes.ask("b", MakeInvitation(), str)


async def test_after_a_job_a_majority_admits_a_late_joiner_who_takes_part_in_the_next(homes):
    await homes.federate("b", "c")
    with pytest.raises(FedjuryError, match="only the founder decides"):
        await homes.invite("b")
    kept_in_hand = await homes.invite()
    await homes.run()
    assert not (await member_list(homes, "a")).invitations
    with pytest.raises(FedjuryError, match="lapsed"):
        await homes.join("x", kept_in_hand)
    assert not homes["x"].mirror.exists()

    invitation = await homes.invite("b", name="d")
    with pytest.raises(FedjuryError, match="yet to vote"):
        await homes.join("d", invitation)
    (motion,) = await eventually(lambda: homes.status("c").motions)
    assert (motion.subject, motion.voters, motion.needed) == ("invite d", ("b",), 1)
    assert not homes.status("b").motions
    assert (await homes.ask("c", SupportMotion(motion.id), Ballot)).carried
    await homes.join("d", invitation, listens=False)
    await homes.start("d")
    assert homes.trainers(await homes.run(), 1) == {"a", "b", "c", "d"}


async def test_a_removed_site_is_told_and_loses_its_links(homes):
    await homes.federate("b", "c")
    await homes.run()
    with pytest.raises(FedjuryError, match="hosts the ledger"):
        await homes.ask("b", CastVote(Remove("a")), Ballot)
    with pytest.raises(FedjuryError, match="choose from a, b, c"):
        await homes.ask("b", CastVote(Remove("C")), Ballot)
    stranded = await homes.submit("b")
    for _ in range(2):  # A second vote by one member counts for nothing.
        ballot = await homes.ask("b", CastVote(Remove("c")), Ballot)
        assert (ballot.carried, ballot.needed, ballot.undecided) == (False, 1, ("a", "c"))
    assert (await homes.ask("a", SupportMotion(ballot.id), Ballot)).carried

    await eventually(lambda: homes.status("c").removed and not homes.status("c").linked)
    await eventually(lambda: "does not accept" in homes.status("c").offline.get("a", ""))
    with pytest.raises(FedjuryError, match="have removed c"):
        await homes.invite("c")
    assert "can never be approved" in homes.job_status("a", stranded).halted
    with pytest.raises(FedjuryError, match="is stuck"):
        await homes.ask("a", ApproveJob(stranded.id), object)
    assert homes.trainers(await homes.run(), 1) == {"a", "b"}
