"""A member that misuses its link to a daemon process."""

import asyncio
import os
from contextlib import suppress

import msgpack
import psutil
import pytest

from fedjury.node.admin.commands import MakeInvitation
from fedjury.node.config.endpoints import free_loopback_endpoints
from fedjury.node.transport import session
from fedjury.node.transport.wire import (
    MAX_FRAME_BYTES,
    Ask,
    AskLedger,
    Deliver,
    GetChunk,
    GetKey,
    GetMessages,
    Heartbeat,
    Reply,
    read_frame,
)
from fedjury.protocol.codec import encode
from fedjury.protocol.messages import MAX_MESSAGE_BYTES, Envelope
from fedjury.scripts.drills.sites import make_sites, supervised
from tests.node.transport.ends import SERVER, caller, server

LISTS = b"\xdd" + (4_000_000).to_bytes(4) + b"\x90" * 4_000_000
MALFORMED = {
    "empty": b"",
    "oversize": bytes(MAX_FRAME_BYTES + 1),
    "nested": b"\x91" * 100_000,
    "nested before its tag": b"\x82\xa1x" + b"\x91" * 1_000_000,
    "four million lists": LISTS,
    "a false length": msgpack.packb(
        {"type": "ask", "id": 1, "request": {"type": "letters"}}
    ).replace(b"\x81\xa4type\xa7", b"\x82\xa4type\xa7")
    + b"\xa5names\xdd\xff\xff\xff\xff",
}
JOB = bytes(32)
FLOODS = {
    "beats": (encode(Heartbeat(os.urandom(1000))), 6000),
    "replies to nothing": (encode(Reply(10**9, bytes(4 * 2**20))), 30),
    "large ledger requests": (encode(Ask(1, AskLedger(b"[" * 4 * 2**20))), 30),
    "keys": (encode(Ask(1, GetKey(JOB, JOB))), 3000),
    "chunks": (encode(Ask(1, GetChunk(JOB, JOB, 2**40, 2**20))), 1000),
    "letters": (encode(Ask(1, GetMessages(JOB, (JOB,) * 4000))), 100),
    "envelopes": (
        encode(Ask(1, Deliver(Envelope(1, "b", JOB, 1, bytes(MAX_MESSAGE_BYTES), bytes(65))))),
        100,
    ),
}


async def replies(link):
    while True:
        if isinstance(frame := read_frame(await link.receive()), Reply):
            yield frame


async def misuse(home, profile):
    async with caller(home.keys, home.identity()) as sockets:
        for frame in MALFORMED.values():
            with pytest.raises(ConnectionError):
                async with sockets.dial(profile) as link:
                    await link.send(frame)
                    await link.send(encode(Ask(2, AskLedger(b""))))
                    await anext(replies(link))
        for frame, count in FLOODS.values():
            async with sockets.dial(profile) as link:
                for _ in range(count):
                    await link.send(frame)
                await link.send(encode(Ask(2, AskLedger(b""))))
                async for reply in replies(link):
                    if reply.id == 2:
                        break


def peak_mib(pid):
    with open(f"/proc/{pid}/status") as status:
        return next(int(line.split()[1]) for line in status if "VmHWM" in line) / 1024


@pytest.mark.skipif(not psutil.LINUX, reason="it reads the peak of memory from /proc")
def test_malformed_frames_and_floods_neither_crash_nor_bloat_a_daemon(tmp_path):
    host, member = make_sites(tmp_path, ["a", "b"], without_data=["a"])
    profile = host.home.identity().profile(host.home.config().advertise)
    with supervised([host]):
        host.status()
        before, descriptors = peak_mib(host.pid), psutil.Process(host.pid).num_fds()
        asyncio.run(misuse(member.home, profile))
        assert host.ask(MakeInvitation(), str)
        assert peak_mib(host.pid) < before + 100
        assert psutil.Process(host.pid).num_fds() < descriptors + 5
    log = host.log.read_text()
    assert "dropped the link to b: malformed frame" in log
    assert len(log) < 10_000


@pytest.mark.parametrize(
    ("ask", "most"),
    [
        (GetChunk(JOB, JOB, 0, 2**20), session.MAX_BULK_ANSWERS),
        (AskLedger(b""), session.MAX_LEDGER_ANSWERS),
    ],
)
async def test_answers_do_not_pile_up_for_a_member_that_never_reads(
    tmp_path, monkeypatch, ask, most
):
    monkeypatch.setattr(session, "SILENCE_SECONDS", 1)
    made, (endpoint,) = [], free_loopback_endpoints(1)

    async def answer(caller, request):
        made.append(request)
        return bytes(4 * 2**20)

    async with (
        server(tmp_path, endpoint, answer) as peers,
        caller(tmp_path) as sockets,
        sockets.dial(SERVER.profile([endpoint])) as link,
    ):
        with suppress(ConnectionError):
            for number in range(500):
                await link.send(encode(Ask(number, ask)))
        await peers.changed.until(lambda: made and not peers.links())
    assert len(made) <= 2 * most + 5  # As many again may wait below TLS, and a few in sockets.
