"""Jobs with rounds = 0."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from fedjury.node.audit.jobs import audit
from fedjury.node.config.home import Home
from fedjury.node.dashboard.report import write_report
from fedjury.node.deployment.deployments import Deployments
from fedjury.node.harness import Site, in_memory, over_sockets
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.privacy.budget import Budget, site_cost
from fedjury.roles.deployment.export import export
from fedjury.roles.deployment.predict import predict
from tests.node.audit.runs import OFFLINE
from tests.roles.sites import JOB, Sites, digit_files


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """An export from one site, three other sites, and how many of theirs it gets right."""
    folder = tmp_path_factory.mktemp("validation")
    first, *others = digit_files(folder, 4, each=400)
    sites, out = Sites(folder, [first], {"model": "linear"}), folder / "model.safetensors"
    sites.run()
    export(sites.configs[0], JOB, sites.spec, sites.model, out, {})
    rows = predict(sites.configs[0], JOB, sites.spec, sites.model, others)
    truth = np.concatenate([np.load(path)["y"] for path in others])
    right = sum(row["prediction"] == str(y) for row, y in zip(rows, truth, strict=True))
    return str(out), list(map(Site, others)), right


async def test_a_validation_tests_every_example_and_deploys_nothing(trained, tmp_path):
    weights, sites, right = trained
    async with over_sockets(sites, folder=tmp_path) as federation:
        job = await federation.submit(rounds=0, weights=weights, privacy="open")
        history = await federation.conclude(job)
        assert not any(Deployments(node.store).all() for node in federation.nodes.values())
        assert not federation.status("site-1").jobs[0].failed
    assert history.model == job.model and not history.rounds
    assert history.final_test.quality["accuracy"].value == pytest.approx(right / 1200)
    confusion = np.array(history.final_figures.confusion)
    assert (confusion.sum(), confusion.trace()) == (1200, right)

    home = Home(tmp_path / "site-1")
    assert not (await audit(home.folder, OFFLINE)).findings
    write_report(home, tmp_path / "report.html")
    assert f"{100 * right / 1200:.1f}%" in (tmp_path / "report.html").read_text()


async def test_a_private_validation_spends_its_epsilon_on_the_figures(trained):
    weights, sites, right = trained
    async with in_memory(sites) as federation:
        job = await federation.submit(rounds=0, weights=weights)
        history = await federation.conclude(job)
    assert history.final_test.quality["accuracy"].value == pytest.approx(right / 1200, abs=0.03)
    assert history.final_figures
    budget = Budget.of(job)
    spent = budget.figures + budget.report(1, True).figure
    assert spent == pytest.approx(job.privacy_cost) == site_cost(job, "site-1")


async def test_an_earlier_jobs_model_is_not_validated_on_its_training_patients(trained):
    async with in_memory(trained[1]) as federation:
        first = await federation.run(name="first", rounds=1, privacy="open")
        job = {"rounds": 0, "start": "first", "privacy": "summed"}
        held_out = await federation.run(**job)
        on_all = await federation.conclude(
            await federation.submit(**job, settings={"test_all": True})
        )
    assert held_out.final_test.quality["loss"].value == first.final_test.quality["loss"].value
    assert np.sum(on_all.final_figures.confusion) == 1200


async def test_nothing_about_a_validated_model_is_guessed(trained, tmp_path):
    plain = tmp_path / "plain.safetensors"
    save_file({"head.weight": torch.zeros(3, 64), "head.bias": torch.zeros(3)}, plain)
    scaled = {"model": "linear", "center": [5.0], "spread": [5.0]}
    async with in_memory(trained[1]) as federation:
        for job, message in (
            ({}, "give `weights` or `start`"),
            ({"weights": str(plain)}, "scaled as in its training"),
            ({"weights": str(plain), "settings": scaled}, "has the shape"),
        ):
            with pytest.raises(FedjuryError, match=message):
                await federation.submit(rounds=0, privacy="open", **job)
