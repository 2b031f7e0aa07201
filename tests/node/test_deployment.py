"""From a finished job to a model in use, through the commands, on live nodes."""

import asyncio
import csv
import io
import json
import sys
from functools import partial

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fedjury.node.admin.jobs import Jobs
from fedjury.node.admin.model_selection import choose
from fedjury.node.demo.digits import partition_digits
from fedjury.node.deployment.deployments import Deployments
from fedjury.node.deployment.retraining import data_check, only_retrains, retraining
from fedjury.node.harness import DIGITS, Site, in_memory, over_sockets
from fedjury.node.monitor import check_model
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Cancel, Vote
from fedjury.protocol.work import Assessed
from fedjury.roles.attacks.sites import LabelFlipper
from tests.node.sites import QUICK


async def fedjury(*words, status=0, stderr=False):
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-m", "fedjury.node", *map(str, words), stdout=pipe, stderr=pipe
    )
    out, error = await process.communicate()
    assert process.returncode == status, error.decode()
    return (error if status or stderr else out).decode()


def mirrored(source, target):
    """The same digits from a scanner that sees them upside down."""
    with np.load(source) as data:
        np.savez(target, x=data["x"][:, ::-1], y=data["y"])
    return target


async def test_drift_triggers_retraining_and_the_accuracy_recovers(tmp_path):
    digits = partition_digits(tmp_path, 4, seed=0)
    sites = [Site(path) for path in digits.sites[:3]]
    drifted = mirrored(digits.sites[3], tmp_path / "drifted.npz")
    unseen = mirrored(digits.holdout, tmp_path / "unseen.npz")
    truth = np.load(unseen)["y"]

    async def accuracy():
        rows = csv.DictReader(io.StringIO(await fedjury("predict", home, unseen)))
        return np.mean([int(row["prediction"]) for row in rows] == truth)

    async with over_sockets(sites) as federation:
        home = federation.homes["site-0"].folder
        first = await federation.conclude(
            await federation.submit(rounds=6, privacy="open", settings=DIGITS)
        )
        calm = json.loads(await fedjury("monitor", home, digits.holdout, "--json"))
        assert (calm["examples"], calm["retraining"]) == (300, None)
        assert await accuracy() < 0.5

        alarm = json.loads(await fedjury("monitor", home, drifted, "--json"))
        job = federation.nodes["site-0"].jobs[bytes.fromhex(alarm["retraining"])].job
        assert (job.parent, job.model) == (first.job.id, first.model)
        second = await federation.conclude(job)
        assert alarm["added"] == sorted(map(str, (drifted, digits.holdout)))
        assert await accuracy() > 0.75
        assert json.loads(await fedjury("audit", home, "--json"))["passed"]

        exported = json.loads(await fedjury("export", home, "-o", tmp_path / "m", "--json"))
        assert (exported["model"], exported["round"]) == (second.model.hex(), 6)
        assert "as CSV" in await fedjury("predict", home, unseen, "-o", "p.xlsx", status=1)
        assert "--force" in await fedjury("export", home, "-o", tmp_path / "m", status=1)
        stored = load_file(home / "models" / f"{second.model.hex()}.safetensors")
        assert torch.equal(load_file(tmp_path / "m")["head.bias"], stored["head.bias"])

        back = json.loads(await fedjury("deploy", home, "--rollback", "--json"))
        assert back["deployed"]["model"] == first.model.hex()
        assert "no earlier model" in await fedjury("deploy", home, "--rollback", status=1)
        assert "in use" in await fedjury("deploy", home, "--job", job.id.hex()[:8])
        store = federation.nodes["site-0"].store
        assert Deployments(store).current().model == second.model

        evaluate = partial(fedjury, "evaluate", home, "--positive", "3")
        whole, moved = await evaluate(), drifted.rename(tmp_path / "moved.npz")
        assert f"{drifted} is gone" in await evaluate(stderr=True)
        drifted.symlink_to(moved)
        assert await evaluate() == whole

        file = home / "models" / f"{second.model.hex()}.safetensors"
        file.write_bytes((intact := file.read_bytes()) + b"?")
        assert "has been altered" in await fedjury("predict", home, unseen, status=1)

        file.write_bytes(intact)
        drifted.unlink()
        again = json.loads(await fedjury("monitor", home, "--retrain", "--json"))
        assert again["added"] == [str(digits.holdout)]


