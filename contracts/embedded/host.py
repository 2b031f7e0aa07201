"""The embedded chain for asyncio: JSON-RPC in and out, with all work on one thread."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

import msgspec

from fedjury.contracts import wire
from fedjury.contracts.blocks import Header
from fedjury.contracts.database import StorageError
from fedjury.contracts.embedded.chain import Chain
from fedjury.contracts.embedded.methods import Methods
from fedjury.contracts.wire import RpcError, to_hex
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import FedjuryError

Run = Callable[[Callable[[], Any]], Awaitable[Any]]
Short = Annotated[str, msgspec.Meta(max_length=100)]

MAX_REQUESTS = 8192
MAX_REQUEST_BYTES = 64 * 2**20
"""Bounds on all the requests that are being answered at one time."""


class _Request(msgspec.Struct):
    method: Short
    id: Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)] | Short | None = None
    params: msgspec.Raw = msgspec.Raw(b"[]")


def _reply(request_id: object, **content: object) -> bytes:
    return msgspec.json.encode({"jsonrpc": "2.0", "id": request_id, **content})


def _failure(request_id: object, code: int, message: object, data: bytes = b"") -> bytes:
    error = {"code": code, "message": str(message)[:300]}
    return _reply(request_id, error=(error | {"data": to_hex(data)}) if data else error)


class EmbeddedChain:
    def __init__(self, methods: Methods, run: Run, sync_timeout: float) -> None:
        self.domain = methods.chain.domain
        self._methods = methods
        self._run = run
        self._sync_timeout = sync_timeout
        self._deadline = asyncio.get_running_loop().time() + sync_timeout
        self._head, self._may_be_behind = methods.chain.head, methods.may_be_behind
        """As the chain's thread last announced them."""
        self._changed = asyncio.Event()
        self._requests = 0
        self._request_bytes = 0
        self._closed = False

    @classmethod
    @asynccontextmanager
    async def open(
        cls,
        path: Path | None,
        authority: Signer,
        *,
        sync_timeout: float = 10.0,
        clock: Callable[[], float] = time.time,
        paused: Callable[[], str] = str,
    ) -> AsyncIterator[Self]:
        """Open or begin the chain at `path`, or one in memory.

        A reopened chain may be an old backup, so it seals nothing until every member has shown how
        far its own copy reaches. After `sync_timeout` seconds fewer may do: see `stop_waiting`.
        Nor does it seal while `paused` gives a reason.
        """
        with ThreadPoolExecutor(1, "ledger") as thread:
            run: Run = partial(asyncio.get_running_loop().run_in_executor, thread)
            methods = await run(lambda: Methods(Chain(path, authority), clock, paused))
            host = cls(methods, run, sync_timeout)
            try:
                yield host
            finally:
                host._closed = True
                host._changed.set()
                await run(methods.chain.database.close)

    @property
    def height(self) -> int:
        return self._head.number

    async def answer(self, request: bytes) -> bytes:
        """Answer any bytes. Call it concurrently: a request may wait for the next block."""
        if len(request) > wire.MAX_MESSAGE:
            return _failure(None, wire.INVALID_REQUEST, "the request is too long")
        if self._requests >= MAX_REQUESTS or self._request_bytes > MAX_REQUEST_BYTES:
            return _failure(None, wire.UNAVAILABLE, "its host is busy")
        self._requests += 1
        self._request_bytes += len(request)
        request_id = None
        try:
            parsed = msgspec.json.decode(request, type=_Request)
            request_id = parsed.id
            return _reply(request_id, result=await self._dispatch(parsed))
        except RpcError as error:
            return _failure(request_id, error.code, error, error.data)
        except StorageError as error:
            return _failure(request_id, wire.UNAVAILABLE, f"its host {error}")
        except FedjuryError as error:
            return _failure(request_id, wire.REJECTED, error)
        except (ValueError, RecursionError, msgspec.DecodeError) as error:
            return _failure(request_id, wire.INVALID_REQUEST, error)
        finally:
            self._requests -= 1
            self._request_bytes -= len(request)

    async def dump(self) -> bytes:
        """Every header, transaction, log and storage slot."""
        return bytes(await self._work(self._methods.chain.dump))

    async def _dispatch(self, request: _Request) -> object:
        if request.method not in self._methods.table:
            raise RpcError(wire.UNKNOWN_METHOD, "this chain does not have that method")
        method, shape = self._methods.table[request.method]
        params = msgspec.json.decode(request.params, type=shape)
        if request.method == "eth_sendRawTransaction" and self._methods.may_be_behind:
            await self._await_members()
        if request.method == "fedjury_blocks":
            return await self._blocks(*params)
        return await self._work(method, *params)

    async def _blocks(self, header: str, signature: str, wait: bool) -> object:
        ask = partial(self._work, self._methods.blocks, header, signature)
        head = self._head
        # Most polls show this very head, and so tell the chain's thread nothing.
        is_idle = wait and not self._may_be_behind and header == to_hex(head.encoded)
        if not is_idle and (page := await ask(wait)) is not None:
            return page
        deadline = asyncio.get_running_loop().time() + wire.LONG_POLL
        await self._until(lambda: self._head is not head, deadline)
        return await ask(False)

    async def _await_members(self) -> None:
        """Blocks that are restored meanwhile move the deadline."""
        waited_until = None
        while waited_until != self._deadline:
            waited_until = self._deadline
            await self._until(lambda: not self._may_be_behind, waited_until)
        await self._work(self._methods.stop_waiting)

    async def _work(self, function: Callable[..., Any], *arguments: object) -> Any:
        if self._closed:
            raise RpcError(wire.UNAVAILABLE, "its host is stopping")
        loop = asyncio.get_running_loop()

        def work() -> Any:
            before = (self._methods.chain.head, self._methods.may_be_behind)
            try:
                return function(*arguments)
            finally:
                # Announced from here, because the request may have been cancelled meanwhile.
                after = (self._methods.chain.head, self._methods.may_be_behind)
                if after != before:
                    loop.call_soon_threadsafe(self._notify, *after)

        return await self._run(work)

    def _notify(self, head: Header, may_be_behind: bool) -> None:
        if may_be_behind:  # blocks have been restored, so the wait for the members begins again
            self._deadline = asyncio.get_running_loop().time() + self._sync_timeout
        self._head, self._may_be_behind = head, may_be_behind
        self._changed.set()
        self._changed = asyncio.Event()

    async def _until(self, reached: Callable[[], bool], deadline: float) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                while not reached() and not self._closed:
                    await self._changed.wait()
