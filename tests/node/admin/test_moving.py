"""New keys, new addresses and lost ledgers."""

import asyncio
import shutil

import pytest

from fedjury.contracts.client.ledger import Client
from fedjury.node.admin.commands import ApproveJob, MeetMember, ReplaceKeys, Review, ReviewJob
from fedjury.node.admin.member_list import own_card
from fedjury.node.admin.profile_sync import ProfileSync
from fedjury.node.config.endpoints import free_loopback_endpoints
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Change
from tests.node.admin.homes import eventually

pytestmark = pytest.mark.usefixtures("impatient")


def listed(homes, name, at="a"):
    return homes.node(at).registry.members[name].profile


def lose(*databases):
    for database in databases:
        for file in database.parent.glob(f"{database.name}*"):
            file.unlink()


async def move(homes, name):
    await homes.stop(name)
    (endpoint,) = free_loopback_endpoints(1)
    homes.edit(name, listen=endpoint, advertise=(endpoint,))
    await homes.start(name)
    return (endpoint,)


async def test_every_site_replaces_its_keys_during_a_job_and_loses_no_update(homes):
    await homes.federate("b", "c")
    old = {name: homes[name].identity() for name in "abc"}
    job = await homes.submit(rounds=8)
    for round, name in enumerate("bac", 1):
        await eventually(lambda done=round: homes.job_status("a", job).rounds_done >= done)
        assert await homes.ask(name, ReplaceKeys(), bytes) == homes[name].identity().signer.address
    await homes.finish(job)
    assert all(homes.trainers(job, round) == {*"abc"} for round in range(1, 9))
    for name, before in old.items():
        now = homes[name].identity()
        assert listed(homes, name) == now.profile(homes[name].config().advertise)
        for key in ("signing", "tls", "exchange", "sealing"):
            assert getattr(now, key) != getattr(before, key)
        assert len(list(homes[name].keys.glob("*.pem"))) == 1


@pytest.mark.parametrize("name", ["a", "b"])
@pytest.mark.parametrize("crash", ["before sending", "before hearing back", "before the rename"])
async def test_a_crash_while_keys_are_replaced_locks_nobody_out(homes, monkeypatch, name, crash):
    await homes.federate("b", listens=False)
    home, old, reached = homes[name], homes[name].identity(), asyncio.Event()

    async def hang(*_):
        reached.set()
        await asyncio.Event().wait()

    with monkeypatch.context() as patch:
        patch.setattr(
            *(Client, "send") if crash == "before sending" else (ProfileSync, "_promote"), hang
        )
        asking = asyncio.create_task(homes.ask(name, ReplaceKeys(), bytes))
        await reached.wait()
        if crash != "before sending":
            await eventually(lambda: listed(homes, name, at="b").address != old.signer.address)
        await homes.stop(name)
        with pytest.raises(FedjuryError, match="stopped before it answered"):
            await asking
    assert home.identity() == old
    if crash == "before hearing back":
        lose(home.mirror)
    await homes.start(name)
    await eventually(lambda: not home.next_identity_file.exists(), 30)
    assert home.identity() != old
    await eventually(lambda: listed(homes, name).certificate == home.identity().certificate)
    await homes.linked("a", "b")
    changes = [e for e in homes.node("a").ledger.entries() if isinstance(e.event, Change)]
    assert len(changes) == 1


async def test_an_address_changes_with_node_toml(homes):
    await homes.federate("b")
    endpoints = await move(homes, "b")
    await eventually(lambda: listed(homes, "b").endpoints == endpoints)


async def test_a_site_that_was_away_finds_the_changed_host_through_another_member(homes):
    await homes.federate("b")
    await homes.join("c", await homes.invite(), listens=False)
    await homes.start("c")
    await homes.run()
    await homes.stop("c")
    endpoints = await move(homes, "a")
    await eventually(lambda: listed(homes, "a", at="b").endpoints == endpoints)
    await homes.ask("a", ReplaceKeys(), bytes)
    await homes.start("c")
    await homes.linked("c", "a")
    await eventually(lambda: homes["c"].membership().host.profile == listed(homes, "a"))


async def test_a_site_with_no_other_way_finds_the_changed_host_by_its_card(homes):
    await homes.federate("b", listens=False)
    await homes.stop("b")
    await homes.ask("a", ReplaceKeys(), bytes)
    await homes.start("b")
    await eventually(lambda: "certificate is not the one" in homes.status("b").offline.get("a", ""))
    await homes.ask("b", MeetMember(own_card(homes["a"].folder)), int)
    await homes.linked("b", "a")


@pytest.mark.parametrize("keeps_only_its_keys", [False, True])
async def test_a_host_that_lost_its_chain_is_restored(homes, keeps_only_its_keys):
    await homes.federate("b", listens=False)
    job = await homes.submit(rounds=2)
    model = await homes.finish(job)
    entries, home = homes.node("a").ledger.entries(), homes["a"]
    await homes.stop("a")
    lose(home.chain)
    if keeps_only_its_keys:
        lose(home.mirror, home.store)
        for folder in (home.models, home.folder / "worker"):
            shutil.rmtree(folder)
    await homes.start("a")
    if keeps_only_its_keys:
        assert "--meet" in " ".join(homes.status("a").troubles)
        await homes.ask("a", MeetMember(own_card(homes["b"].folder)), int)
        assert homes.job_status("a", job).reasons == {"a": "approve it with `fedjury approve`"}
        review = await homes.ask("a", ReviewJob(), Review)
        await homes.ask("a", ApproveJob(review.id), Review)
    assert await homes.finish(job) == model
    assert homes.trainers(await homes.run(), 1) == {"a", "b"}
    assert homes.node("a").ledger.entries()[: len(entries)] == entries
