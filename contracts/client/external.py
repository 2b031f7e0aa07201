"""The back end for an external PoA network: confirmed logs in, pipelined transactions out."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from itertools import groupby, zip_longest

import msgspec
from msgspec.structs import replace

from fedjury.contracts import abi
from fedjury.contracts.client.backend import OUTAGES, Backend, describe
from fedjury.contracts.client.eth_api import BlockSummary, block_at
from fedjury.contracts.client.outbox import Outbox
from fedjury.contracts.client.rpc import MalformedError, Rpc, TooLongError
from fedjury.contracts.ethereum import Log
from fedjury.contracts.mirror import Mirror
from fedjury.contracts.wire import UNKNOWN_METHOD, Hash, Quantity, RpcError, from_hex, to_hex
from fedjury.protocol.codec import Value, decode, encode
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.ledger import Call, Entry, HistoryError, Inherit
from fedjury.protocol.registry import by_call

POLL = 0.25
MAX_SPAN = 2000
"""Blocks in one log query; @ethereumjs/client allows 2,500 and Besu 5,000."""
CLIQUE_CONFIRMATIONS = 2
STALL = 30.0
REORG_BLOCKS = 8
REORG_SECONDS = 60.0
"""How long entries that a reorganisation has dropped may take to be mined again."""
MALFORMED_SECONDS = 300.0
"""How long one malformed answer may repeat. A proxy's maintenance page should pass sooner."""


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


