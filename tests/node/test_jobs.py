"""Consent, roles and options of a job."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedjury.node.harness import Site, in_memory
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import RefusedError, Submit
from fedjury.protocol.work import Train
from tests.node.sites import QUICK, altered


async def test_nobody_trains_until_every_site_has_consented(five_sites):
    requests = []
    async with in_memory(altered(five_sites[:3], 2, consents=False)) as federation:
        federation.work_seconds = lambda site, request: requests.append(type(request)) or 0
        job = await federation.submit(rounds=1, privacy="open", settings=QUICK)
        await federation.clock.sleep(60)
        assert Train not in requests
        assert federation.status("site-0").jobs[0].waiting_for == ("site-2",)
        await federation.nodes["site-2"].jobs[job.id].approve()
        assert len((await federation.finish(job)).rounds) == 1


async def test_a_site_that_lacks_the_data_says_so_and_does_not_consent(five_sites):
    async with in_memory([*five_sites[:2], Site()]) as federation:
        await federation.submit(rounds=1, privacy="open", settings=QUICK)
        await federation.clock.sleep(5)
        status = federation.status("site-2")
    assert status.jobs[0].state == "proposed"
    assert "main" in status.troubles[0]


async def test_each_role_can_stand_alone_and_all_reach_one_verdict(five_sites):
    roles = [["trainer"], ["trainer"], ["tester"], ["tester"], ["tester"], ["aggregator"]]
    sites = {f"site-{n}": {"roles": some} for n, some in enumerate(roles)}
    async with in_memory([*five_sites, Site()]) as federation:
        job = await federation.submit(rounds=2, privacy="open", settings=QUICK, sites=sites)
        await federation.finish(job)
        views = [federation.history(name, job).rounds for name in federation.names]
    assert all(view == views[0] for view in views)
    assert set(views[0][1].record.sources) == {"site-0", "site-1"}
    assert set(views[0][1].record.reports) == {"site-2", "site-3", "site-4"}


async def test_a_daemon_serves_one_job_after_another(five_sites):
    async with in_memory(five_sites[:2]) as federation:
        first = await federation.run(rounds=1, privacy="open", settings=QUICK)
        second = await federation.run(rounds=1, privacy="open", settings=QUICK, seed=1)
    assert first.job_entry.state == second.job_entry.state == "finished"
    assert first.model != second.model


async def test_with_testing_off_every_update_is_averaged_untested(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        history = await federation.run(rounds=1, privacy="open", settings=QUICK, testing=False)
    assert len(history.rounds[0].verdict.weights) == 3
    assert history.rounds[0].record.reports == {}
    assert history.rounds[0].accuracy is None


async def test_where_no_site_can_test_the_updates_are_only_bounded(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        history = await federation.run(
            rounds=1, privacy="open", settings=QUICK | {"min_test_examples": 10_000}
        )
    [round] = history.rounds
    assert (round.record.reports, round.verdict.quality) == ({}, {})
    assert len(round.verdict.weights) == 3 and len(round.verdict.capped_trainers) == 1


async def test_a_site_with_too_few_test_examples_judges_but_gives_no_figure(five_sites, tmp_path):
    with np.load(five_sites[3].data) as data:
        np.savez(tmp_path / "few.npz", x=data["x"][:20], y=data["y"][:20])
    async with in_memory([*five_sites[:3], Site(tmp_path / "few.npz")]) as federation:
        history = await federation.run(rounds=1, privacy="open", settings=QUICK)
        assert federation.clock.now() < 5
    assert "site-3" in history.rounds[0].record.sources
    assert "site-3" in history.rounds[0].verdict.agreement
    assert "site-3" not in history.rounds[0].verdict.site_quality
    assert "site-3" not in history.final_test.record.reports
    assert not history.rounds[0].verdict.excluded_testers


async def test_a_job_ends_when_the_pooled_loss_stops_improving(five_sites):
    async with in_memory(five_sites[:3]) as federation:
        history = await federation.run(
            rounds=50, privacy="open", settings=QUICK | {"epochs": 0}, patience=2
        )
    assert len(history.rounds) == 3
    assert history.job_entry.state == "finished"


async def test_a_job_with_an_unknown_rule_is_refused_by_name(five_sites):
    async with in_memory(five_sites[:2]) as federation:
        with pytest.raises(FedjuryError, match=r"judge rule 'oracle'.*choose from.*jury"):
            await federation.submit(
                rounds=1, privacy="open", settings=QUICK, rules={"judge": "oracle"}
            )


async def test_frozen_and_local_tensors_are_not_sent(five_sites):
    settings = QUICK | {"local": ["head.bias"], "frozen": ["head.weight"]}
    async with in_memory(five_sites[:3]) as federation:
        history = await federation.run(rounds=1, privacy="open", settings=settings)
        models = federation.nodes["site-1"].compute.models
        start = load_file(models.path(history.job.model))
        update = load_file(models.path(history.rounds[0].record.sources["site-0"].model))
    assert start.keys() - update.keys() == {"head.bias", "head.weight"}


async def test_a_newcomer_cannot_end_the_founders_phase_with_a_job_of_its_own(five_sites):
    async with in_memory(five_sites[:2]) as federation:
        alone = Submit(bytes(32), (("site-1", ("trainer", "aggregator", "witness")),), b"")
        with pytest.raises(RefusedError, match="must include the founder"):
            await federation.nodes["site-1"].ledger.send(alone)
