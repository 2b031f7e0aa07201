"""The way to an embedded chain, whose host is trusted for nothing but being there.

The host seals a transaction or refuses it at once, so there is nothing pending to remember:
the next nonce is the number of this sender's calls in the mirror.
"""

import asyncio

from fedjury.contracts import abi
from fedjury.contracts.blocks import CALL_GAS, MAX_HEADER, Block, Header, Page, genesis
from fedjury.contracts.client.route import OUTAGES, Route, describe, pauses
from fedjury.contracts.client.rpc import Rpc
from fedjury.contracts.database import StorageError
from fedjury.contracts.ethereum import Transaction, keccak
from fedjury.contracts.history import (
    authentic,
    derive,
    last_header,
    page_after,
    store_block,
    stored_header,
)
from fedjury.contracts.mirror import Mirror
from fedjury.contracts.wire import (
    MAX_MESSAGE,
    REVERTED,
    WRONG_NONCE,
    RpcError,
    holding_digest,
    to_hex,
)
from fedjury.protocol.codec import Value, decode, encode
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import Call, HistoryError


class Proof(Value, frozen=True):
    """What the authority sealed and should not have."""

    fault: str
    headers: tuple[bytes, ...] = ()
    """Two for one height, or a header and the other parent that it names."""
    block: Block | None = None


