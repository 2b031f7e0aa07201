"""Puts a node together from its home, with real sockets, a real disk and the real clock."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path

from fedjury.contracts.client.ledger import Client
from fedjury.contracts.original import mark_original
from fedjury.contracts.wire import Transport
from fedjury.node.admin.commands import Command
from fedjury.node.admin.control import serving
from fedjury.node.admin.invitees import refuse_lapsed_invitee
from fedjury.node.admin.operator import Operator
from fedjury.node.admin.profile_sync import ProfileSync
from fedjury.node.config.home import BusyError, Home, Secret, load
from fedjury.node.config.identity import Keyring
from fedjury.node.curves import curves, mlflow, tensorboard
from fedjury.node.driver.node import Node
from fedjury.node.executors.compute import Compute, Executor, no_hindrance
from fedjury.node.executors.frames import Start
from fedjury.node.executors.local import WorkerProcess
from fedjury.node.runtime.clock import Clock
from fedjury.node.runtime.diagnostics import Diagnostics
from fedjury.node.runtime.tasks import running
from fedjury.node.runtime.text import listed
from fedjury.node.store.database import Store
from fedjury.node.store.retention import Retention
from fedjury.node.succession.home_ledgers import HomeLedgers, finish_move
from fedjury.node.succession.mover import Mover, across_moves
from fedjury.node.transport.copies import Process
from fedjury.node.transport.ledger import lacking, open_chain, open_external
from fedjury.node.transport.ledger_relay import LedgerRelay
from fedjury.node.transport.peers import Peers
from fedjury.node.transport.session import Gossip
from fedjury.node.transport.sockets import Sockets
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.registry import Registry
from fedjury.roles import plugins
from fedjury.roles.adversary import Adversary
from fedjury.roles.storage.models import ModelStore


@asynccontextmanager
async def open_operator(
    home: Home,
    executor: Executor,
    adversary: Adversary,
    works: bool = True,
    hindrance: Callable[[float], str] = no_hindrance,
) -> AsyncIterator[Operator]:
    """Run a node for the length of the block. The caller holds the home's lock.

    Raises MovedError out of the block once the federation has moved. Open it again then.
    """
    await asyncio.to_thread(finish_move, home)
    membership, config, identity = home.membership(), home.config(), home.identity()
    plugins.load_rules(map(home.locate_code, config.rules))
    name, host, clock = membership.name, membership.host, Clock()
    diagnostics, registry = Diagnostics(name, clock), Registry(membership.domain)
    process = Process(keyring := Keyring(name, identity), clock)
    sockets = Sockets(identity, home.keys, config.listen, config.proxy, process.id)
    peers = Peers(sockets, clock, diagnostics, process)
    async with AsyncExitStack() as stack:
        store = stack.enter_context(closing(await clock.offload(Store, home.store)))
        if damaged := await clock.offload(store.drop_damaged):
            hint = "%s has damaged job %s, which will be fetched again; check the disk"
            diagnostics.log.warning(hint, home.store, listed(job.hex()[:12] for job in damaged))
        chain = None
        transport: Transport
        if host is None and not home.access_file.exists():
            transport = partial(lacking, home.access_file)
        elif host is None:
            transport = await stack.enter_async_context(open_external(home))
        elif host.name != name:
            relay = LedgerRelay(peers, clock, host.name)
            transport, peers.filter_request = relay.ask, relay.forward
        elif not home.authority_file.exists():
            transport = partial(lacking, home.authority_file)
        elif config.listen:
            authority = Signer(load(home.authority_file, Secret).secret)
            opened = open_chain(home, authority, lambda: node.paused)
            transport = chain = await stack.enter_async_context(opened)
            peers.filter_request = partial(refuse_lapsed_invitee, registry)
        else:
            raise FedjuryError(f"this site hosts the ledger; set `listen` in {home.config_file}")
        confirmations = config.confirmations if isinstance(config.confirmations, int) else None
        ledger = await stack.enter_async_context(
            Client.open(
                home.mirror,
                membership.domain,
                identity.signer,
                transport,
                confirmations=confirmations,
                moves=membership.moves,
            )
        )
        peers.gossip = Gossip(ledger.head, ledger.compare)
        models = ModelStore(home.models)
        node: Node = Node(
            keyring,
            config.consent,
            config.policy,
            registry,
            ledger,
            store,
            Retention(
                store, models, name, config.spare_updates_mib << 20, config.job_models_mib << 20
            ),
            Compute(models, clock, executor, hindrance=hindrance),
            peers,
            clock,
            diagnostics,
            adversary,
            host,
            chain,
            works,
        )
        profile_sync = ProfileSync(home, node, sockets, ledger)
        mover = Mover(node, HomeLedgers(home, node.keyring))
        await stack.enter_async_context(running(profile_sync.run()))
        await stack.enter_async_context(running(node.run()))
        if works:
            await stack.enter_async_context(running(mover.run()))
        await node.following.wait()
        yield Operator(node, profile_sync, mover)


@asynccontextmanager
async def open_worker(home: Home, adversary: str = "") -> AsyncIterator[WorkerProcess]:
    config = home.config()
    worker = WorkerProcess(Start(home.worker_setup(), adversary, config.processes), config.launcher)
    try:
        yield worker
    finally:
        await worker.stop()


async def execute_offline(home: Home, request: Command) -> object:
    """Carry out one command for a daemon that is stopped. The caller holds the home's lock."""
    async with (
        open_worker(home) as worker,
        open_operator(home, worker.ask, Adversary(), works=False) as operator,
    ):
        return await operator.execute(request)


