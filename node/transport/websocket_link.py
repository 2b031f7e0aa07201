"""A link over a websocket."""

import asyncio
import socket
from collections.abc import Mapping
from contextlib import suppress
from typing import cast

import aiohttp
from aiohttp import web

PROCESS_HEADER = "Fedjury-Process"
UNSENT_BYTES = 2**17
"""What TLS, and the kernel, may each hold back. No later frame can overtake that."""


class WebSocketLink:
    def __init__(
        self,
        websocket: web.WebSocketResponse | aiohttp.ClientWebSocketResponse,
        transport: asyncio.Transport,
        headers: Mapping[str, str],
    ) -> None:
        """`headers` are the peer's."""
        named = headers.get(PROCESS_HEADER, "")
        self.process = named[:64] if named.isascii() else ""
        self.sent = self.received = 0
        self._websocket = websocket
        if not transport.is_closing():
            transport.set_protocol(_Counting(transport.get_protocol(), self))
            transport.set_write_buffer_limits(UNSENT_BYTES)
            connection = transport.get_extra_info("socket")
            with suppress(OSError):  # The peer has already gone, as the first read will show.
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_BYTES)

    async def send(self, frame: bytes) -> None:
        self.sent += len(frame)
        await self._websocket.send_bytes(frame)

    async def receive(self) -> bytes:
        message = await self._websocket.receive()
        if message.type is not aiohttp.WSMsgType.BINARY:
            raise ConnectionError("the link was closed")
        frame: bytes = message.data
        return frame


class _Counting(asyncio.Protocol):
    """Stands between TLS and aiohttp, which shows nothing of a frame until it is whole."""

    def __init__(self, inner: asyncio.BaseProtocol, link: WebSocketLink) -> None:
        self._inner = cast(asyncio.Protocol, inner)
        self._link = link

    def data_received(self, data: bytes) -> None:
        self._link.received += len(data)
        self._inner.data_received(data)

    def eof_received(self) -> bool | None:
        return self._inner.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._inner.connection_lost(exc)

    def pause_writing(self) -> None:
        self._inner.pause_writing()

    def resume_writing(self) -> None:
        self._inner.resume_writing()