async def test_a_retrained_model_that_tests_worse_is_not_deployed(five_sites):
    class Relapsing(LabelFlipper):
        relapsed = False

        def training_labels(self, turn, labels, classes):
            return super().training_labels(turn, labels, classes) if self.relapsed else labels

    trainer = Relapsing()
    sites = [*(Site(site.data, trainer) for site in five_sites[:3]), Site()]
    roles = {"site-0": {}, "site-1": {}, "site-2": {}, "site-3": {"roles": ["aggregator"]}}
    async with in_memory(sites) as federation:
        draft = {
            "rounds": 2,
            "privacy": "open",
            "settings": QUICK,
            "sites": roles,
            "rules": {"judge": "none"},
        }
        first = await federation.conclude(await federation.submit(**draft))
        trainer.relapsed = True
        reckless = await Jobs(federation.nodes["site-0"]).retrain(first.job.id, "a test")
        await federation.conclude(reckless)
        for node in federation.nodes.values():
            deployments = Deployments(node.store)
            assert deployments.current().model == first.model
            assert deployments.of(reckless.id).state == "declined"
            assert "against the earlier model's" in deployments.of(reckless.id).reason


async def test_retraining_needs_consent_unless_it_is_standing_and_nothing_else_changes(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        first = await federation.conclude(
            await federation.submit(rounds=1, privacy="open", settings=QUICK)
        )
        asker, other = (federation.nodes[name] for name in ("site-1", "site-2"))
        parts = (other.registry, other.store, other.compute)
        job = await Jobs(asker).retrain(first.job.id, "drift")
        assert data_check(job, other.store).parent == first.job.id
        on_other_terms = msgspec.structs.replace(job, privacy="summed")
        assert data_check(on_other_terms, other.store).parent is None
        await federation.clock.sleep(30)
        assert federation.status("site-1").jobs[1].waiting_for == ("site-0", "site-2")
        with pytest.raises(FedjuryError, match="already proposed"):
            await retraining(first.job.id, "drift here too", *parts)
        job_entry = other.jobs[job.id].job_entry
        assert await only_retrains(other.name, job_entry, job, *parts)
        for change in (
            {"testing": False},
            {"roster": job.roster[1:]},
            {"parent": bytes(32)},
            {"model": first.job.model},
        ):
            changed = msgspec.structs.replace(job, **change)
            assert not await only_retrains(other.name, job_entry, changed, *parts)
        await asker.ledger.send(Vote(Cancel(job.id)))
        await federation.until(lambda: job_entry.state == "cancelled")
        assert not await only_retrains(other.name, job_entry, job, *parts)


async def test_check_reports_a_problem_by_file_and_row(tmp_path):
    table = tmp_path / "export.csv"
    rows = [f"{n},{n % 7},{'ill' if n % 3 else 'well'}" for n in range(200)]
    table.write_text("\n".join(["age,dose,outcome", *rows]))
    job = tmp_path / "job.toml"
    job.write_text(
        'rounds = 1\n[settings]\nlabel = "outcome"\npatient = false\nclasses = ["ill", "well"]'
    )
    async with over_sockets([Site(table)]) as federation:
        home = federation.homes["site-0"].folder
        found = json.loads(await fedjury("check", home, job, "--json"))
        assert found["class_counts"] == {"ill": 133, "well": 67}
        table.write_text(table.read_text() + "\n50,3,unsure")
        problem = await fedjury("check", home, job, status=1)
    assert all(word in problem for word in ("export.csv", "202", "unsure"))


async def test_small_files_add_up_to_a_window_and_an_operator_can_insist(tmp_path):
    digits = partition_digits(tmp_path, 2, seed=0)
    async with over_sockets([Site(path) for path in digits.sites]) as federation:
        await federation.conclude(
            await federation.submit(rounds=1, privacy="open", settings=DIGITS)
        )
        home, node = federation.homes["site-0"], federation.nodes["site-0"]

        async def monitor(data, force=False):
            assess = partial(node.compute.ask, kind=Assessed)
            return await check_model(home, choose(home), assess, data, 0.05, force)

        sizes = []
        with np.load(digits.holdout) as data:
            for start, stop in ((0, 6), (6, 12), (0, 250), (250, 300)):
                week = tmp_path / f"week-{stop}.npz"
                np.savez(week, x=data["x"][start:stop], y=data["y"][start:stop])
                found = await monitor(week)
                sizes.append((found.examples, found.comparison is not None, found.retraining))
        assert sizes == [(6, False, None), (12, True, None), (250, True, None), (50, True, None)]

        (tmp_path / "wrong.npz").write_text("not arrays")
        with pytest.raises(FedjuryError, match=r"wrong\.npz"):
            await monitor(tmp_path / "wrong.npz", force=True)
        assert len(node.jobs) == 1
        asked = (await monitor(None, force=True)).retraining
        assert node.jobs[asked].job.reason == "an operator asks for it"

        await federation.conclude(node.jobs[asked].job)
        await federation.submit(rounds=1000, privacy="open", settings=DIGITS)
        with pytest.raises(FedjuryError, match="is already"):  # It is no retraining.
            await monitor(None, force=True)
