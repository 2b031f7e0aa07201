import asyncio
import io
import math
import os

import numpy as np
import pytest
import typer
from msgspec.structs import replace
from safetensors.numpy import load_file, save_file

from fedjury.node.admin.commands import ApproveJob, CancelJob, Review, ReviewJob, SubmitJob
from fedjury.node.admin.draft import read_draft
from fedjury.node.admin.job_selection import select_job
from fedjury.node.admin.motions import Ballot
from fedjury.node.admin.status import read_status
from fedjury.node.cli.approve import approve
from fedjury.node.cli.status import describe
from fedjury.protocol.codec import encode
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.protocol.messages import Commitment
from fedjury.roles.adversary import Adversary
from fedjury.roles.storage.models import ModelStore
from tests.node.admin.homes import eventually


async def test_consent_is_to_one_job_and_is_never_guessed(homes):
    await homes.federate("b", consents=False)
    wanted, other = await homes.submit(name="study"), await homes.submit(name="study", seed=1)
    for selector in ("", "study"):
        with pytest.raises(FedjuryError, match="choose one with --job"):
            await homes.ask("b", ReviewJob(selector), Review)
    review = await homes.ask("b", ReviewJob(wanted.id.hex()[:8].upper()), Review)
    assert (review.job, review.consented, review.waiting_for) == (wanted, False, ("b",))
    assert (await homes.ask("b", ApproveJob(review.id), Review)).consented
    await homes.finish(wanted)
    assert homes.job_status("a", other).reasons == {"b": "it has not approved"}
    assert not homes.node("b").store.has_consent(other.id)

    node = homes.node("a")
    disguised = await homes.submit(name=wanted.id.hex()[:12])
    for selector, job in (("", disguised), ("study", other), (wanted.id.hex(), wanted)):
        assert select_job(node.registry, node.store, "a", selector).id == job.id
    with pytest.raises(FedjuryError, match="could mean"):
        select_job(node.registry, node.store, "a", disguised.name)
    with pytest.raises(FedjuryError, match="has no job 'nope'"):
        select_job(node.registry, node.store, "a", "nope")


async def test_a_site_that_lacks_the_data_cannot_approve(homes):
    await homes.federate()
    await homes.join("b", await homes.invite(), consents=False)
    homes.edit("b", data={})
    await homes.start("b")
    job = await homes.submit()
    with pytest.raises(FedjuryError, match="main"):
        await homes.ask("b", ApproveJob(job.id), Review)
    assert homes.job_status("a", job).waiting_for == ("b",)


async def test_the_submitter_cancels_alone_and_the_others_by_majority(homes):
    await homes.federate("b", "c", consents=False)
    first, second = await homes.submit(name="first"), await homes.submit(name="second")
    with pytest.raises(FedjuryError, match="are unfinished; choose one"):
        await homes.ask("a", CancelJob(), Ballot)
    assert (await homes.ask("a", CancelJob("second"), Ballot)).carried
    assert not (await homes.ask("b", CancelJob(), Ballot)).carried
    assert (await homes.ask("c", CancelJob(), Ballot)).carried
    with pytest.raises(FedjuryError, match="is cancelled already"):
        await homes.ask("a", CancelJob(), Ballot)
    with pytest.raises(FedjuryError, match="nothing to approve"):
        await homes.ask("b", ReviewJob(), Review)
    assert [homes.job_status("a", job).state for job in (first, second)] == ["cancelled"] * 2


class Dawdler(Adversary):
    def delay(self, turn, peer, message):
        return math.inf if isinstance(message, Commitment) else 0


class Vandal(Adversary):
    def update(self, turn, base, trained):
        return {name: tensor * np.nan for name, tensor in trained.items()}


async def test_the_status_tells_a_slow_site_from_a_dead_one_and_outlives_the_daemon(homes):
    await homes.federate("b")
    await homes.join("c", await homes.invite())
    await homes.start("c", adversary=Dawdler())
    job = await homes.submit(rounds=2, grace=600)
    await eventually(
        lambda: homes.job_status("a", job).reasons == {"c": "its tests have not ended"}
    )
    text = "\n".join(describe(await read_status(homes["a"]), "a"))
    assert "round 1 of 2, testing\n  Aggregator: a\n  Waiting for c: its tests have not" in text
    await homes.stop("c")
    await eventually(lambda: "nothing accepts" in homes.job_status("a", job).reasons["c"])

    await homes.start("c", adversary=Vandal())
    await eventually(lambda: "NaN" in str(homes.job_status("c", job).notices), 60)
    assert "update is unused" in homes.job_status("c", job).notices[0]
    model = await homes.finish(job)
    await homes.stop("c")
    stopped = await read_status(homes["c"])
    assert (stopped.running, stopped.jobs[0].model) == (False, model)
    assert "finished after 2 rounds" in "\n".join(describe(stopped, "c"))


class Forger(Adversary):
    def record(self, turn, record):
        return replace(record, model_bytes=record.model_bytes + 1)


async def test_the_status_names_a_proven_fault(homes):
    await homes.federate("b", "c")
    await homes.stop("a")
    await homes.start("a", adversary=Forger())
    job = await homes.submit()
    await eventually(lambda: homes.node("b").store.faults(job.id))
    text = "\n".join(describe(await read_status(homes["b"]), "b"))
    assert "Proof of a fault in round 1: a: it proposed a record that the evidence" in text


async def test_a_job_starts_from_local_weights_or_from_an_earlier_job(homes, tmp_path):
    await homes.federate("b")
    first = await homes.submit(name="first")
    models = ModelStore(homes["a"].models)
    trained = load_file(models.path(await homes.finish(first)))
    save_file({name: tensor * 2 for name, tensor in trained.items()}, tmp_path / "own.safetensors")
    settings = "\n[settings]\nclasses = 10\nhidden = [16]\n"
    for source, factor in (('weights = "own.safetensors"' + settings, 2), ('start = "first"', 1)):
        (tmp_path / "job.toml").write_text(f"rounds = 1\nprivacy = 'open'\n{source}")
        draft = await asyncio.to_thread(read_draft, tmp_path / "job.toml")
        job = await homes.ask("a", SubmitJob(draft), Job)
        await homes.finish(job)
        start = load_file(ModelStore(homes["b"].models).path(job.model))
        assert start.keys() == trained.keys()
        assert all((start[name] == trained[name] * factor).all() for name in trained)
        assert b"own.safetensors" not in encode(job) and os.fsencode(tmp_path) not in encode(job)
    with pytest.raises(FedjuryError, match="`test_fraction` belongs to the model of job first"):
        await homes.submit(start="first", settings={"epochs": 2, "test_fraction": 0.5})


async def test_on_a_terminal_nothing_is_approved_unasked(homes, monkeypatch, capsys):
    await homes.federate("b", consents=False)
    job = await homes.submit()

    async def answer(typed, **options):
        terminal = io.StringIO(typed)
        terminal.isatty = lambda: True
        monkeypatch.setattr("sys.stdin", terminal)
        await asyncio.to_thread(approve, homes["b"].folder, **options)
        return homes.node("b").store.has_consent(job.id)

    with pytest.raises(FedjuryError, match="--yes to consent"):
        await answer("", as_json=True)
    with pytest.raises(typer.Abort):
        await answer("n\n")
    assert job.id.hex() in capsys.readouterr().out
    assert not await answer("", show=True)
    assert await answer("y\n")
