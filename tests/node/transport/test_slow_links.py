"""Real sockets through a slow line. Limits of seconds are scaled down, with the frames."""

import asyncio

import pytest

from fedjury.node.config.endpoints import free_loopback_endpoints
from fedjury.node.runtime.clock import Clock
from fedjury.node.runtime.diagnostics import Diagnostics, PeerError
from fedjury.node.runtime.tasks import running
from fedjury.node.transport import session
from fedjury.node.transport.peers import Caller, Peers
from fedjury.node.transport.sockets import Sockets
from fedjury.node.transport.wire import AskLedger
from fedjury.scripts.drills.lines import Line
from tests.node.transport.ends import MEMBER, SERVER, echo, server


async def test_frames_that_outlast_the_silence_and_the_deadline_arrive(tmp_path, monkeypatch):
    monkeypatch.setattr(session, "HEARTBEAT_SECONDS", 0.1)
    monkeypatch.setattr(session, "SILENCE_SECONDS", 1)
    (inside, outside), clock, body = free_loopback_endpoints(2), Clock(), bytes(250_000)

    async def answer(caller, request):
        return request.body or await asyncio.Event().wait()

    peers = Peers(Sockets(MEMBER, tmp_path), clock, Diagnostics("caller", clock))
    callers = {SERVER.certificate: Caller("member", "server", SERVER.certificate)}
    peers.configure(callers, {"server": SERVER.profile([outside])})
    async with (
        server(tmp_path, inside, answer),
        Line(125_000, 0.15).proxy(outside, inside),
        running(peers.run(echo)),
    ):
        await peers.await_link("server", 30)
        assert await peers.ask("server", AskLedger(body), 0.5) == body
        await peers.ask("server", AskLedger(b"1"))
        with pytest.raises(PeerError, match="no answer in"):
            await peers.ask("server", AskLedger(b""), 0.5)
    assert peers.links_made == {"server": 1}
