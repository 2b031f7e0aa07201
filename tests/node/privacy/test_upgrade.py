"""A job that fedjury 0.1.0 left unfinished."""

from msgspec.structs import replace

from fedjury.node.admin.draft import Draft
from fedjury.node.harness import in_memory
from fedjury.protocol.job import Job
from tests.node.sites import QUICK


async def test_it_ends_at_its_last_committed_round_and_start_goes_on(five_sites, monkeypatch):
    async with in_memory(five_sites[:3]) as federation:
        federation.work_seconds = lambda site, request: 1
        with monkeypatch.context() as before:
            drafted = Draft.job
            before.setattr(Draft, "job", lambda *parts: replace(drafted(*parts), format=1))
            before.setattr(Job, "is_retired", False)
            old = await federation.submit(rounds=9, privacy="open", settings=QUICK)
            await federation.until(lambda: federation.nodes["site-0"].jobs[old.id].rounds_done == 2)
            await federation.stop(*federation.names)
        await federation.start_all()
        history = await federation.finish(old)
        assert (history.job_entry.state, len(history.rounds)) == ("cancelled", 2)
        assert "`start`" in federation.status("site-0").jobs[0].halted

        new = await federation.run(rounds=1, privacy="open", start=old.id.hex())
        assert new.job.model == history.model
        assert not any(federation.status(name).troubles for name in federation.names)
