"""Class counts leave a site only for training, with noise, and within its policy."""

from dataclasses import replace

from fedjury.node.config.settings import Policy
from fedjury.node.harness import in_memory
from fedjury.protocol.privacy.pooled_counts import CLASS_COUNTS
from fedjury.protocol.work import CountClasses
from tests.node.privacy.test_one_gate import SETTINGS, write_site

BALANCED = {"rounds": 1, "settings": SETTINGS | {"balance": True}}


def sites(folder, count):
    return [write_site(folder / f"{site}.npz", site, 60, 0.3) for site in range(count)]


async def test_validating_a_balanced_model_releases_nothing_without_noise(tmp_path):
    async with in_memory(sites(tmp_path, 3)) as federation:
        costs = []

        def note(_, request):
            if isinstance(request, CountClasses):
                costs.append(request.privacy_cost)
            return 1

        federation.work_seconds = note
        trained = await federation.conclude(await federation.submit(**BALANCED))
        await federation.conclude(await federation.submit(rounds=0, start=trained.job.id.hex()))
    assert len(costs) == 3
    assert all(costs)


async def test_a_site_that_withdrew_counts_nothing_once_the_job_has_ended(tmp_path):
    members, late = sites(tmp_path, 4), "site-3"
    async with in_memory(members) as federation:
        federation.work_seconds = lambda site, request: (
            1000 if site == late and isinstance(request, CountClasses) else 1
        )
        job, host = await federation.submit(**BALANCED), federation.nodes["site-0"]
        await federation.until(lambda: host.registry.jobs[job.id].started_at)
        await federation.stop(late)
        await federation.until(lambda: host.registry.jobs[job.id].has_ended)
        federation._sites[late] = replace(members[3], policy=Policy(epsilon=1))
        federation.work_seconds = lambda *_: 1
        await federation.start(late)
        await federation.clock.sleep(100)
        assert ("site-1", CLASS_COUNTS.counts) in host.registry.jobs[job.id].posts
        assert (late, CLASS_COUNTS.counts) not in host.registry.jobs[job.id].posts
