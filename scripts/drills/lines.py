"""A site's slow line to the world, as proxies on loopback, since not every kernel has netem."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress

from fedjury.node.config.endpoints import parse_endpoint
from fedjury.node.runtime.tasks import task_group

SEGMENT_BYTES = 2**12


class Line:
    """All of a site's connections share it. `rate` is in bytes a second, each way."""

    def __init__(self, rate: float, round_trip: float) -> None:
        self.rate, self._delay = rate, round_trip / 2
        self._free_at = {"up": 0.0, "down": 0.0}

    @asynccontextmanager
    async def proxy(self, at: str, site: str = "") -> AsyncIterator[None]:
        """Listen in front of the site's own port; or, with none, for the site's CONNECT."""
        tasks: set[asyncio.Task[None]] = set()

        def receive(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            tasks.add(task := owner.create_task(self._relay(reader, writer, site)))
            task.add_done_callback(tasks.discard)

        async with task_group() as owner:
            with closing(await asyncio.start_server(receive, *parse_endpoint(at))):
                yield
            for task in tasks:
                task.cancel()

    async def _relay(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, site: str
    ) -> None:
        with closing(writer), suppress(OSError, EOFError):
            target = site or (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
            far_reader, far_writer = await asyncio.open_connection(*parse_endpoint(target))
            if not site:
                writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
            there, back = ("down", "up") if site else ("up", "down")
            with closing(far_writer):
                await asyncio.gather(
                    self._pump(reader, far_writer, there), self._pump(far_reader, writer, back)
                )

    async def _pump(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, way: str
    ) -> None:
        def arrive(data: bytes) -> None:
            if not writer.is_closing():
                writer.write(data)

        loop = asyncio.get_running_loop()
        with suppress(OSError):
            while not writer.is_closing() and (data := await reader.read(SEGMENT_BYTES)):
                now = time.monotonic()
                self._free_at[way] = max(now, self._free_at[way]) + len(data) / self.rate
                await asyncio.sleep(self._free_at[way] - now)
                loop.call_later(self._delay, arrive, data)
                await writer.drain()
        loop.call_later(self._delay, writer.close)
