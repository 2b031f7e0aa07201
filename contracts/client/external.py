"""The way to an external PoA network: confirmed logs in, pipelined transactions out."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from itertools import groupby, zip_longest

import msgspec
from msgspec.structs import replace

from fedjury.contracts import abi
from fedjury.contracts.client.fees import BlockSummary, block_at
from fedjury.contracts.client.outbox import Outbox
from fedjury.contracts.client.route import OUTAGES, Route, describe
from fedjury.contracts.client.rpc import Rpc, TooLongError
from fedjury.contracts.ethereum import Log
from fedjury.contracts.mirror import Mirror
from fedjury.contracts.wire import Hash, Quantity, RpcError, from_hex, to_hex
from fedjury.protocol.codec import Value, decode, encode
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.ledger import Call, Entry, HistoryError
from fedjury.protocol.registry import by_call

POLL = 0.25
MAX_SPAN = 2000
"""Blocks in one log query; @ethereumjs/client allows 2,500 and Besu 5,000."""
CLIQUE_CONFIRMATIONS = 2
STALL = 30.0
RETURN_BLOCKS = 8
RETURN_SECONDS = 60.0
"""How long entries that a reorganisation has dropped may take to be mined again."""


class _Log(msgspec.Struct, rename="camel"):
    address: str
    topics: tuple[Hash]
    data: str
    block_number: Quantity
    transaction_hash: Hash


class _Cursor(Value, frozen=True):
    """The last block that has been mirrored."""

    number: int
    hash: str


class ExternalRoute(Route):
    def __init__(self, rpc: Rpc, mirror: Mirror, signer: Signer, confirmations: int | None) -> None:
        super().__init__(rpc, mirror, signer)
        self._confirmations = confirmations
        saved = mirror.database.fact("cursor")
        self._cursor = decode(_Cursor, saved) if saved else None
        self._born: int | None = None
        self._seen: BlockSummary | None = None
        self._seen_at = 0.0
        self._reorganised_at: float | None = None
        self._span = MAX_SPAN
        self._reading = asyncio.Lock()
        self._wanted = asyncio.Event()
        self._outbox = Outbox(rpc, mirror)

    async def send(self, call: Call, data: bytes) -> None:
        self.check()
        item = self._outbox.add(call, data)
        self._wanted.set()
        try:
            await self.until(lambda: item.finished)
        finally:
            item.abandoned = True
        if item.refusal:
            raise item.refusal

    async def step(self) -> None:
        self._wanted.clear()
        await self.catch_up()
        self.read_trouble = ""
        try:
            if self._seen and self._cursor:
                await self._outbox.advance(self.signer, self._seen, self._cursor.number)
            self.write_trouble = self._outbox.trouble or self._stall()
        except OUTAGES as outage:
            self.write_trouble = describe(outage)
        self.announce()
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL):
                await self._wanted.wait()

    def _stall(self) -> str:
        if self._outbox.busy and asyncio.get_running_loop().time() > self._seen_at + STALL:
            return "the ledger makes no blocks; check its validators"
        return ""

    async def catch_up(self) -> None:
        async with self._reading:
            try:
                if self._born is None:
                    self._born = await self._introduce()
                head = await block_at(self.rpc, "latest")
                if head != self._seen:
                    await self._mirror_up_to(head, self._born)
                    self._seen, self._seen_at = head, asyncio.get_running_loop().time()
            except InvalidError as error:
                raise ConnectionError(f"it sent what the registry cannot have: {error}") from None
            except ConnectionError:
                self._born = None  # another chain may answer at this URL next
                raise

    async def _introduce(self) -> int:
        """Check that this is the federation's chain, and return the registry's first block."""
        chain_id = await self.rpc.number("eth_chainId")
        if chain_id != self.domain.chain_id:
            raise ConnectionError(
                f"it is chain {chain_id}, not {self.domain.chain_id}; check its URL"
            )
        try:
            version, born = await self._view("format"), await self._view("born")
        except InvalidError:
            if self._cursor and (await block_at(self.rpc, "latest")).height >= self._cursor.number:
                raise HistoryError("the ledger has lost the registry; check its URL") from None
            raise ConnectionError("it has no registry yet; wait until it has caught up") from None
        if version > abi.REGISTRY_FORMAT:
            raise FedjuryError("the registry is from a newer fedjury; upgrade this site")
        return born

    async def _view(self, name: str) -> int:
        query = {"to": to_hex(self.domain.registry), "data": to_hex(abi.encode_query(name))}
        return int(abi.decode_answer(name, await self.rpc.data("eth_call", query, "latest"))[0])

    async def _mirror_up_to(self, head: BlockSummary, born: int) -> None:
        if self._confirmations is None:
            final = head.is_final or await self._is_anvil()
            self._confirmations = 0 if final else CLIQUE_CONFIRMATIONS
        target = head.height - self._confirmations
        if self._cursor and target < self._cursor.number:
            if head.height < self._cursor.number:
                raise ConnectionError(f"it is behind this site's copy, at block {head.height}")
            return
        if not await self._cursor_holds():
            born = self._born = await self._introduce()
            await self._reconcile(born, target)
        self._reorganised_at = None
        async for entries, cursor in self._pages(
            self._cursor.number + 1 if self._cursor else born, target
        ):
            if not await self._cursor_holds():
                raise ConnectionError("it is reorganising")
            with self.appending():
                for group in by_call(entries):
                    self.mirror.append(group)
                self.mirror.database.note("cursor", encode(cursor))
            self._cursor = cursor

    async def _is_anvil(self) -> bool:
        """It is a single node, which by default makes no block to confirm the last one."""
        with suppress(RpcError):
            return (await self.rpc.ask(str, "web3_clientVersion")).startswith("anvil")
        return False

    async def _cursor_holds(self) -> bool:
        cursor = self._cursor
        return cursor is None or (await block_at(self.rpc, cursor.number)).hash == cursor.hash

    async def _pages(self, first: int, last: int) -> AsyncIterator[tuple[list[Entry], _Cursor]]:
        while first <= last:
            end = min(last, first + self._span - 1)
            anchor = await block_at(self.rpc, end)
            registry = to_hex(self.domain.registry)
            wanted = {"address": registry, "fromBlock": hex(first), "toBlock": hex(end)}
            try:
                logs = await self.rpc.ask(list[_Log], "eth_getLogs", wanted)
            except (RpcError, TooLongError):
                if end == first:
                    raise
                self._span = (end - first + 1) // 2
                continue
            self._span = min(MAX_SPAN, self._span + self._span // 8 + 1)
            if await block_at(self.rpc, end) != anchor:
                raise ConnectionError("it is reorganising")
            yield self._decode(logs, first, end), _Cursor(end, anchor.hash)
            first = end + 1

    def _decode(self, logs: list[_Log], first: int, last: int) -> list[Entry]:
        entries: list[Entry] = []
        for (number, transaction), group in groupby(
            logs, lambda log: (int(log.block_number, 16), log.transaction_hash)
        ):
            listed = list(group)
            registry = to_hex(self.domain.registry)
            if not first <= number <= last or any(
                log.address.lower() != registry for log in listed
            ):
                raise InvalidError("a log is out of place")
            try:
                content = [Log(from_hex(log.topics[0]), from_hex(log.data)) for log in listed]
            except ValueError:
                raise InvalidError("a log is malformed") from None
            entries += abi.decode_logs(content, number, from_hex(transaction))
            first = number
        return entries

    def _may_return(self, target: int) -> bool:
        now = asyncio.get_running_loop().time()
        self._reorganised_at = self._reorganised_at or now
        blocks = target - (self._cursor.number if self._cursor else 0)
        return blocks < RETURN_BLOCKS and now < self._reorganised_at + RETURN_SECONDS

    async def _reconcile(self, born: int, target: int) -> None:
        """After a reorganisation, go on only if all that was mirrored has come back, in order."""
        kept = self.mirror.entries()
        found: list[Entry] = []
        reached = None
        async for entries, cursor in self._pages(born, target):
            found += entries
            reached = cursor
            if len(found) > len(kept):
                break
        for entry, now in zip_longest(kept, found[: len(kept)]):
            if now is None and self._may_return(target):
                raise ConnectionError(f"a reorganisation has dropped block {entry.block}'s entries")
            if now is None or replace(now, block=entry.block, time=entry.time) != entry:
                raise HistoryError(
                    f"the ledger was reorganised and no longer has what block {entry.block} held; "
                    "restore the network's earlier chain, and raise this site's confirmations"
                )
        with self.appending():
            self.mirror.clear()
            for group in by_call(found):
                self.mirror.append(group)
            self.mirror.database.note("cursor", encode(reached) if reached else b"")
        self._cursor = reached
