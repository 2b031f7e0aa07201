"""No bad model goes into use by itself."""

import numpy as np
import polars as pl
import pytest
from msgspec.structs import replace

from fedjury.node.admin.model_selection import choose
from fedjury.node.cli.status import describe
from fedjury.node.config.settings import Policy
from fedjury.node.deployment.deployments import Deployments
from fedjury.node.harness import Site, in_memory, over_sockets
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.tuning import Tuning
from fedjury.roles.adversary import Adversary
from fedjury.roles.attacks.sites import LabelFlipper
from tests.roles.sites import clinic

HONEST = Adversary()
SETTINGS = {"label": "outcome", "patient": False, "classes": ["well", "ill"], "model": "linear"}
MODES = pytest.mark.parametrize("privacy", ["private", "open"])
NO_DATA = {"sites": {f"site-{n}": {} for n in range(3)} | {"site-3": {"roles": ["witness"]}}}


def clinics(folder, adversary=HONEST, **kind):
    return [Site(clinic(folder, seed, **kind), adversary) for seed in range(3)]


async def run(federation, rounds=2, privacy="open", job=None, base=SETTINGS, **settings):
    draft = {"rounds": rounds, "privacy": privacy} | (job or {})
    job = await federation.submit(**draft, settings=base | settings)
    await federation.conclude(job)
    return [Deployments(node.store).of(job.id) for node in federation.nodes.values()]


def in_use(federation):
    return [Deployments(node.store).current() for node in federation.nodes.values()]


async def test_a_model_that_nobody_could_test_is_not_used(tmp_path):
    async with in_memory(clinics(tmp_path, patients=30)) as federation:
        decisions = await run(federation, test_fraction=0.1)
        assert in_use(federation) == [None] * 3
        assert all("enough held-out patients" in d.reason for d in decisions)


async def test_a_job_whose_updates_all_diverge_fails_early_and_replaces_nothing(tmp_path):
    class Diverging(Adversary):
        factor = 1.0

        def update(self, context, base, trained):
            return {name: values * self.factor for name, values in trained.items()}

    trainer = Diverging()
    async with in_memory(clinics(tmp_path, trainer)) as federation:
        good = await run(federation)
        trainer.factor = np.nan
        short = await run(federation)
        assert all("took no update" in d.reason and "NaN" in d.reason for d in short)
        long = await federation.run(rounds=50, privacy="open", settings=SETTINGS)
        assert len(long.rounds) < 8
        assert in_use(federation) == good
        said = "\n".join(describe(federation.status("site-1"), "DIR"))
        assert said.count("failed after") == said.count("Cause: the job took no update") == 2


@pytest.mark.parametrize("patients", [400, 30], ids=["own patients", "pooled figures"])
async def test_a_worse_job_of_the_same_name_replaces_nothing(tmp_path, patients):
    sites = clinics(tmp_path, patients=1000)
    sites[2] = Site(clinic(tmp_path, 2, patients=patients))
    async with in_memory(sites) as federation:
        good = await run(federation)
        worse = await run(federation, columns=["age", "weak"])
        assert [d.state for d in good + worse] == ["deployed"] * 3 + ["declined"] * 3
        assert in_use(federation) == good
        assert "against the earlier model's" in worse[2].reason
        assert ("pooled figures" in good[2].reason) == (patients == 30)


async def test_a_small_site_refuses_a_model_that_fails_on_its_own_patients(tmp_path):
    sites = [*clinics(tmp_path)[:2], Site(clinic(tmp_path, 2, patients=46, ill=0.98, effect=-0.3))]
    async with over_sockets(sites) as federation:
        decisions = await run(federation)
        assert [d.state for d in decisions] == ["deployed", "deployed", "declined"]
        assert "46 patients" in decisions[2].reason
        assert "Not put to use: on this" in "".join(describe(federation.status("site-2"), "DIR"))
        home = federation.homes["site-2"]
        for selector in ("", decisions[2].name):
            with pytest.raises(FedjuryError, match="always giving the same answer"):
                choose(home, selector)
        assert "not in use" in choose(home, decisions[2].job.hex()).warning


@MODES
async def test_a_model_that_never_finds_the_rare_class_is_not_used(tmp_path, privacy):
    """Nor by a site that has only the pooled figures to go by."""
    sites = clinics(tmp_path, patients=1000, ill=0.06, effect=0.2)
    async with in_memory([*sites, sites[0]]) as federation:
        *own, pooled = await run(federation, privacy=privacy, job=NO_DATA)
        assert in_use(federation) == [None] * 4
        assert all("balanced accuracy is 0.500" in d.reason for d in own)
        assert "pooled" in pooled.reason and "balanced accuracy" in pooled.reason


