"""The channel from the command line to a running daemon.

It is a loopback port, opened by a secret that only those who can read the home can know.
"""

import asyncio
import hmac
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from typing import TypeVar, cast

from fedjury.node.admin.commands import Command
from fedjury.node.config.home import Home, load, save
from fedjury.node.runtime.diagnostics import explain
from fedjury.node.runtime.tasks import task_group
from fedjury.protocol.codec import Digest, Value, decode, digest, encode
from fedjury.protocol.errors import FedjuryError

T = TypeVar("T")

HANDSHAKE_SECONDS = 10
MAX_CONNECTIONS = 128


class NotRunningError(FedjuryError):
    pass


class _ControlFile(Value, frozen=True):
    port: int
    secret: Digest
    lock: int = 0
    """The inode of the home's lock. A copy of the home must not command the original's daemon."""


class _Result(Value, frozen=True):
    answer: bytes = b""
    error: str = ""


@asynccontextmanager
async def serving(
    home: Home, execute: Callable[[Command], Awaitable[object]]
) -> AsyncIterator[None]:
    """The caller holds the home's lock."""
    secret = os.urandom(32)

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError):
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                if not hmac.compare_digest(
                    await reader.readexactly(32), digest("operator", secret)
                ):
                    return
            writer.write(digest("daemon", secret))
            writer.write(encode(await carry_out(await reader.read())))
            await writer.drain()

    async def carry_out(request: bytes) -> _Result:
        try:
            return _Result(encode(await execute(decode(cast(type[Command], Command), request))))
        except (FedjuryError, OSError) as error:
            return _Result(error=explain(error))
        except Exception as error:
            logging.getLogger("fedjury").exception("a command met a fault in fedjury or a plug-in")
            return _Result(error=f"the daemon met {error!r}; its log has the traceback")

    def receive(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(connections) >= MAX_CONNECTIONS or not server.is_serving():
            writer.close()
            return
        connections.add(connection := owner.create_task(handle(reader, writer)))
        connection.add_done_callback(connections.discard)

    connections: set[asyncio.Task[None]] = set()
    async with task_group() as owner:
        server = await asyncio.start_server(receive, "127.0.0.1", 0)
        try:
            port, lock = server.sockets[0].getsockname()[1], home.lock_file.stat().st_ino
            save(home.control_file, _ControlFile(port, secret, lock))
            yield
        finally:
            home.control_file.unlink(missing_ok=True)
            server.close()
            for connection in connections:
                connection.cancel()


async def command(home: Home, request: Command, kind: type[T]) -> T:
    """Have the home's daemon carry out a command. Raises NotRunningError or FedjuryError."""
    stopped = NotRunningError(f"no daemon runs in {home.folder}; start it with `fedjury run`")
    try:
        control = load(home.control_file, _ControlFile)
        if control.lock and control.lock != home.lock_file.stat().st_ino:
            raise stopped
        reader, writer = await asyncio.open_connection("127.0.0.1", control.port)
    except (FileNotFoundError, ConnectionError):
        raise stopped from None
    with closing(writer):
        writer.write(digest("operator", control.secret))
        try:
            # After a crash, some other program may have come to listen on that port.
            async with asyncio.timeout(HANDSHAKE_SECONDS):
                if await reader.readexactly(32) != digest("daemon", control.secret):
                    raise stopped
        except (OSError, EOFError):
            raise stopped from None
        writer.write(encode(request))
        writer.write_eof()
        reply = await reader.read()
    if not reply:
        raise FedjuryError("the daemon stopped before it answered; its log says why")
    result = decode(_Result, reply)
    if result.error:
        raise FedjuryError(result.error)
    return decode(kind, result.answer)