async def serve(home: Home, adversary: str = "", chain_is_whole: bool = False) -> None:
    """The daemon. It runs until it is cancelled."""
    home.membership()
    with home.sole_daemon(), await _take_over(home):
        if chain_is_whole:
            await asyncio.to_thread(mark_original, home.chain)
        await across_moves(partial(_serve, home, adversary))


async def _serve(home: Home, adversary: str) -> None:
    from fedjury.node.dashboard.server import serving_dashboard  # Commands have no use for it.

    name, config = home.membership().name, home.config()
    log = logging.LoggerAdapter(logging.getLogger("fedjury"), {"member": name})
    async with AsyncExitStack() as stack:
        ModelStore(home.models).sweep()
        worker = await stack.enter_async_context(open_worker(home, adversary))
        if config.data and not config.launcher:
            await worker.start()
        operator = await stack.enter_async_context(
            open_operator(
                home, worker.ask, plugins.adversary(adversary), hindrance=worker.hindrance
            )
        )
        if config.launcher:
            drivers = operator.node.jobs.values()
            idle = worker.release_when(
                lambda: all(d.job_entry.has_ended or d.halted for d in drivers)
            )
            await stack.enter_async_context(running(idle))
        if config.tensorboard:
            write = tensorboard(Path(home.locate(config.tensorboard)))
            await stack.enter_async_context(running(curves(operator.node, write)))
        if config.mlflow:
            write = mlflow(config.mlflow, operator.node.name)
            await stack.enter_async_context(running(curves(operator.node, write)))
        operator.dashboard = await stack.enter_async_context(
            serving_dashboard(home, operator.node, config.dashboard)
        )
        await stack.enter_async_context(serving(home, operator.execute))
        port = f"listening on {config.listen}" if config.listen else "with no open port"
        log.info("%s is running in %s, %s", name, home.folder, port)
        stack.callback(log.info, "stopping")
        await asyncio.Event().wait()


async def _take_over(home: Home) -> ExitStack:
    """Wait for any command that is standing in for the daemon."""
    stack = ExitStack()
    while True:
        with suppress(BusyError):
            stack.enter_context(home.locked())
            return stack
        await asyncio.sleep(0.05)  # A file lock gives no signal when it is released.
