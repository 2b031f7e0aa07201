"""What is tried again, and what is not."""

import asyncio

import pytest

from fedjury.node.harness import Site, in_memory
from fedjury.node.harness.virtual import VirtualClock
from fedjury.node.runtime.diagnostics import Diagnostics, PeerError
from fedjury.node.runtime.tasks import running
from fedjury.protocol.errors import FedjuryError, PermanentError
from fedjury.protocol.ledger import Cancel, Vote
from fedjury.protocol.work import CheckData, Train
from tests.node.sites import QUICK


@pytest.mark.parametrize(
    ("error", "again"),
    [(PeerError, True), (FedjuryError, True), (OSError, True), (PermanentError, False)],
)
async def test_every_failure_is_shown_and_only_a_permanent_one_is_not_retried(error, again):
    clock, attempts = VirtualClock(), []
    diagnostics = Diagnostics("site", clock)

    async def attempt():
        attempts.append(clock.now())
        raise error("no luck")

    async with running(clock.run()):
        async with running(diagnostics.retry("work", attempt)):
            await clock.sleep(600)
            [trouble] = diagnostics.troubles.values()
        await asyncio.sleep(0)
    assert trouble.startswith("cannot work") and trouble.endswith("no luck")
    assert (len(attempts) > 1, "stopped trying" in trouble) == (again, not again)
    assert diagnostics.troubles == {}


async def test_a_job_that_node_toml_rules_out_is_tried_once_and_shown_until_cancelled(five_sites):
    async with in_memory([*five_sites[:2], Site()]) as federation:
        asked = []
        federation.work_seconds = lambda site, request: asked.append((site, type(request))) or 0
        job = await federation.submit(rounds=1, privacy="open", settings=QUICK)
        await federation.clock.sleep(600)
        assert asked.count(("site-2", CheckData)) == 1
        assert "no data named 'main'" in federation.status("site-2").troubles[0]
        await federation.nodes["site-0"].ledger.send(Vote(Cancel(job.id)))
        await federation.until(lambda: not federation.status("site-2").troubles, 10)


async def test_a_site_that_can_never_train_tries_once_a_round_and_still_follows(five_sites):
    async with in_memory(five_sites[:4]) as federation:
        rounds = []

        def refuse(site, request):
            if site == "site-3" and isinstance(request, Train):
                rounds.append(request.round)
                raise PermanentError("its workload differs")
            return 0

        federation.work_seconds = refuse
        history = await federation.run(rounds=2, privacy="open", settings=QUICK)
    assert rounds == [1, 2]
    assert all(
        "site-3" in r.record.reports.keys() - r.record.sources.keys() for r in history.rounds
    )
