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
from fedjury.node.transport.wire import Ask, AskLedger, GetChunk, Reply, read_frame, write_frame
from fedjury.scripts.drills.lines import Line
from tests.node.transport.ends import MEMBER, SERVER, caller, echo, server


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


async def test_a_small_frame_overtakes_the_chunks_that_wait_for_the_line(tmp_path, monkeypatch):
    chunks, (endpoint,), made = 24, free_loopback_endpoints(1), asyncio.Queue()
    monkeypatch.setattr(session, "MAX_BULK_ANSWERS", chunks)

    async def answer(caller, request):
        made.put_nowait(request)
        return bytes(2**21 * isinstance(request, GetChunk))

    async with (
        server(tmp_path, endpoint, answer),
        caller(tmp_path) as sockets,
        sockets.dial(SERVER.profile([endpoint])) as link,
    ):
        requests = [*[GetChunk(bytes(32), bytes(32), 0, 1)] * chunks, AskLedger(b"")]
        for number, request in enumerate(requests):
            await link.send(write_frame(Ask(number, request)))
            await made.get()
        order = []
        while len(order) < len(requests):
            if isinstance(reply := read_frame(await link.receive()), Reply):
                order.append(reply.id)
    assert order.index(chunks) < chunks / 2
    assert [number for number in order if number != chunks] == [*range(chunks)]
