"""Time the four ledger tests of Lo et al.: one upload, three in series, three at once, a read."""

import asyncio
import os
import random
import time
from collections.abc import Iterator
from contextlib import AsyncExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from fedjury.contracts.client.http import over_http
from fedjury.contracts.client.ledger import Client, deploy, join
from fedjury.contracts.client.rpc import Rpc
from fedjury.contracts.embedded.host import EmbeddedChain
from fedjury.contracts.wire import Transport, to_hex
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.ledger import Invite, Join, Profile, Provenance, Submit, Vote

# For each test: its uploads, and whether each waits for the one before.
TESTS = {"one upload": (1, True), "three in series": (3, True), "three at once": (3, False)}


def newcomer(name: str) -> tuple[Signer, Join]:
    signer = Signer(os.urandom(32))
    return signer, Join(name, Profile(signer.address, os.urandom(300), bytes(32), ("site:7000",)))


async def open_jobs(client: Client, name: str, count: int) -> Iterator[Provenance]:
    """A trainer has one record for each round, so every upload gets a job of its own."""
    jobs = [os.urandom(32) for _ in range(count)]
    for job in jobs:
        await client.send(Submit(job, ((name, ("trainer", "aggregator", "witness")),), b""))
    return (Provenance(job, 1, os.urandom(100), os.urandom(500)) for job in jobs)


async def time_uploads(
    client: Client, test: str, records: Iterator[Provenance], tries: int, interval: int
) -> list[float]:
    count, in_series = TESTS[test]
    times = []
    for _ in range(tries):
        await asyncio.sleep(random.uniform(0, interval))  # start anywhere between two blocks
        sends = [client.send(next(records)) for _ in range(count)]
        start = time.perf_counter()
        if in_series:
            for send in sends:
                await send
        else:
            await asyncio.gather(*sends)
        times.append(time.perf_counter() - start)
    return times


def time_reads(client: Client, name: str, tries: int) -> list[float]:
    times = []
    for index in range(tries):
        start = time.perf_counter()
        client.mirror.record(name, index)
        times.append(time.perf_counter() - start)
    return times


async def measure(anvil: str | None, tries: int, interval: int = 5) -> dict[str, list[float]]:
    """Seconds for each try of each test. `anvil` is the URL of a fresh, throw-away anvil."""
    signer, founder = newcomer("founder")
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        transport: Transport
        if anvil:
            transport = await stack.enter_async_context(over_http(anvil))
            await Rpc(transport).ask(
                type(None), "anvil_setBalance", to_hex(signer.address), hex(10**24)
            )
        else:
            chain = EmbeddedChain.open(folder / "chain", signer)
            transport = (await stack.enter_async_context(chain)).answer
        domain = await deploy(transport, signer, founder.name, founder.profile)
        keys = {test: newcomer(test) for test in TESTS}
        async with Client.open(None, domain, signer, transport) as host:
            for _, member in keys.values():
                invitee = Signer(os.urandom(32))
                await host.send(Vote(Invite(invitee.address, os.urandom(300), 2**40)))
                await join(transport, domain, invitee, member.name, member.profile)
            await open_jobs(host, founder.name, 1)  # The first job must include the founder.
        clients = {
            test: await stack.enter_async_context(
                Client.open(folder / test, domain, key, transport)
            )
            for test, (key, _) in keys.items()
        }
        records = await asyncio.gather(
            *(open_jobs(clients[test], test, TESTS[test][0] * tries) for test in TESTS)
        )
        runs = [
            time_uploads(clients[test], test, own, tries, interval if anvil else 0)
            for test, own in zip(TESTS, records, strict=True)
        ]
        if anvil:  # waiting for blocks takes no CPU, so the tests can share them
            await Rpc(transport).ask(type(None), "evm_setIntervalMining", interval)
            times = await asyncio.gather(*runs)
        else:
            times = [await run for run in runs]
        reads = time_reads(clients["one upload"], "one upload", tries)
        return dict(zip(TESTS, times, strict=True)) | {"a read": reads}
