"""The listening port: handshakes, limits on connections, and the upgrade to a websocket."""

import asyncio
import logging
import os
import socket
import ssl
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from aiohttp import web

from fedjury.node.config.endpoints import parse_endpoint
from fedjury.node.transport.link import Accept
from fedjury.node.transport.tls import peer_certificate
from fedjury.node.transport.websocket_link import PROCESS_HEADER, WebSocketLink
from fedjury.node.transport.wire import MAX_FRAME_BYTES
from fedjury.protocol.errors import FedjuryError

PATH = "/fedjury/1"
"""Names the version of the wire protocol."""
HANDSHAKE_SECONDS = 10
MAX_HANDSHAKES = 128
MAX_CONNECTIONS_PER_CALLER = 8
MAX_CALLS = 30
CALL_SECONDS = 10
"""One certificate may connect MAX_CALLS times in this long."""

# A caller's bad HTTP would otherwise put a traceback in the log each time.
_SILENT = logging.Logger(__name__, logging.CRITICAL)


@dataclass
class _Connection:
    calls: deque[float] = field(default_factory=lambda: deque(maxlen=MAX_CALLS))
    connections: list[asyncio.Transport] = field(default_factory=list)

    def admit(self, transport: asyncio.Transport) -> None:
        now = time.monotonic()
        if len(self.calls) == MAX_CALLS and now - self.calls[0] < CALL_SECONDS:
            transport.abort()
            return
        self.calls.append(now)
        self.connections = [*(t for t in self.connections if not t.is_closing()), transport]
        if len(self.connections) > MAX_CONNECTIONS_PER_CALLER:
            self.connections.pop(0).abort()


def bind(listen: str) -> socket.socket:
    """Raises FedjuryError."""
    host, port = parse_endpoint(listen, any_host=True)
    both = host in ("", "::") and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    try:
        door = socket.create_server((host, port), family=family, dualstack_ipv6=both)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else "no such host"
        raise FedjuryError(
            f"cannot listen on {listen}: {cause}; free that address or change `listen` in node.toml"
        ) from None
    door.setblocking(False)
    return door


async def _next_caller(door: socket.socket) -> socket.socket:
    """asyncio's `sock_accept` logs a traceback if it is cancelled just as a caller arrives."""
    loop, called = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(door, called.set)
    try:
        await called.wait()
    finally:
        loop.remove_reader(door)
    return door.accept()[0]


class Listener:
    def __init__(self, context: Callable[[], ssl.SSLContext], handle: Accept, process: str) -> None:
        self._process = process
        self._context = context
        self._attend = handle
        self._visitors: dict[bytes, _Connection] = {}

    async def serve(self, door: socket.socket) -> None:
        closed = asyncio.Event()

        async def upgrade(request: web.BaseRequest) -> web.StreamResponse:
            if request.path != PATH or not (transport := request.transport):
                raise web.HTTPNotFound
            websocket = web.WebSocketResponse(
                max_msg_size=MAX_FRAME_BYTES, compress=False, autoping=False, autoclose=False
            )
            websocket.headers[PROCESS_HEADER] = self._process
            await websocket.prepare(request)
            link = WebSocketLink(websocket, transport, request.headers)
            caller = peer_certificate(transport.get_extra_info("ssl_object"))
            try:
                # A task of ours, so that aiohttp cannot swallow a fault in it.
                if not closed.is_set():
                    await owner.create_task(self._attend(caller, link))
            finally:
                transport.abort()
            return websocket

        server = web.Server(upgrade, access_log=None, logger=_SILENT, handler_cancellation=True)
        try:
            async with asyncio.TaskGroup() as owner:
                try:
                    await self._accept(door, server, owner)
                finally:
                    closed.set()
        finally:
            for visitor in self._visitors.values():
                for transport in visitor.connections:
                    transport.abort()
            await server.shutdown(1)

    async def _accept(
        self, door: socket.socket, server: web.Server, owner: asyncio.TaskGroup
    ) -> None:
        """By hand, so that each handshake sees the members as they are now."""
        handshakes: dict[asyncio.Task[None], None] = {}
        while True:
            try:
                connection = await _next_caller(door)
            except OSError:  # Out of descriptors, or the caller has already gone.
                await asyncio.sleep(0.1)
                continue
            # The oldest gives way, so that idle connections cannot shut members out.
            if len(handshakes) >= MAX_HANDSHAKES:
                oldest = next(iter(handshakes))
                del handshakes[oldest]
                oldest.cancel()
            task = owner.create_task(self._shake(server, connection))
            handshakes[task] = None
            task.add_done_callback(lambda done: handshakes.pop(done, None))
            await asyncio.sleep(0)

    async def _shake(self, server: web.Server, connection: socket.socket) -> None:
        # A stranger that fails the handshake is owed no answer and no line in the log.
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                server, connection, ssl=self._context(), ssl_handshake_timeout=HANDSHAKE_SECONDS
            )
            caller = peer_certificate(transport.get_extra_info("ssl_object"))
            self._forget_the_gone()
            self._visitors.setdefault(caller, _Connection()).admit(transport)

    def _forget_the_gone(self) -> None:
        recent = time.monotonic() - CALL_SECONDS
        self._visitors = {
            caller: visitor
            for caller, visitor in self._visitors.items()
            if visitor.calls[-1] > recent or not all(t.is_closing() for t in visitor.connections)
        }
