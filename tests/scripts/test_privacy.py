"""Small likenesses of the experiments on privacy, with the nodes in one process."""

import numpy as np
import pytest

from fedjury.node.harness import Site, in_memory
from fedjury.roles.adversary import Adversary
from fedjury.roles.privacy.gate import Gate
from fedjury.scripts.privacy import accuracy, canaries, canary_sites, membership


@pytest.fixture(params=[True, False], ids=["noise", "no noise"])
def noise(request, monkeypatch):
    if not request.param:
        normal = Gate._normal
        monkeypatch.setattr(Gate, "_normal", lambda gate, count: 0 * normal(gate, count))
    return request.param


def models_of(federation):
    return federation.nodes["site-0"].compute.models.folder


@pytest.mark.parametrize("mode", ["4", "summed", "open"])
async def test_the_defaults_learn_where_each_site_holds_one_class(mode):
    study = accuracy.Study(accuracy.STUDIES["one-class"].partition, rounds=3)
    assert await accuracy.accuracy(study, mode, seed=0) > 0.88


async def test_a_peer_picks_out_patients_only_in_an_open_job(tmp_path):
    rows = np.column_stack(membership.patients(membership.PATIENTS, 0))
    paths = accuracy.write_tables(tmp_path, [*membership.COLUMNS, "label"], np.split(rows, 2))
    settings = accuracy.TABLE | {"classes": 2, "columns": membership.COLUMNS}
    settings |= {"shape": [600], "center": [0], "spread": [1]}
    most = {}
    for privacy in ("private", "open"):
        async with in_memory([Site(path) for path in paths]) as federation:
            history = await federation.run(rounds=2, privacy=privacy, settings=settings)
            found = membership.picked_out(models_of(federation), history, {"site-1": paths[1]}, 0)
        most[privacy] = max(share for [share] in found.values())
    assert most["private"] < 0.1
    assert most["open"] > 0.5


def test_the_lower_bound_is_that_of_randomised_response():
    """Answers that are true with the odds e² have ε = 2."""
    right = round(10_000 / (1 + np.exp(-2)))
    assert 1.9 < canaries.lower_bound(10_000, 10_000, right, 0.05) < 2
    assert canaries.lower_bound(100, 100, 52, 0.05) == 0


@pytest.mark.parametrize("rows", [1, 20])
async def test_canaries_show_too_large_an_epsilon_only_without_noise(tmp_path, rows, noise):
    held = np.random.default_rng(0).random(600) < 0.5
    paths = canaries.write_sites(tmp_path, held, rows, held_out=False)
    async with in_memory(
        [Site(path, workloads=canaries.WORKLOADS) for path in paths]
    ) as federation:
        history = await federation.run(**canaries.draft(len(held), rounds=1, epsilon=3))
        found = canaries.from_updates(models_of(federation), history, held)
    if noise:
        assert 0 < found.bound < found.estimate < found.stated * 1.1
    else:
        assert found.bound > found.stated


async def test_a_crafted_update_finds_test_patients_only_without_noise(tmp_path, noise):
    held = np.random.default_rng(0).permutation(20) < 10
    paths = canaries.write_sites(tmp_path, held, 20, held_out=True)
    adversaries = canary_sites.Crafter(), Adversary()
    sites = [
        Site(*own, workloads=canaries.WORKLOADS) for own in zip(paths, adversaries, strict=True)
    ]
    async with in_memory(sites) as federation:
        history = await federation.run(**canaries.crafting(len(held)) | {"epsilon": 8})
        found = canaries.from_reports(federation.nodes["site-0"].store, history.job, held)
    assert (found.bound < found.stated) == noise
