"""The back end for an embedded chain, whose host is trusted for nothing but being there.

The host seals a transaction or refuses it at once, so there is nothing pending to remember:
the next nonce is the number of this sender's calls in the mirror.

Only what the authority has sealed can stop this client. Every other bad answer is an outage,
because it may be the work of a member that relays requests.
"""

import asyncio

from fedjury.contracts import abi, history, wire
from fedjury.contracts.blocks import CALL_GAS, MAX_HEADER, Block, Header, Page, genesis, is_fork
from fedjury.contracts.client.backend import OUTAGES, Backend, backoff, describe
from fedjury.contracts.client.rpc import Rpc, sign_transaction
from fedjury.contracts.database import StorageError
from fedjury.contracts.ethereum import Transaction, keccak
from fedjury.contracts.history import FraudProof
from fedjury.contracts.mirror import Mirror
from fedjury.contracts.wire import RpcError, to_hex
from fedjury.protocol.codec import decode, encode
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import Call, HistoryError


def _fork_proof(first: Header, second: Header) -> FraudProof | None:
    fault = f"sealed two histories, which differ at block {first.number}"
    return FraudProof(fault, (first.encoded, second.encoded)) if is_fork(first, second) else None


class EmbeddedBackend(Backend):
    def __init__(self, rpc: Rpc, mirror: Mirror, signer: Signer) -> None:
        super().__init__(rpc, mirror, signer)
        self._head = history.own_head(mirror.reader, self.domain)
        self._sending = asyncio.Lock()
        self._synced = False
        self.proof: FraudProof | None = None
        if saved := mirror.reader.get("proof"):
            self.proof = decode(FraudProof, saved)
            self._report(self.proof)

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
        too_long = len(peer_head) > 2 * MAX_HEADER + 16
        if self.failure or self.proof or too_long or peer_head == self.head():
            return
        try:
            shown = [Header.decode(data) for data in decode(tuple[bytes, ...], peer_head)]
            for header in shown:
                header.sealer(self.domain)
        except InvalidError:
            return  # it proves nothing about the host
        proof = _fork_proof(*shown) if len(shown) == 2 else None
        try:
            for header in shown:
                proof = proof or self._fork_with_own(header)
        except StorageError as error:
            self.read_trouble = str(error)
        if proof:
            self.proof = proof
            self.mirror.run(self._halt, proof)

    def _fork_with_own(self, header: Header) -> FraudProof | None:
        own = self._head
        if own and header.number < own.number:
            own = history.own_header(self.mirror.reader, header.number, self.domain)
        return _fork_proof(own, header) if own else None

    def _halt(self, proof: FraudProof) -> None:
        """On the mirror's thread."""
        if self.failure and self.proof is not proof:
            return
        self.proof = proof
        try:
            self.mirror.database.put("proof", encode(proof))
        except StorageError as outage:
            self._report(proof, f"the proof is not saved: {outage}")
        else:
            self._report(proof)

    def _report(self, proof: FraudProof, unsaved: str = "") -> None:
        kept = unsaved or f"the signed proof is in {self.mirror.database.path or 'memory'}"
        self.fail(
            HistoryError(
                f"the ledger's host {proof.fault} ({kept}); tell the other members, and agree on "
                "`fedjury move`"
            )
        )

    async def catch_up(self) -> None:
        target = await self._pull(wait=False)
        while self.height < target:
            await self._pull(wait=False)
        self._synced = True

    async def step(self) -> None:
        if not self._synced:
            await self.catch_up()
            return
        loop = asyncio.get_running_loop()
        height, earliest = self.height, loop.time() + 0.05
        await self._pull(wait=True)
        if self.height == height:
            await asyncio.sleep(earliest - loop.time())  # a host that never waits gets no busy loop

    async def _pull(self, *, wait: bool) -> int:
        """Mirror one page, or give the host the blocks that it lacks. Return its height."""
        head = self._head
        head_header, asked = (head.encoded, head.number) if head else (b"", 0)
        signature = self.signer.sign(wire.head_digest(self.domain, head_header))
        try:
            answer = await self.rpc.data(
                "fedjury_blocks", to_hex(head_header), to_hex(signature), wait
            )
            page = await self.in_mirror(self._take, answer, head_header)
            if page.height > asked and self.height == asked:
                raise ConnectionError("its host withholds blocks")
            if page.height < asked:
                await self._restore(page.height)
        except OUTAGES:
            self._synced = False
            raise
        self.read_trouble = ""
        return page.height

    def _take(self, answer: bytes, head_header: bytes) -> Page:
        """On the mirror's thread."""
        try:
            if len(answer) > wire.MAX_MESSAGE // 2:
                raise InvalidError("it is too long")
            page = decode(Page, answer)
            if page.anchor not in (b"", head_header):
                anchor = Header.decode(page.anchor)
                anchor.sealer(self.domain)
                self._check_fork(anchor)
            for block in page.blocks:
                self._append(block)
        except InvalidError as error:
            raise ConnectionError(f"its host sent a block that is not valid: {error}") from None
        finally:
            self.notify()
        return page

    def _check_fork(self, header: Header) -> None:
        if proof := self._fork_with_own(header):
            self._halt(proof)
        self.check()

    def _append(self, block: Block) -> None:
        if self._head and block.header == self._head.encoded:
            return
        header, authority = history.verify_seal(block, self.domain)
        self._check_fork(header)
        if header.number != self.height + 1:
            return
        parent = self._head or genesis(authority)
        try:
            with self.mirror.writing():
                entries = history.derive_entries(
                    block, header, parent, authority, self.mirror.registry
                )
                self.mirror.append(entries)
                history.store_block(self.mirror.database, header.number, block)
            self._head = header
        except InvalidError as error:
            self.mirror.check()
            self._halt(FraudProof(f"sealed block {header.number} although {error}", block=block))
            self.check()

    async def _restore(self, height: int) -> None:
        while height < self.height:
            page = await self.in_mirror(
                history.page_after, self.mirror.database, height, self.height
            )
            reached = await self.rpc.ask(int, "fedjury_restore", to_hex(page))
            if reached <= height:
                raise ConnectionError("its host has lost blocks and does not take them back")
            height = reached

    async def send(self, call: Call, data: bytes) -> None:
        async with self._sending:
            try:
                for pause in backoff():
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
        if not self._synced:
            await self.catch_up()
        nonce = self.mirror.nonce(signer.address)
        transaction = Transaction(nonce, 0, CALL_GAS, self.domain.registry, 0, data)
        raw = sign_transaction(transaction, signer, self.domain.chain_id)
        try:
            await self.rpc.data("eth_sendRawTransaction", to_hex(raw))
        except RpcError as error:
            if error.code not in (wire.REVERTED, wire.WRONG_NONCE):
                raise
            await self.catch_up()
            if error.code == wire.WRONG_NONCE or signer.address != self.signer.address:
                return False
            if await self.in_mirror(self.mirror.has_call, signer.address, call):
                return True
            raise abi.refusal(call, abi.revert_reason(error.data)) from None
        sent = keccak(raw)
        await self.until(lambda: self.mirror.has_transaction(sent), timeout=0.5)
        if not self.mirror.has_transaction(sent):
            await self.catch_up()
        if not self.mirror.has_transaction(sent):
            raise ConnectionError("its host took a call and did not record it")
        return True
