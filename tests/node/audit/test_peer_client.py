from types import SimpleNamespace

import pytest

from fedjury.node.audit import peer_client
from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.transport.wire import GetKey


@pytest.mark.parametrize(("seconds", "asked"), [(3, 6), (0.5, 100)], ids=["away", "refuses"])
async def test_an_audit_waits_for_a_member_once_and_not_for_each_file(monkeypatch, seconds, asked):
    calls = []

    async def fail(member, request):
        calls.append(member)
        raise PeerError("no")

    monkeypatch.setattr(
        peer_client, "time", SimpleNamespace(monotonic=lambda: seconds * len(calls))
    )
    client = peer_client.PeerClient(fail, b"")
    for _ in range(100):
        with pytest.raises(PeerError):
            await client.ask("a", GetKey(bytes(32), bytes(32)))
    assert len(calls) == asked
