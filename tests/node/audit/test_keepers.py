"""Audits that need other members: pruned updates, and an outside auditor."""

import asyncio
import shutil
from collections import namedtuple

import pytest

from fedjury.node.audit import access
from fedjury.node.audit.collect import collect_as_auditor
from fedjury.node.audit.jobs import audit
from fedjury.node.audit.peer_client import open_links
from fedjury.node.audit.session import Options
from fedjury.node.harness import digit_sites, over_sockets
from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.transport.wire import Deliver, GetKey
from fedjury.protocol.errors import FedjuryError
from tests.node.admin.homes import eventually
from tests.node.audit.runs import (
    OFFLINE,
    SETTINGS,
    fedjury,
    flipped,
    model_file,
    named,
    run_to_the_end,
)

ME = "site-1"
Kept = namedtuple("Kept", "model keepers")


def pruned_at(me, history):
    return {
        (round.round, trainer): Kept(source.model, round.record.keepers_of(trainer))
        for round in history.rounds
        for trainer, source in round.record.sources.items()
        if me not in (trainer, *round.record.keepers_of(trainer))
    }


async def test_what_was_pruned_comes_from_its_keepers(tmp_path):
    async with over_sockets(digit_sites(tmp_path / "data", 4), folder=tmp_path) as federation:
        for node in federation.nodes.values():
            node.retention.spare_bytes = 0
        history = await run_to_the_end(federation, rounds=3, settings=SETTINGS)
        # Who signs first is a race. The witness that was too late for a close keeps nothing of it.
        [me] = set(federation.names) - set(history.rounds[0].close.signers)
        pruned, home = pruned_at(me, history), tmp_path / me

        alone = await audit(home, OFFLINE, data=False)
        assert sorted(named(alone)) == sorted(("missing", "update", *place) for place in pruned)
        for finding in alone.findings:
            source = pruned[finding.round, finding.member]
            assert set(finding.answerable) == {finding.member, *source.keepers}

        through_daemon = await audit(home, Options(), data=False)
        await federation.stop(me)
        by_itself = await audit(home, Options(), data=False)
        for result in (through_daemon, by_itself):
            assert result.passed
            assert (result.jobs[0].updates, result.jobs[0].global_models) == (12, 4)
        assert not any(model_file(home, source.model).exists() for source in pruned.values())

        (round, author), source = next(iter(pruned.items()))
        first, second = source.keepers
        model_file(tmp_path / author, source.model).unlink()
        damaged = model_file(tmp_path / first, source.model)
        damaged.write_bytes(flipped(sound := damaged.read_bytes(), -1))
        # The first keeper notices as it is asked, sends nothing, and mends its copy.
        assert (await audit(home, Options(), data=False)).passed
        await eventually(lambda: damaged.exists() and damaged.read_bytes() == sound)

        for keeper in source.keepers:
            model_file(tmp_path / keeper, source.model).unlink()
        result = await audit(home, Options(), data=False)
        assert named(result) == [("missing", "update", round, author)]
        assert result.findings[0].answerable == (first, second, author)


async def test_a_job_audits_cleanly_at_any_moment_of_its_run(tmp_path):
    async with over_sockets(digit_sites(tmp_path / "data", 4), folder=tmp_path) as federation:
        federation.nodes[ME].retention.spare_bytes = 0
        job = await federation.submit(rounds=5, privacy="open", settings=SETTINGS, figures=False)
        results = []
        while not (results and results[-1].jobs and results[-1].jobs[0].state == "finished"):
            results.append(await audit(tmp_path / ME, Options(), data=False))
            await federation.clock.wait(federation.nodes[ME].changed.next, 0.5)
        await federation.finish(job)
    assert [(r.findings, r.unchecked) for r in results if not r.passed] == []
    assert any(0 < job.rounds < 6 for result in results for job in result.jobs)


async def test_a_majority_lets_an_auditor_collect_one_job_and_no_other(tmp_path, capsys):
    office, out = tmp_path / "office", tmp_path / "bundle"
    auditor = access.make_auditor(office, "inspectorate")
    request = access.from_token(access.AuditRequest, access.to_token(auditor.request))
    async with over_sockets(digit_sites(tmp_path / "data", 4), folder=tmp_path) as federation:
        for node in federation.nodes.values():
            node.retention.spare_bytes = 0
        granted = await run_to_the_end(federation, name="shown", rounds=2, settings=SETTINGS)
        other = await run_to_the_end(federation, name="other", rounds=1, settings=SETTINGS, seed=1)
        homes = federation.homes

        for site in ("site-1", "site-2"):
            ballot, audit_pass = await access.grant(homes[site], request, "shown")
        assert (ballot.carried, ballot.needed) == (False, 1)
        with pytest.raises(FedjuryError, match="fedjury grant"):
            await collect_as_auditor(office, out, Options(), audit_pass)
        assert not list(tmp_path.glob("bundle*"))

        words = ("grant", homes["site-3"].folder, access.to_token(request), "--job", "shown")
        voted = await asyncio.to_thread(fedjury, capsys, *words)
        assert "is carried" in voted.err
        registries = [node.registry for node in federation.nodes.values()]
        await federation.until(lambda: all(r.jobs[audit_pass.job].grants for r in registries))
        ran = await asyncio.to_thread(fedjury, capsys, "collect", office, out, "--pass", voted.out)
        assert (ran.code, ran.out.splitlines()[-1]) == (0, "The audit passed.")

        host = federation.nodes["site-0"]
        async with open_links(auditor.identity, office) as links:
            links.profiles = {"site-0": audit_pass.host.profile}
            key = next(iter(host.store.keys(other.job.id)))
            with pytest.raises(PeerError, match="only the job's sites and auditors"):
                await links.ask("site-0", GetKey(other.job.id, key))
            with pytest.raises(PeerError, match="only read"):
                await links.ask("site-0", Deliver(host.store.messages(audit_pass.job, 1)[0]))
        anchor = (await audit(tmp_path / "site-2", Options(), "shown", False)).jobs[0].block_hash
        assert "inspectorate" not in host.registry.members

    elsewhere = await asyncio.to_thread(shutil.move, out, tmp_path / "another machine")
    for site in homes.values():
        shutil.rmtree(site.folder)
    result = await audit(elsewhere, Options(block=anchor))
    assert result.passed
    assert [(job.model, job.verdicts, job.updates) for job in result.jobs] == [
        (granted.model, 3, 8)
    ]
    assert not model_file(elsewhere, other.model).exists()