class HostedRoute(Route):
    def __init__(self, rpc: Rpc, mirror: Mirror, signer: Signer) -> None:
        super().__init__(rpc, mirror, signer)
        self._head = last_header(mirror.database)
        self._turn = asyncio.Lock()
        self._in_step = False
        self.proof: Proof | None = None
        if saved := mirror.database.fact("proof"):
            self._halt(decode(Proof, saved))

    @property
    def height(self) -> int:
        return self._head.number if self._head else 0

    def head(self) -> bytes:
        """This copy's last header; after a fork, the two that prove it, so that peers halt too."""
        if self.proof and self.proof.headers:
            return encode(self.proof.headers)
        return encode([self._head.encoded]) if self._head else b""

    def compare(self, peer_head: bytes) -> None:
        """A peer that is ahead cannot be checked from here, but it checks this copy's head."""
        if self.failure or len(peer_head) > 2 * MAX_HEADER + 16 or peer_head == self.head():
            return
        try:
            shown = [Header.decode(data) for data in decode(tuple[bytes, ...], peer_head)]
            for header in shown:
                header.sealer(self.domain)
        except InvalidError:
            return  # it proves nothing about the host
        if len(shown) == 2:
            self._contrast(*shown)
        try:
            for header in shown:
                self._contrast_with_own(header)
        except StorageError as error:
            self.read_trouble = str(error)

    def _contrast_with_own(self, header: Header) -> None:
        if own := stored_header(self.mirror.database, header.number):
            self._contrast(Header.decode(own), header)
        elif self._head:
            self._contrast(self._head, header)

    def _contrast(self, first: Header, second: Header) -> None:
        twins = first.number == second.number and first != second
        if twins or (second.number == first.number + 1 and second.parent != first.hash):
            fault = f"sealed two histories, which differ at block {first.number}"
            self._halt(Proof(fault, (first.encoded, second.encoded)))

    def _halt(self, proof: Proof) -> None:
        if self.proof:
            return
        self.proof = proof
        try:
            self.mirror.database.note("proof", encode(proof))
            kept = f"the signed proof is in {self.mirror.database.path or 'memory'}"
        except StorageError as outage:
            kept = f"the proof is not saved: {outage}"
        self.fail(
            HistoryError(
                f"the ledger's host {proof.fault} ({kept}); tell the other members, and found a "
                "new federation on a ledger that they trust"
            )
        )

    async def catch_up(self) -> None:
        target = await self._pull(wait=False)
        while self.height < target:
            await self._pull(wait=False)
        self._in_step = True

    async def step(self) -> None:
        if not self._in_step:
            await self.catch_up()
            return
        loop = asyncio.get_running_loop()
        height, earliest = self.height, loop.time() + 0.05
        await self._pull(wait=True)
        if self.height == height:
            await asyncio.sleep(earliest - loop.time())  # a host that never waits gets no busy loop

    async def _pull(self, *, wait: bool) -> int:
        """Mirror one page, or give the host the blocks that it lacks. Return its height."""
        held, asked = self._head.encoded if self._head else b"", self.height
        signature = self.signer.sign(holding_digest(self.domain, held))
        try:
            answer = await self.rpc.data("fedjury_blocks", to_hex(held), to_hex(signature), wait)
            page = self._take(answer, held)
            if page.height > asked and self.height == asked:
                raise ConnectionError("its host withholds blocks")
            if page.height < asked:
                await self._restore(page.height)
        except OUTAGES:
            self._in_step = False
            raise
        self.read_trouble = ""
        return page.height

    def _take(self, answer: bytes, held: bytes) -> Page:
        try:
            if len(answer) > MAX_MESSAGE // 2:
                raise InvalidError("it is too long")
            page = decode(Page, answer)
            if page.anchor not in (b"", held):
                anchor = Header.decode(page.anchor)
                anchor.sealer(self.domain)
                self._contrast_with_own(anchor)
            for block in page.blocks:
                self._append(block)
        except InvalidError as error:
            raise ConnectionError(f"its host sent a block that is not valid: {error}") from None
        self.check()
        return page

    def _append(self, block: Block) -> None:
        if self._head and block.header == self._head.encoded:
            return
        header, authority = authentic(block, self.domain)
        self._contrast_with_own(header)
        self.check()
        if header.number != self.height + 1:
            return
        parent = self._head or genesis(authority)
        try:
            with self.appending():
                entries = derive(block, header, parent, authority, self.mirror.registry)
                self.mirror.append(entries)
                store_block(self.mirror.database, header.number, block)
            self._head = header
        except InvalidError as error:
            self._halt(Proof(f"sealed block {header.number} although {error}", block=block))
            self.check()

    async def _restore(self, height: int) -> None:
        while height < self.height:
            page = page_after(self.mirror.database, height, self.height)
            reached = await self.rpc.ask(int, "fedjury_restore", to_hex(page))
            if reached <= height:
                raise ConnectionError("its host has lost blocks and does not take them back")
            height = reached

    async def send(self, call: Call, data: bytes) -> None:
        async with self._turn:
            try:
                for pause in pauses():
                    self.check()
                    try:
                        if await self._attempt(self.signer, call, data):
                            return
                    except OUTAGES as outage:
                        self.write_trouble = describe(outage)
                    await asyncio.sleep(pause)
            finally:
                self.write_trouble = ""

    async def _attempt(self, signer: Signer, call: Call, data: bytes) -> bool:
        if not self._in_step:
            await self.catch_up()
        nonce = self.mirror.registry.nonces.get(signer.address, 0)
        transaction = Transaction(nonce, 0, CALL_GAS, self.domain.registry, 0, data)
        raw = transaction.signed(signer, self.domain.chain_id)
        try:
            await self.rpc.data("eth_sendRawTransaction", to_hex(raw))
        except RpcError as error:
            if error.code not in (REVERTED, WRONG_NONCE):
                raise
            await self.catch_up()
            if error.code == WRONG_NONCE or signer.address != self.signer.address:
                return False
            if self.mirror.has_call(signer.address, call):
                return True
            raise abi.refusal(call, abi.revert_reason(error.data)) from None
        sealed = keccak(raw)
        await self.until(lambda: self.mirror.has_transaction(sealed), timeout=0.5)
        if not self.mirror.has_transaction(sealed):
            await self.catch_up()
        if not self.mirror.has_transaction(sealed):
            raise ConnectionError("its host took a call and did not record it")
        return True
