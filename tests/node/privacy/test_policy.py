"""A site holds every job to its own policy and budget, whatever the others do."""

import asyncio
from dataclasses import replace
from functools import partial

import msgspec
import pytest

from fedjury.node.admin.draft import Draft
from fedjury.node.admin.jobs import Jobs
from fedjury.node.config.settings import Consent, Policy
from fedjury.node.harness import in_memory
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Approve, Cancel, Vote
from fedjury.protocol.work import Train
from tests.node.sites import altered

# Complete, so that no job spends anything on drafting them.
SETTINGS = {"classes": 10, "hidden": [], "shape": [64], "center": [0.25], "spread": [0.5]}
JOB = {"rounds": 1, "settings": SETTINGS | {"epochs": 1}}
ONE_JOB = Policy(epsilon=5)
"""Two jobs of ε = 4 make about 6."""
STRICT = "site-1"


def pair(five_sites, policy, **changes):
    return altered(five_sites[:2], 1, policy=policy, **changes)


def statement(federation, site=STRICT):
    return federation.nodes[site].account.statement()


async def troubles(federation):
    await federation.clock.sleep(60)
    return " ".join(federation.status(STRICT).troubles)


async def cancel(federation, job):
    await federation.nodes["site-0"].ledger.send(Vote(Cancel(job.id)))
    await federation.until(
        lambda: all(node.registry.jobs[job.id].has_ended for node in federation.nodes.values())
    )


def trainings(federation, site=STRICT):
    """A list that grows by the job and round of each update that the site computes."""
    asked = []

    def note(name, request):
        if name == site and isinstance(request, Train):
            asked.append((request.job, request.round))
        return 5

    federation.work_seconds = note
    return asked


async def test_standing_consent_covers_no_open_job_and_an_exception_covers_one(five_sites):
    async with in_memory(pair(five_sites, Policy())) as federation:
        asked, node = trainings(federation), federation.nodes[STRICT]
        job = await federation.submit(**JOB, privacy="open")
        node.consent = Consent(jobs=(job.id.hex(),), retraining=True)
        assert 'does not accept jobs that are "open"' in await troubles(federation)
        with pytest.raises(FedjuryError, match=f"--job {job.id.hex()} --beyond-policy"):
            await Jobs(node).approve(job.id)
        assert not asked
        assert statement(federation).guaranteed

        await Jobs(node).approve(job.id, beyond_policy=True)
        await federation.conclude(job)
        assert asked == [(job.id, 1)]
        assert not statement(federation).guaranteed

        with pytest.raises(FedjuryError, match="does not accept"):
            await Jobs(node).retrain(job.id, "drift")
        again = await Jobs(federation.nodes["site-0"]).retrain(job.id, "drift")
        assert "does not accept" in await troubles(federation)
        assert node.registry.jobs[again.id].state == "proposed"


async def test_the_submitter_is_held_to_its_own_policy(five_sites):
    async with in_memory([replace(five_sites[0], policy=Policy())]) as federation:
        node, draft = federation.nodes["site-0"], msgspec.convert(JOB | {"privacy": "open"}, Draft)
        with pytest.raises(FedjuryError, match=r"JOB\.toml --beyond-policy"):
            await Jobs(node).submit(draft, b"")
        assert not node.registry.jobs
        await federation.finish(await Jobs(node).submit(draft, b"", beyond_policy=True))


async def test_of_two_jobs_at_once_only_one_gets_the_budget(five_sites):
    async with in_memory(pair(five_sites, ONE_JOB, consents=False)) as federation:
        both = [await federation.submit(**JOB), await federation.submit(**JOB)]
        await federation.clock.sleep(10)
        federation.network.delay = (1, 1)  # So that neither approval is on the ledger in time.
        jobs = Jobs(federation.nodes[STRICT])
        answers = await asyncio.gather(*(jobs.approve(j.id) for j in both), return_exceptions=True)
        [refusal] = [answer for answer in answers if isinstance(answer, FedjuryError)]
        assert "past its `policy.epsilon` of 5" in str(refusal)
        assert statement(federation).epsilon == pytest.approx(4, abs=0.001)


