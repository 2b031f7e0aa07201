"""The listening port."""

import asyncio
import socket

from fedjury.node.config.endpoints import free_loopback_endpoints
from fedjury.node.transport.listener import Listener, bind


async def test_a_call_just_as_the_listener_stops_raises_nothing():
    loop, errors = asyncio.get_running_loop(), []
    loop.set_exception_handler(lambda _, context: errors.append(context))
    with bind(*free_loopback_endpoints(1)) as door:
        serving = asyncio.create_task(Listener(None, None, "").serve(door))
        await asyncio.sleep(0)
        with socket.create_connection(door.getsockname()):
            loop.call_soon(serving.cancel)  # In the turn in which the loop sees the call.
            await asyncio.wait([serving])
    assert (serving.cancelled(), errors) == (True, [])
