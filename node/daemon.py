"""Puts a node together from its home, with real sockets, a real disk and the real clock."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial

from fedjury.contracts.client.ledger import Client
from fedjury.node import plugins
from fedjury.node.clock import Clock
from fedjury.node.desk import Chain
from fedjury.node.driver.context import Context
from fedjury.node.home import Home, Secret, load
from fedjury.node.journal import Journal
from fedjury.node.net.peers import Peers
from fedjury.node.net.session import Gossip
from fedjury.node.net.sockets import Sockets
from fedjury.node.node import Node
from fedjury.node.operator.commands import Command
from fedjury.node.operator.control import serving
from fedjury.node.operator.operator import Operator
from fedjury.node.store import Store
from fedjury.node.tasks import running
from fedjury.node.worker.frames import Start
from fedjury.node.worker.process import WorkerProcess
from fedjury.node.worker.workshop import Hand, Workshop
from fedjury.protocol.keys import Signer
from fedjury.protocol.registry import Registry
from fedjury.roles.adversary import Adversary
from fedjury.roles.models import ModelStore


@asynccontextmanager
async def open_chain(home: Home) -> AsyncIterator[Chain]:
    from fedjury.contracts.embedded.host import EmbeddedChain  # Only the host needs the EVM.

    authority = Signer(load(home.authority_file, Secret).secret)
    async with EmbeddedChain.open(home.chain, authority) as chain:
        yield chain.answer


@asynccontextmanager
async def open_node(
    home: Home, hand: Hand, adversary: Adversary, works: bool = True
) -> AsyncIterator[Node]:
    """Run a node for the length of the block. The caller holds the home's lock."""
    membership, config, identity = home.membership(), home.config(), home.identity()
    plugins.load_rules(map(home.locate_code, config.rules))
    name, host, clock = membership.name, membership.host, Clock()
    assert host
    journal = Journal(name, clock)
    peers = Peers(Sockets(identity, home.keys, config.listen, config.proxy), clock, journal)
    models = ModelStore(home.models)
    async with AsyncExitStack() as stack:
        store = stack.enter_context(closing(Store(home.store)))
        chain = await stack.enter_async_context(open_chain(home)) if host.name == name else None
        way = chain or partial(peers.ask_ledger, host.name)
        ledger = await stack.enter_async_context(
            Client.open(home.mirror, membership.domain, identity.signer, way)
        )
        peers.gossip = Gossip(ledger.head, ledger.compare)
        workshop = Workshop(models, clock, hand)
        registry = Registry(membership.domain)
        context = Context(
            name, identity, clock, journal, store, workshop, peers, ledger, registry, adversary
        )
        node = Node(context, config.consent, host, chain, works)
        await stack.enter_async_context(running(node.run()))
        await node.following.wait()
        yield node


@asynccontextmanager
async def open_worker(home: Home, adversary: str = "") -> AsyncIterator[WorkerProcess]:
    worker = WorkerProcess(Start(home.worker_setup(), adversary))
    try:
        yield worker
    finally:
        await worker.stop()


async def stand_in(home: Home, request: Command) -> object:
    """Carry out one command for a daemon that is stopped. The caller holds the home's lock."""
    async with (
        open_worker(home) as worker,
        open_node(home, worker.ask, Adversary(), works=False) as node,
    ):
        return await Operator(node).execute(request)


async def serve(home: Home, adversary: str = "") -> None:
    """The daemon. It returns when it is told to stop."""
    home.membership()
    with home.locked():
        ModelStore(home.models).sweep()
        async with open_worker(home, adversary) as worker:
            if home.config().data:
                await worker.start()
            async with (
                open_node(home, worker.ask, plugins.adversary(adversary)) as node,
                serving(home, Operator(node).execute),
            ):
                node.context.journal.log.info("running in %s", home.folder)
                await asyncio.Event().wait()
