"""Websockets under mutual TLS 1.3, pinned to the certificates in the registry."""

import asyncio
import socket
import ssl
import tempfile
from collections.abc import AsyncIterator, Collection
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

import aiohttp
from aiohttp import web

from fedjury.node.identity import Identity
from fedjury.node.journal import explain
from fedjury.node.net import certificates
from fedjury.node.net.endpoints import parse_endpoint
from fedjury.node.net.link import Accept, Link
from fedjury.node.net.wire import MAX_FRAME_BYTES
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Profile

PATH = "/fedjury/1"
"""Names the version of the wire protocol."""
HANDSHAKE_SECONDS = 10
MAX_HANDSHAKES = 256
MAX_CONNECTIONS_PER_CALLER = 8

Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


class _Link:
    def __init__(self, websocket: Socket) -> None:
        self._websocket = websocket

    async def send(self, frame: bytes) -> None:
        await self._websocket.send_bytes(frame)

    async def receive(self) -> bytes:
        message = await self._websocket.receive()
        if message.type is not aiohttp.WSMsgType.BINARY:
            raise ConnectionError("the link was closed")
        frame: bytes = message.data
        return frame


class Sockets:
    def __init__(
        self, identity: Identity, private: Path, listen: str = "", proxy: str = ""
    ) -> None:
        """`private` is a folder that only this user can read."""
        self._identity = identity
        self._private = private
        self._listen = listen
        self._proxy = proxy or None
        self._callers = self._context(ssl.PROTOCOL_TLS_SERVER, ())
        self._pinned: dict[bytes, ssl.SSLContext] = {}
        self._connections: dict[bytes, list[asyncio.BaseTransport]] = {}

    def trust(self, certificates: Collection[bytes]) -> None:
        self._callers = self._context(ssl.PROTOCOL_TLS_SERVER, certificates)

    def _context(self, side: ssl._SSLMethod, trusted: Collection[bytes]) -> ssl.SSLContext:
        context = ssl.SSLContext(side)
        context.minimum_version = ssl.TLSVersion.TLSv1_3
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        # OpenSSL loads a key only from a file.
        with tempfile.TemporaryDirectory(dir=self._private) as folder:
            pem = Path(folder, "tls.pem")
            pem.write_bytes(certificates.as_pem(self._identity.tls, self._identity.certificate))
            context.load_cert_chain(pem)
        for certificate in filter(certificates.is_sound, trusted):
            context.load_verify_locations(cadata=certificate)
        return context

    @asynccontextmanager
    async def open(self, accept: Accept) -> AsyncIterator[None]:
        async with AsyncExitStack() as stack:
            self._session = await stack.enter_async_context(
                aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
            )
            if self._listen:
                listener = stack.enter_context(self._bind())
                owner = await stack.enter_async_context(asyncio.TaskGroup())
                stack.callback(owner.create_task(self._serve(listener, accept)).cancel)
            yield

    def _bind(self) -> socket.socket:
        host, port = parse_endpoint(self._listen, any_host=True)
        both = not host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, port), family=family, dualstack_ipv6=both)
        except OSError as error:
            raise FedjuryError(
                f"cannot listen on {self._listen}: {explain(error)}; "
                "free that address or change `listen` in node.toml"
            ) from None
        listener.setblocking(False)
        return listener

    async def _serve(self, listener: socket.socket, accept: Accept) -> None:
        """Accept by hand, so that each handshake sees the members as they are now."""

        async def upgrade(request: web.BaseRequest) -> web.StreamResponse:
            if request.path != PATH or not (transport := request.transport):
                raise web.HTTPNotFound
            websocket = web.WebSocketResponse(max_msg_size=MAX_FRAME_BYTES, compress=False)
            await websocket.prepare(request)
            try:
                await accept(_certificate(transport.get_extra_info("ssl_object")), _Link(websocket))
            finally:
                transport.abort()
            return websocket

        loop = asyncio.get_running_loop()
        server = web.Server(upgrade, access_log=None, handler_cancellation=True)
        handshakes: dict[asyncio.Task[None], None] = {}
        try:
            async with asyncio.TaskGroup() as owner:
                while True:
                    try:
                        connection, _ = await loop.sock_accept(listener)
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
        finally:
            for transports in self._connections.values():
                for transport in transports:
                    transport.abort()  # type: ignore[attr-defined]
            await server.shutdown(1)

    async def _shake(self, server: web.Server, connection: socket.socket) -> None:
        # A stranger that fails the handshake is owed no answer and no line in the log.
        with suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                server, connection, ssl=self._callers, ssl_handshake_timeout=HANDSHAKE_SECONDS
            )
            caller = _certificate(transport.get_extra_info("ssl_object"))
            *older, newest = (
                *(t for t in self._connections.get(caller, ()) if not t.is_closing()),
                transport,
            )
            if len(older) >= MAX_CONNECTIONS_PER_CALLER:
                older.pop(0).abort()  # type: ignore[attr-defined]
            self._connections[caller] = [*older, newest]

    @asynccontextmanager
    async def dial(self, profile: Profile) -> AsyncIterator[Link]:
        websocket = await self._connect(profile)
        try:
            if _certificate(websocket.get_extra_info("ssl_object")) != profile.certificate:
                raise ConnectionError("its certificate is not the one in the registry")
            yield _Link(websocket)
        finally:
            # A peer that has gone silent would never answer the closing handshake.
            with suppress(TimeoutError):
                async with asyncio.timeout(0.2):
                    await websocket.close()

    async def _connect(self, profile: Profile) -> aiohttp.ClientWebSocketResponse:
        certificate = profile.certificate
        if certificate not in self._pinned:
            self._pinned[certificate] = self._context(ssl.PROTOCOL_TLS_CLIENT, [certificate])
        reasons = []
        for endpoint in profile.endpoints:
            try:
                parse_endpoint(endpoint)
                async with asyncio.timeout(HANDSHAKE_SECONDS):
                    return await self._session.ws_connect(
                        f"wss://{endpoint}{PATH}",
                        ssl=self._pinned[certificate],
                        proxy=self._proxy,
                        max_msg_size=MAX_FRAME_BYTES,
                    )
            except (aiohttp.ClientError, OSError, ValueError, FedjuryError) as error:
                reasons.append(f"{endpoint}: {_reason(error)}")
        raise ConnectionError("; ".join(reasons) or "it lists no endpoint")


def _certificate(connection: ssl.SSLObject | None) -> bytes:
    return (connection and connection.getpeercert(binary_form=True)) or b""


def _reason(error: Exception) -> str:
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return "its certificate is not the one in the registry"
        case aiohttp.ClientHttpProxyError():
            return f"the proxy answered {error.status}"
        case aiohttp.ClientProxyConnectionError():
            return "the proxy cannot be reached"
        case aiohttp.ClientConnectorDNSError():
            return "that host name is not known"
        case aiohttp.ClientConnectorError():
            return "nothing accepts connections there"
        case aiohttp.WSServerHandshakeError():
            return "it speaks another version of fedjury's protocol"
        case aiohttp.ServerDisconnectedError() | aiohttp.ClientOSError():
            return "it does not accept this site's certificate"
        case TimeoutError():
            return f"no answer in {HANDSHAKE_SECONDS} s"
    return explain(error)
