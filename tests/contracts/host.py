"""An embedded chain's host that a test can stop, swap and turn against its members."""

import asyncio
from contextlib import AsyncExitStack

from fedjury.contracts.blocks import domain_of
from fedjury.contracts.client.ledger import Client, deploy, join
from fedjury.contracts.embedded.host import EmbeddedChain
from fedjury.protocol.ledger import Vote
from tests.contracts.members import invite, invitee, key, profile

AUTHORITY = key("authority")


async def eventually(holds):
    async with asyncio.timeout(30):
        while not holds():
            await asyncio.sleep(0.01)


async def found(connection, names):
    domain = await deploy(connection, AUTHORITY, names[0], profile(names[0]))
    async with Client.open(None, domain, key(names[0]), connection) as founder:
        for name in names[1:]:
            await founder.send(Vote(invite(name)))
            await join(connection, domain, invitee(name), name, profile(name))


class Host:
    """A transport to whichever chain is running."""

    domain = domain_of(AUTHORITY.address)

    def __init__(self):
        self.chain = None
        self._stack = AsyncExitStack()

    async def start(self, path, rash=False, **options):
        """A rash host seals at once, whatever it may have lost."""
        await self.stop()
        opened = EmbeddedChain.open(path, AUTHORITY, **options)
        self.chain = await self._stack.enter_async_context(opened)
        if rash:
            await self.chain._work(self.chain._methods._confirm)

    async def stop(self):
        self.chain = None
        await self._stack.aclose()

    async def __call__(self, request):
        if self.chain is None:
            raise ConnectionError("the host is down")
        return await self.chain.answer(request)
