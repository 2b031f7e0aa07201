from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.node.admin.homes import Homes


@pytest.fixture
async def homes(tmp_path, five_sites):
    with ThreadPoolExecutor(1) as thread:
        homes = Homes(tmp_path, [site.data for site in five_sites], thread)
        try:
            yield homes
        finally:
            await homes.stop(*homes.operators)


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr("fedjury.node.admin.ledger_calls.OUTAGE_SECONDS", 2)
    monkeypatch.setattr("fedjury.node.admin.jobs.OUTAGE_SECONDS", 1)
    monkeypatch.setattr("fedjury.node.transport.ledger_relay.DIRECT_SECONDS", 0.3)