class ExternalBackend(Backend):
    def __init__(self, rpc: Rpc, mirror: Mirror, signer: Signer, confirmations: int | None) -> None:
        super().__init__(rpc, mirror, signer)
        self._confirmations = confirmations
        self._cursor: _Cursor | None = None
        self._first_block: int | None = None
        self._seen: BlockSummary | None = None
        self._seen_at = 0.0
        self._reorganised_at: float | None = None
        self._malformed = ("", 0.0)
        """The fault of every attempt since a time."""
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
            self._malformed = ("", 0.0)
        except OUTAGES as outage:
            self.write_trouble = self.tolerate(outage)
        self.notify()
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL):
                await self._wanted.wait()

    def tolerate(self, outage: Exception) -> str:
        if isinstance(outage, RpcError) and outage.code == UNKNOWN_METHOD:
            raise FedjuryError(
                f"the ledger's endpoint lacks a method ({outage}); turn on its eth API"
            )
        fault = str(outage) if isinstance(outage, MalformedError) else ""
        if not fault or fault != self._malformed[0]:
            self._malformed = (fault, self._loop.time())
        elif self._loop.time() > self._malformed[1] + MALFORMED_SECONDS:
            raise FedjuryError(f"the ledger keeps failing in one way: {fault}; check its URL")
        return describe(outage)

    def _stall(self) -> str:
        if self._outbox.busy and self._loop.time() > self._seen_at + STALL:
            return "the ledger makes no blocks; check its validators"
        return ""

    async def catch_up(self) -> None:
        async with self._reading:
            # Read behind any write that a cancelled catch-up has left on the mirror's thread.
            saved = await self.in_mirror(self.mirror.database.get, "cursor")
            self._cursor = decode(_Cursor, saved) if saved else None
            try:
                if self._first_block is None:
                    self._first_block = await self._check_chain()
                head = await block_at(self.rpc, "latest")
                if head != self._seen:
                    await self._mirror_up_to(head, self._first_block)
                    self._seen, self._seen_at = head, self._loop.time()
            except InvalidError as error:
                raise MalformedError(f"it sent what the registry cannot have: {error}") from None
            except ConnectionError:
                self._first_block = None  # another chain may answer at this URL next
                raise

    async def loading_entries(self) -> list[Entry]:
        """A successor's confirmed calls, as far as the last that loads it. Nothing is mirrored."""
        found: list[Entry] = []
        first_block = await self._check_chain()
        target = await self._confirmed(await block_at(self.rpc, "latest"))
        async for entries, _ in self._pages(first_block, target):
            for entry in entries:
                found.append(entry)
                if not isinstance(entry.event, Inherit) or entry.event.last:
                    return found
        return found

    async def _check_chain(self) -> int:
        """Check that this is the federation's chain, and return the registry's first block."""
        chain_id = await self.rpc.number("eth_chainId")
        if chain_id != self.domain.chain_id:
            raise FedjuryError(
                f"the ledger is chain {chain_id}, not {self.domain.chain_id}; check its URL"
            )
        try:
            version, first_block = await self._view("format"), await self._view("born")
        except InvalidError:
            if self._cursor and (await block_at(self.rpc, "latest")).height >= self._cursor.number:
                raise HistoryError("the ledger has lost the registry; check its URL") from None
            raise ConnectionError("it has no registry yet; wait until it has caught up") from None
        if version > abi.REGISTRY_FORMAT:
            raise FedjuryError("the registry is from a newer fedjury; upgrade this site")
        return first_block

    async def _view(self, name: str) -> int:
        query = {"to": to_hex(self.domain.registry), "data": to_hex(abi.encode_query(name))}
        return int(abi.decode_answer(name, await self.rpc.data("eth_call", query, "latest"))[0])

    async def _confirmed(self, head: BlockSummary) -> int:
        if self._confirmations is None:
            final = head.is_final or await self._is_anvil()
            self._confirmations = 0 if final else CLIQUE_CONFIRMATIONS
        return head.height - self._confirmations

    async def _mirror_up_to(self, head: BlockSummary, first_block: int) -> None:
        target = await self._confirmed(head)
        if self._cursor and target < self._cursor.number:
            if head.height < self._cursor.number:
                raise ConnectionError(f"it is behind this site's copy, at block {head.height}")
            return
        if not await self._cursor_is_canonical():
            first_block = self._first_block = await self._check_chain()
            await self._reconcile(first_block, target)
        self._reorganised_at = None
        async for entries, cursor in self._pages(
            self._cursor.number + 1 if self._cursor else first_block, target
        ):
            if not await self._cursor_is_canonical():
                raise ConnectionError("it is reorganising")
            await self.in_mirror(self._store, entries, cursor)

    def _store(self, entries: list[Entry], cursor: _Cursor | None, afresh: bool = False) -> None:
        """On the mirror's thread."""
        with self.mirror.writing(afresh=afresh):
            for group in by_call(entries):
                self.mirror.append(group)
            self.mirror.database.put("cursor", encode(cursor) if cursor else b"")
        self._cursor = cursor
        self.notify()

    async def _is_anvil(self) -> bool:
        """It is a single node, which by default makes no block to confirm the last one."""
        with suppress(RpcError):
            return (await self.rpc.ask(str, "web3_clientVersion")).startswith("anvil")
        return False

    async def _cursor_is_canonical(self) -> bool:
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

    def _may_be_mined_again(self, target: int) -> bool:
        now = self._loop.time()
        self._reorganised_at = self._reorganised_at or now
        blocks = target - (self._cursor.number if self._cursor else 0)
        return blocks < REORG_BLOCKS and now < self._reorganised_at + REORG_SECONDS

    async def _reconcile(self, first_block: int, target: int) -> None:
        """After a reorganisation, go on only if all that was mirrored has come back, in order."""
        kept = self.mirror.entries(self.mirror.inherited)
        found: list[Entry] = []
        own: list[Entry] = []
        reached = None
        async for entries, cursor in self._pages(first_block, target):
            found += entries
            own += (entry for entry in entries if not isinstance(entry.event, Inherit))
            reached = cursor
            if len(own) > len(kept):
                break
        for entry, now in zip_longest(kept, own[: len(kept)]):
            if now is None and self._may_be_mined_again(target):
                raise ConnectionError(f"a reorganisation has dropped block {entry.block}'s entries")
            if now is None or replace(now, block=entry.block, time=entry.time) != entry:
                raise HistoryError(
                    f"the ledger was reorganised and no longer has what block {entry.block} held; "
                    "restore the network's earlier chain and raise this site's confirmations, "
                    "or agree on `fedjury move`"
                )
        await self.in_mirror(partial(self._store, found, reached, afresh=True))
