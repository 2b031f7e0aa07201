"""Two ends of a real link, with no node behind them."""

import asyncio
from contextlib import asynccontextmanager

from fedjury.node.config.identity import Identity
from fedjury.node.runtime.clock import Clock
from fedjury.node.runtime.diagnostics import Diagnostics
from fedjury.node.runtime.tasks import running
from fedjury.node.transport.peers import Caller, Peers
from fedjury.node.transport.sockets import Sockets
from fedjury.node.transport.wire import Ask, AskLedger, Reply, read_frame
from fedjury.protocol.codec import encode

SERVER, MEMBER, STRANGER = (Identity.from_seed(bytes([n])) for n in range(3))


async def echo(caller, request):
    return request.body


@asynccontextmanager
async def server(folder, listen, answer=echo, also_trusted=()):
    clock = Clock()
    peers = Peers(Sockets(SERVER, folder, listen), clock, Diagnostics("server", clock))
    certificates = (*also_trusted, MEMBER.certificate)
    peers.configure({c: Caller("member", f"site-{n}", c) for n, c in enumerate(certificates)}, {})
    async with running(peers.run(answer)):
        await asyncio.sleep(0)
        yield peers


@asynccontextmanager
async def caller(folder, identity=MEMBER, proxy=""):
    sockets = Sockets(identity, folder, proxy=proxy)
    async with sockets.open(None):
        yield sockets


async def greet(sockets, *endpoints, expecting=SERVER):
    async with sockets.dial(expecting.profile(endpoints)) as link:
        await link.send(encode(Ask(7, AskLedger(b"hello"))))
        while not isinstance(reply := read_frame(await link.receive()), Reply):
            pass
    assert reply == Reply(7, b"hello")
