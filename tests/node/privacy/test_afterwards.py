"""A private job's model is used, watched, retrained and proved like any other."""

import asyncio
import json

import numpy as np

from fedjury.node.admin.model_selection import choose
from fedjury.node.audit import data as proofs
from fedjury.node.audit.session import Options
from fedjury.node.cli.models import export, predict
from fedjury.node.cli.report import report
from fedjury.node.config.settings import Policy
from fedjury.node.demo.digits import partition_digits
from fedjury.node.harness import Site, over_sockets
from fedjury.node.monitor import check_model
from fedjury.protocol.work import Assessed
from tests.node.privacy.test_policy import SETTINGS
from tests.node.test_deployment import mirrored


async def test_a_private_model_serves_and_its_retraining_tells_no_figure(tmp_path, capsys):
    digits = partition_digits(tmp_path, 3, seed=0)
    drifted = mirrored(digits.sites[2], tmp_path / "drifted.npz")
    async with over_sockets([Site(path, policy=Policy()) for path in digits.sites[:2]]) as sites:
        first = await sites.conclude(await sites.submit(rounds=3, settings=SETTINGS))
        home, node = sites.homes["site-0"], sites.nodes["site-0"]

        capsys.readouterr()
        await asyncio.to_thread(predict, home.folder, [digits.holdout], as_json=True)
        rows = json.loads(capsys.readouterr().out)["predictions"]
        assert np.mean([int(r["prediction"]) for r in rows] == np.load(digits.holdout)["y"]) > 0.7
        await asyncio.to_thread(export, home.folder, tmp_path / "model.safetensors")

        one = tmp_path / "one.npz"
        with np.load(digits.sites[0]) as own:
            np.savez(one, x=own["x"][:1], y=own["y"][:1])
        proof = await proofs.prove(home.folder, Options(), "", one, None)
        verified = await proofs.verify(sites.homes["site-1"].folder, Options(), proof, one)
        assert verified.proved and not verified.unproved

        async def assess(request):
            return await node.compute.ask(request, Assessed)

        found = await check_model(home, choose(home), assess, drifted, 0.05)
        job = node.jobs[found.retraining].job
        assert (job.privacy, job.model) == ("private", first.model)
        assert job.reason and not any(map(str.isdigit, job.reason))
        await sites.conclude(job)
        await asyncio.to_thread(report, home.folder, tmp_path / "report.html")
        assert "private, ε = 4" in (tmp_path / "report.html").read_text("utf-8")
        assert len(node.account.statement().charges) == 2
