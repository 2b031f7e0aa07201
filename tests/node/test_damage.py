"""Bits that flip on a site's disk."""

from contextlib import closing

import pytest
import torch

from fedjury.node.harness import in_memory
from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.store.database import Store
from fedjury.node.transport.wire import GetChunk
from fedjury.protocol.codec import encode
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.messages import Update, UpdateCommitment, read
from fedjury.protocol.work import Evaluate, Train
from fedjury.roles.storage import models as stored
from fedjury.roles.storage.local import LocalTensors
from tests.node.sites import QUICK, phase

JOB = {"rounds": 3, "privacy": "open", "settings": QUICK}


def flip(path):
    content = bytearray(path.read_bytes())
    content[-2] ^= 0x10
    path.write_bytes(content)


def cut(path):
    path.write_bytes(path.read_bytes()[:-1])


def faults(federation, job):
    return [fault for node in federation.nodes.values() for fault in node.store.faults(job.id)]


def round_at(federation, site, job):
    return federation.nodes[site].jobs[job.id].round


@pytest.fixture(scope="module")
def undisturbed():
    return {}


@pytest.fixture
async def model(five_sites, undisturbed):
    if not undisturbed:
        async with in_memory(five_sites[:3]) as federation:
            undisturbed["model"] = (await federation.run(**JOB)).model
    return undisturbed["model"]


@pytest.mark.parametrize(
    "harm", [flip, cut, lambda path: path.unlink()], ids=["flip", "cut", "lose"]
)
async def test_a_stopped_sites_current_model_is_fetched_again(five_sites, model, harm):
    async with in_memory(five_sites[:3]) as federation:
        federation.work_seconds = lambda site, request: isinstance(request, Train)
        job = await federation.submit(**JOB)
        await federation.until(lambda: phase(federation, "site-2", job) == (2, "training"))
        base = round_at(federation, "site-2", job).context.start.base
        path = federation.nodes["site-2"].compute.models.path(base)
        await federation.stop("site-2")
        harm(path)
        await federation.start("site-2")
        assert (await federation.finish(job)).model == model
        assert not faults(federation, job)
        assert stored.hash_file(path).digest() == base


@pytest.mark.parametrize("unseen", [False, True], ids=["written", "with no trace in its times"])
@pytest.mark.parametrize("site", ["site-0", "site-2"], ids=["a witness", "the next aggregator"])
async def test_an_update_that_rots_after_its_inspection_accuses_nobody(
    five_sites, model, monkeypatch, site, unseen
):
    if unseen:
        monkeypatch.setattr(stored, "_version", lambda path: (path.stat().st_size,))
    async with in_memory(five_sites[:3]) as federation:
        federation.work_seconds = lambda name, request: (
            (1 + (name != site)) * isinstance(request, Evaluate)
        )
        job = await federation.submit(**JOB)
        await federation.until(lambda: phase(federation, site, job) == (2, "testing"))
        await federation.clock.sleep(1.5)
        update = round_at(federation, site, job).state.counted("site-1").message
        flip(federation.nodes[site].compute.models.path(update.model))
        assert (await federation.finish(job)).model == model
        assert not faults(federation, job)


async def test_a_site_whose_only_copy_of_its_update_is_damaged_says_so(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        federation.work_seconds = lambda site, request: 2 * (site != "site-2")
        job = await federation.submit(**JOB | {"rounds": 1})
        await federation.until(lambda: phase(federation, "site-2", job) == (1, "training"))
        await federation.clock.sleep(1)
        (update,) = round_at(federation, "site-2", job).state.own(Update)
        flip(federation.nodes["site-2"].compute.models.path(update.message.model))
        history = await federation.finish(job, seconds=20)
        assert set(history.rounds[0].record.sources) == {"site-0", "site-1"}
        assert not faults(federation, job)


async def test_a_damaged_file_is_not_served_and_is_replaced(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        history = await federation.run(**JOB)
        old, models = history.rounds[0].record.model, federation.nodes["site-1"].compute.models
        flip(models.path(old))
        with pytest.raises(PeerError, match="its copy is damaged"):
            await federation.nodes["site-0"].peers.ask(
                "site-1", GetChunk(history.job.id, old, 0, 8)
            )
        await federation.until(lambda: stored.hash_file(models.path(old)).digest() == old, 10)


@pytest.mark.parametrize("table", ["jobs", "outcomes"])
async def test_a_stopped_sites_job_or_last_round_is_worked_out_again(five_sites, model, table):
    async with in_memory(five_sites[:3]) as federation:
        federation.work_seconds = lambda site, request: isinstance(request, Train)
        job = await federation.submit(**JOB)
        await federation.until(lambda: phase(federation, "site-2", job) == (2, "training"))
        store = federation.nodes["site-2"].store
        await federation.stop("site-2")
        true = job.model if table == "jobs" else store.last_outcome(job.id).record.model
        ((body,),) = store._writer.execute(f"SELECT body FROM {table}")
        store._writer.execute(f"UPDATE {table} SET body = ?", (body.replace(true, true[::-1]),))
        await federation.start("site-2")
        assert (await federation.finish(job, ["site-2"], 60)).model == model
        assert not faults(federation, job)


def test_a_damaged_local_state_is_not_used(tmp_path):
    local, module = LocalTensors(tmp_path, b"job"), torch.nn.Identity()
    for round in (1, 2):
        local.save_state(round, {"steps": round}, module)
    flip(last := max(tmp_path.rglob("*.state")))
    with pytest.raises(FedjuryError, match="is damaged"):
        local.state(2, module)
    last.unlink()
    assert local.state(2, module) == {"steps": 1}


def test_a_damaged_item_is_not_used():
    with closing(Store(None)) as store:
        store.save_item(b"job", "class counts", (40, 2))
        store._writer.execute(
            "UPDATE items SET body = ? WHERE item = 'class counts'", (encode((40, 66)),)
        )
        with pytest.raises(FedjuryError, match="has damaged the class counts"):
            store.item(b"job", "class counts", tuple[int, ...])


async def test_a_damaged_message_is_not_taken_for_a_second_one(five_sites, model):
    async with in_memory(five_sites[:3]) as federation:
        federation.work_seconds = lambda site, request: 5 * (site == "site-2")
        job = await federation.submit(**JOB)
        await federation.until(lambda: phase(federation, "site-2", job) == (1, "training"))
        await federation.clock.sleep(1)
        node = federation.nodes["site-2"]
        true = next(e for e in node.store.messages(job.id, 1) if e.author == "site-1")
        message = read(node.registry.domain, true).message
        assert isinstance(message, UpdateCommitment)
        await federation.stop("site-2")
        false = encode(true).replace(message.update, message.update[::-1])
        query = "UPDATE letters SET envelope = ? WHERE envelope = ?"
        assert node.store._writer.execute(query, (false, encode(true))).rowcount == 1
        await federation.start("site-2")
        assert (await federation.finish(job)).model == model
        assert not faults(federation, job)