async def test_a_job_that_slipped_past_the_approval_releases_nothing(five_sites):
    """As when a copy of the home, or one that is behind the ledger, has approved it."""
    async with in_memory(pair(five_sites, ONE_JOB)) as federation:
        first = await federation.run(**JOB)
        asked, node = trainings(federation), federation.nodes[STRICT]
        second = await federation.submit(**JOB, grace=600)
        await federation.until(lambda: second.id in node.jobs)
        node.store.consent(second.id)
        await node.ledger.send(Approve(second.id))
        assert "past its `policy.epsilon`" in await troubles(federation)
        assert node.registry.jobs[second.id].state == "running"
        assert not asked
        assert node.account.terms(first.job).allowed


async def test_a_cancelled_job_costs_the_rounds_that_began(five_sites):
    async with in_memory(pair(five_sites, Policy(), consents=False)) as federation:
        asked, node = trainings(federation), federation.nodes[STRICT]
        job = await federation.submit(**JOB | {"rounds": 10}, testing=False)
        await federation.until(lambda: job.id in node.jobs)
        await Jobs(node).approve(job.id)
        [reserved] = statement(federation).charges
        await federation.until(lambda: len(asked) == 3)
        await cancel(federation, job)
        [spent] = statement(federation).charges
        assert spent.cost == pytest.approx(reserved.cost * 3 / 10)

        unapproved = await federation.submit(**JOB, privacy="open")
        await cancel(federation, unapproved)
        assert statement(federation).charges == (spent,)
        # Its settings came from the submitter's data.
        assert not statement(federation, "site-0").guaranteed


async def test_a_submitter_pays_for_settings_from_its_data_even_if_no_round_runs(five_sites):
    async with in_memory(pair(five_sites, Policy(), consents=False)) as federation:
        job = await federation.submit(rounds=1, settings={"classes": 10})
        await cancel(federation, job)
        [charge] = statement(federation, "site-0").charges
        assert charge.cost == job.settings_cost > 0
        assert not statement(federation).charges


async def test_a_retraining_is_charged_like_any_job(five_sites):
    async with in_memory(pair(five_sites, Policy(epsilon=7))) as federation:
        jobs = Jobs(federation.nodes["site-0"])
        first = await federation.conclude(await federation.submit(**JOB))
        second = await federation.conclude(await jobs.retrain(first.job.id, "drift"))
        assert (second.job.privacy, second.job.model) == ("private", first.model)
        await jobs.retrain(second.job.id, "drift")
        assert "past its `policy.epsilon` of 7" in await troubles(federation)
        assert statement(federation).epsilon == pytest.approx(6, abs=0.01)


async def test_a_policy_that_was_tightened_stops_a_running_job(five_sites):
    sites = pair(five_sites, Policy(("open",)))
    async with in_memory(sites) as federation:
        asked = trainings(federation)
        job = await federation.submit(**JOB | {"rounds": 5}, privacy="open", grace=600)
        await federation.until(lambda: asked)
        await federation.stop(STRICT)
        federation._sites[STRICT] = replace(sites[1], policy=Policy())
        await federation.start(STRICT)
        assert "does not accept" in (told := await troubles(federation))
        assert f"`fedjury withdraw DIR --job {job.id.hex()[:12]}`" in told
        assert len(asked) == 1


async def test_no_cost_is_so_small_that_it_rounds_to_no_noise(five_sites, monkeypatch):
    """Divided among the rounds, the least float is 0, which is what an open job's updates cost."""
    async with in_memory(pair(five_sites, Policy())) as federation:
        asked, drafted = trainings(federation), Draft.job
        crafted = partial(msgspec.structs.replace, privacy_cost=5e-324)
        monkeypatch.setattr(Draft, "job", lambda *parts: crafted(drafted(*parts)))
        monkeypatch.setattr("fedjury.node.admin.jobs.check_job", lambda job: None)
        await federation.submit(**JOB | {"rounds": 10})
        assert "`epsilon` must be at least" in await troubles(federation)
        assert not asked
