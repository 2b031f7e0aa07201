"""The channel from the command line to a running daemon.

It is a loopback port, opened by a secret that only those who can read the home can know.
"""

import asyncio
import hmac
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, closing, suppress
from typing import TypeVar, cast

from fedjury.node.home import Home, load, save
from fedjury.node.journal import explain
from fedjury.node.operator.commands import Command
from fedjury.protocol.codec import Digest, Value, decode, digest, encode
from fedjury.protocol.errors import FedjuryError

T = TypeVar("T")

GREETING_SECONDS = 10


class NotRunningError(FedjuryError):
    pass


class _Door(Value, frozen=True):
    port: int
    secret: Digest


class _Result(Value, frozen=True):
    answer: bytes = b""
    error: str = ""


@asynccontextmanager
async def serving(
    home: Home, execute: Callable[[Command], Awaitable[object]]
) -> AsyncIterator[None]:
    secret = os.urandom(32)

    async def attend(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError, EOFError):
            async with asyncio.timeout(GREETING_SECONDS):
                if not hmac.compare_digest(await reader.readexactly(32), secret):
                    return
            writer.write(digest("daemon", secret))
            try:
                command = decode(cast(type[Command], Command), await reader.read())
                result = _Result(encode(await execute(command)))
            except (FedjuryError, OSError) as error:
                result = _Result(error=explain(error))
            writer.write(encode(result))
            await writer.drain()

    server = await asyncio.start_server(attend, "127.0.0.1", 0)
    try:
        save(home.control_file, _Door(server.sockets[0].getsockname()[1], secret))
        yield
    finally:
        home.control_file.unlink(missing_ok=True)
        server.close()


async def command(home: Home, request: Command, kind: type[T]) -> T:
    """Have the home's daemon carry out a command. Raises NotRunningError or FedjuryError."""
    stopped = NotRunningError(f"no daemon runs in {home.folder}; start it with `fedjury run`")
    try:
        door = load(home.control_file, _Door)
        reader, writer = await asyncio.open_connection("127.0.0.1", door.port)
    except (FileNotFoundError, ConnectionError):
        raise stopped from None
    with closing(writer):
        writer.write(door.secret)
        try:
            # After a crash, some other program may have come to listen on that port.
            async with asyncio.timeout(GREETING_SECONDS):
                if await reader.readexactly(32) != digest("daemon", door.secret):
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
