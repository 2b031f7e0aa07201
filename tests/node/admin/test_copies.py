"""A home is copied, and both run."""

import asyncio
import shutil

import pytest

from fedjury.node.admin.commands import Departed, LeaveFederation
from fedjury.node.admin.control import NotRunningError, command
from fedjury.node.config.endpoints import free_loopback_endpoints
from fedjury.node.config.identity import Identity, Keyring
from fedjury.node.harness.virtual import VirtualClock
from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.runtime.tasks import running
from fedjury.node.transport import copies
from fedjury.node.transport.wire import CopyRuns, ProveRunning
from fedjury.protocol.errors import FedjuryError, InvalidError
from tests.node.admin.homes import eventually


@pytest.mark.parametrize("name", ["a", "c"], ids=["the host's", "another's"])
async def test_the_second_is_told_and_the_first_works_on(homes, name, caplog, monkeypatch):
    monkeypatch.setattr(copies, "TIE_MILLISECONDS", 0)
    await homes.federate("b", "c")
    await homes.stop(name)
    shutil.copytree(homes[name].folder, homes["copy"].folder)
    homes.edit("copy", listen=free_loopback_endpoints(1)[0])
    await homes.start(name)
    job = await homes.submit(rounds=4)
    await eventually(lambda: homes.node("b").store.last_outcome(job.id))
    with pytest.raises(FedjuryError, match="with this site's keys was running first"):
        await homes._live("copy", asyncio.Future(), None)
    homes.operators.pop("copy", None)
    await homes.finish(job)
    assert all(homes.trainers(job, round) == {"a", "b", "c"} for round in range(1, 5))
    assert not any(homes.node(site).store.faults(job.id) for site in "abc")
    assert "has turned away a copy of this home" in caplog.text


async def test_a_command_in_a_copy_does_not_reach_the_originals_daemon(homes):
    await homes.federate()
    homes["copy"].folder.mkdir()
    for file in (homes["a"].control_file, homes["a"].lock_file):
        shutil.copy(file, homes["copy"].folder)
    with pytest.raises(NotRunningError):
        await command(homes["copy"], LeaveFederation(), Departed)
    assert not homes.status("a").left


async def test_a_peer_cannot_fake_a_copy(homes):
    await homes.federate("b")
    await homes.linked("a", "b")
    liar, victim = homes.node("a").peers, homes.node("b").peers._process
    earlier_self = copies.Process(homes.node("b").keyring, homes.node("b").clock)
    stranger = copies.Process(homes.node("a").keyring, homes.node("a").clock)
    for proof in (
        await liar.ask("b", ProveRunning(victim.id)),
        earlier_self.prove("a guess"),
        stranger.prove(victim.id),
    ):
        with pytest.raises(PeerError, match="proves no copy"):
            await liar.ask("b", CopyRuns(proof))


@pytest.mark.parametrize("gap", [0, 0.5, 3, 1e6])
async def test_exactly_one_of_two_gives_way(gap):
    clock, keyring = VirtualClock(), Keyring("a", Identity.from_seed(b""))
    async with running(clock.run()):
        first = copies.Process(keyring, clock)
        await clock.sleep(gap)
        second = copies.Process(keyring, clock)
        proofs = second.prove(first.id), first.prove(second.id)
        await clock.sleep(0.2)
    gives_way = first.came_second(proofs[0]), second.came_second(proofs[1])
    assert gives_way == (False, True) or (gap < 1 and gives_way == (True, False))
    with pytest.raises(InvalidError):
        first.came_second(proofs[1])
