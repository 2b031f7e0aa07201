import asyncio

import pytest

from fedjury.node.admin.commands import Purge, PurgeJob
from fedjury.node.admin.model_selection import choose
from fedjury.node.admin.operator import Operator
from fedjury.node.audit.jobs import audit
from fedjury.node.audit.session import Options
from fedjury.node.cli.purge import purge
from fedjury.node.harness import in_memory
from fedjury.node.harness.schedules import TINY
from fedjury.node.store.retention import LEAST_BYTES
from fedjury.protocol.errors import FedjuryError
from fedjury.roles.storage.local import LocalTensors
from fedjury.roles.storage.models import ModelStore

JOB = {"privacy": "open", "settings": TINY, "figures": False, "grace": 3}


def files(folder):
    return {bytes.fromhex(path.stem) for path in folder.glob("*.safetensors")}


async def test_purging_hands_on_the_evidence_until_the_last_site_insists(homes):
    await homes.federate("b", "c", spare_updates_mib=0)
    job = await homes.submit(rounds=3, name="digits")
    with pytest.raises(FedjuryError, match="has not ended"):
        await homes.ask("a", PurgeJob("digits"), Purge)
    model = await homes.finish(job)
    LocalTensors(homes["b"].folder / "worker", job.id).save(
        1, ModelStore(homes["b"].models).open(model)
    )

    ModelStore(homes["b"].models).path(bytes(32)).write_text("an update that has no row")
    done = await homes.ask("b", PurgeJob("digits"), Purge)
    assert done.in_use and files(homes["b"].models) == {model, job.model}
    assert choose(homes["b"]).model == model
    await homes.stop("b")
    await asyncio.to_thread(purge, homes["b"].folder, "digits", deployed=True)
    await homes.start("b")
    await homes.linked("b", "a", "c")
    assert not files(homes["b"].models) and not list(homes["b"].folder.rglob("*.safetensors"))
    with pytest.raises(FedjuryError, match="was purged"):
        choose(homes["b"], job.id.hex())

    await homes.ask("a", PurgeJob("digits", deployed=True), Purge)
    held = files(homes["c"].models)
    with pytest.raises(FedjuryError, match=r"cannot be handed on \(.*no longer keeps"):
        await homes.ask("c", PurgeJob("digits"), Purge)
    assert files(homes["c"].models) == held
    assert (await audit(homes["b"].folder, Options(), data=False)).passed

    assert (await homes.ask("c", PurgeJob("digits", True, force=True), Purge)).abandoned
    result = await audit(homes["b"].folder, Options(), data=False)
    assert (result.exit_code, result.findings, result.jobs[0].verdicts) == (4, (), 4)
    gone = "b no longer keeps it, and no member gave it"
    for what in (f"a's update: {gone}", "whether the updates give the global model"):
        assert {1, 2, 3} <= {step.round for step in result.unchecked if step.what == what}


async def test_two_that_purge_at_once_do_not_rely_on_each_other(five_sites):
    async with in_memory(five_sites[:2]) as federation:
        history = await federation.conclude(await federation.submit(rounds=2, **JOB))
        nodes, request = federation.nodes.values(), PurgeJob("job", deployed=True)
        federation.network.delay = (0.1, 0.2)
        purges = (Operator(node).execute(request) for node in nodes)
        await asyncio.gather(*purges, return_exceptions=True)
        left = set().union(*(files(node.compute.models.folder) for node in nodes))
        assert {s.model for round in history.rounds for s in round.record.sources.values()} <= left


async def test_a_site_that_withdraws_in_mid_round_hands_on_that_rounds_updates_too(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        federation.network.delay = (0.2, 0.3)
        for node in federation.nodes.values():
            node.retention.spare_bytes = 0
        job = await federation.submit(rounds=3, **JOB)
        settled = federation.nodes["site-0"].registry.jobs[job.id].quorum_certificates
        await federation.until(lambda: (2, "close") in settled)
        leaver = next(name for name in settled[2, "close"].signers if name != "site-0")
        await federation.withdraw(leaver, job)
        history, node = await federation.finish(job), federation.nodes[leaver]
        assert node.jobs[job.id].rounds_done == 1
        for _ in range(2):
            await federation.operators[leaver].execute(PurgeJob("job"))
        assert not files(federation.models(leaver))
        for source in history.rounds[1].record.sources.values():
            stores = [node.store for node in federation.nodes.values()]
            assert any(store.holds(job.id, source.model, "inherited") for store in stores)


async def test_a_long_job_fits_its_budget_and_a_site_that_was_away_still_catches_up(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        for node in federation.nodes.values():
            node.retention.spare_bytes, node.retention.job_bytes = 0, 9 * LEAST_BYTES
        job = await federation.submit(rounds=9, **JOB)
        await federation.until(lambda: federation.nodes["site-0"].registry.jobs[job.id].started_at)
        await federation.stop("site-2")
        history = await federation.finish(job)
        models = [round.record.model for round in history.rounds]
        for node in federation.nodes.values():
            held = files(node.compute.models.folder)
            assert 6 <= len(held) <= 10 and {job.model, *models[-2:]} <= held
            assert models[0] not in held and node.store.removed(job.id).covers(1)
        away = await federation.start("site-2")
        assert (await federation.finish(job, ["site-2"])).model == history.model
        assert away.store.removed(job.id).covers(1) and away.compute.models.has(history.model)