@MODES
async def test_a_good_model_is_used_everywhere_but_a_worse_one_under_no_name(tmp_path, privacy):
    sites = clinics(tmp_path, patients=600)
    async with in_memory([*sites, sites[0]]) as federation:
        good = await run(federation, privacy=privacy, job=NO_DATA)
        assert in_use(federation) == good
        renamed = NO_DATA | {"name": "second"}
        worse = await run(federation, privacy=privacy, job=renamed, columns=["age", "weak"])
        assert in_use(federation) == good
        assert any("without --job, job stays in use" in d.reason for d in worse)


async def test_a_model_that_wins_by_chance_is_not_used(tmp_path):
    async with in_memory(clinics(tmp_path, effect=0)) as federation:
        decisions = []
        for seed in range(3):
            decisions += await run(federation, job={"seed": seed}, test_fraction=0.2 + seed / 10)
        assert in_use(federation) == [None] * 3


async def test_a_model_that_has_learnt_a_small_sites_patients_by_heart_is_not_used(tmp_path):
    sites = clinics(tmp_path, patients=50, effect=0)
    for seed, site in enumerate(sites):
        noise = pl.DataFrame(np.random.default_rng(seed).normal(size=(50, 60)).round(3))
        pl.read_csv(site.data).hstack(noise).write_csv(site.data)
    async with in_memory(sites) as federation:
        decisions = await run(federation, rounds=4, model="mlp", min_test_examples=5)
        assert in_use(federation) == [None] * 3
        assert any("pooled" in d.reason for d in decisions)


async def test_small_private_sites_use_a_good_model_whatever_noise_the_pool_has(tmp_path):
    async with in_memory(clinics(tmp_path, patients=30, effect=4)) as federation:
        decisions = await run(federation, rounds=4, privacy="private")
        assert in_use(federation) == decisions
        worse = await run(federation, rounds=4, privacy="private", columns=["age", "weak"])
        assert in_use(federation) == decisions
        assert any("trained on or not" in d.reason and "earlier" in d.reason for d in worse)


async def test_a_model_that_answers_no_for_every_label_is_not_used(tmp_path):
    sites = clinics(tmp_path, ill=0.06, effect=0.1)
    for site in sites:
        table = pl.read_csv(site.data)
        table = table.with_columns(ill=pl.col("outcome") == "ill", high=pl.col("strong") > 0)
        table.with_columns(old=pl.col("age") > 50).write_csv(site.data)
    job, base = {"workload": "multilabel"}, {"patient": False, "columns": ["age", "strong"]}
    async with in_memory(sites) as federation:
        useless = await run(federation, job=job, base=base, labels=["ill"])
        assert all("balanced accuracy is 0.500" in d.reason for d in useless)
        good = await run(federation, job=job, base=base, labels=["high", "ill"])
        other = await run(federation, job=job, base=base, labels=["high", "old"])
        assert in_use(federation) == good
        assert all("something else" in d.reason for d in other)


async def test_a_sites_threshold_is_not_dropped_for_a_new_model(tmp_path):
    async with in_memory(clinics(tmp_path)) as federation:
        first = await run(federation)
        tuned = replace(first[0], tuning=Tuning(positive="ill", threshold=0.2))
        Deployments(federation.nodes["site-0"].store).save(tuned)
        second = await run(federation)
        assert in_use(federation) == [tuned, *second[1:]]


async def test_a_first_model_that_is_worse_than_a_guess_is_not_used(tmp_path):
    async with in_memory(clinics(tmp_path, LabelFlipper())) as federation:
        await run(federation, job={"rules": {"judge": "none"}})
        assert in_use(federation) == [None] * 3


async def test_a_dry_run_goes_through_its_rounds_and_deploys_nothing(tmp_path):
    async with in_memory(clinics(tmp_path)[:1]) as federation:
        [decision] = await run(federation, rounds=7, epochs=0)
        assert "took no update" in decision.reason


async def test_a_job_that_can_train_nothing_is_refused(tmp_path):
    sites = [
        Site(clinic(tmp_path, 0)),
        Site(clinic(tmp_path, 1, patients=8), policy=Policy(privacy=("open",)), consents=False),
    ]
    async with in_memory(sites) as federation:
        with pytest.raises(FedjuryError, match="no patient to train on"):
            await run(federation, test_fraction=1)
        roles = {"site-0": {"roles": ["tester", "aggregator"]}, "site-1": {}}
        job = await federation.submit(rounds=1, privacy="open", settings=SETTINGS, sites=roles)
        await federation.until(lambda: job.id in federation.nodes["site-1"].jobs)
        with pytest.raises(FedjuryError, match="only trainer"):
            await federation.nodes["site-1"].jobs[job.id].approve()
