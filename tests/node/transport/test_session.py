import asyncio

import pytest

from fedjury.node.runtime.clock import Clock
from fedjury.node.runtime.diagnostics import Diagnostics
from fedjury.node.transport.session import Gossip, Session


class Breaking:
    sent = received = 0

    def __init__(self):
        self.broken = asyncio.Event()

    async def send(self, frame):
        pass

    async def receive(self):
        await self.broken.wait()
        raise ConnectionError


@pytest.mark.parametrize("ticks", range(8))
async def test_a_session_that_is_cancelled_as_its_link_breaks_stays_cancelled(ticks):
    link, clock = Breaking(), Clock()

    async def serve():
        await Session("peer", link, clock, Diagnostics("site", clock), None, Gossip()).run()
        await asyncio.sleep(0.2)

    task = asyncio.create_task(serve())
    await asyncio.sleep(0.01)
    link.broken.set()
    for _ in range(ticks):
        await asyncio.sleep(0)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled()
