"""On an external ledger no blocks are kept, so copies are held to what its URL says."""

from functools import partial

import pytest
from msgspec.structs import replace

from fedjury.node.audit import access
from fedjury.node.audit.collect import collect_as_auditor
from fedjury.node.audit.jobs import audit
from fedjury.node.audit.session import Options
from fedjury.node.config.settings import Access
from fedjury.node.harness import digit_sites, over_sockets
from fedjury.node.launcher import homes
from fedjury.protocol.codec import encode
from fedjury.protocol.errors import FedjuryError
from tests.contracts.networks import anvil
from tests.node.audit.runs import OFFLINE, SETTINGS, named, run_to_the_end, sql


async def test_a_bundle_verifies_against_the_ledgers_url(tmp_path, monkeypatch):
    office, out = tmp_path / "office", tmp_path / "bundle"
    request = access.make_auditor(office, "board").request
    with anvil(
        tmp_path, bytes(20), "--base-fee=0", "--gas-price=0", "--disable-min-priority-fee"
    ) as url:
        for step in ("found", "join"):
            monkeypatch.setattr(homes, step, partial(getattr(homes, step), access=Access(1, url)))
        async with over_sockets(digit_sites(tmp_path / "data", 2), folder=tmp_path) as federation:
            history = await run_to_the_end(federation, rounds=1, settings=SETTINGS)
            for home in federation.homes.values():
                _, audit_pass = await access.grant(home, request, "")
            registries = [node.registry for node in federation.nodes.values()]
            await federation.until(lambda: all(r.jobs[audit_pass.job].grants for r in registries))
            assert (await collect_as_auditor(office, out, Options(ledger=url), audit_pass)).passed

        assert (await audit(tmp_path / "site-1", OFFLINE, data=False)).passed
        result = await audit(out, Options(ledger=url))
        assert (result.passed, result.jobs[0].model) == (True, history.model)
        with pytest.raises(FedjuryError, match="--ledger"):
            await audit(out, Options(block=bytes(32)))

        certificate = history.rounds[0].commit
        redated = encode(replace(certificate.entry, time=certificate.entry.time + 1))
        query = "UPDATE entries SET entry = ? WHERE position = ?"
        sql(out / "ledger.sqlite", query, redated, certificate.position)
        result = await audit(out, Options(ledger=url))
        assert named(result) == [("altered", "chain block", 1, "site-0")]
