"""Transactions on their way into an external network.

A call is first tried with eth_call, so that a refusal costs no nonce. It is then signed, saved
and broadcast until a confirmed block has used its nonce. Receipts are never read: either the
mirror has the transaction by then, or the call is tried afresh, which gives the reason.
"""

import asyncio
import re
from dataclasses import dataclass

from fedjury.contracts import abi
from fedjury.contracts.client.eth_api import BlockSummary, broadcast, gas_price, try_call
from fedjury.contracts.client.rpc import MalformedError, Rpc, sign_transaction
from fedjury.contracts.ethereum import Transaction, keccak
from fedjury.contracts.mirror import Mirror
from fedjury.contracts.wire import to_hex
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.ledger import Call, Change, Invite, Join, RefusedError, Settle, Submit, Vote

MAX_IN_FLIGHT = 4
"""Besu's sequenced pool holds about this many for one sender."""
REBROADCAST_SECONDS = 2.0
MAX_ATTEMPTS = 3
_TOO_LARGE = re.compile(r"too large|oversized", re.IGNORECASE)
ALLOWANCE_GAS = 10**11
"""A newcomer gets the price of this much gas, or a tenth of the inviter's coins if that is less."""


@dataclass(eq=False)
class QueuedCall:
    call: Call
    data: bytes
    attempts: int = 0
    refused_since: int | None = None
    """The height at which the registry began to refuse the call."""
    abandoned: bool = False
    finished: bool = False
    refusal: RefusedError | None = None


@dataclass(eq=False)
class _Pending:
    sender: bytes
    transaction: Transaction
    raw: bytes
    item: QueuedCall | None = None
    """None for what an earlier process sent."""
    broadcast_at: float = float("-inf")
    rejection: str = ""


def _gas(item: QueuedCall) -> int:
    """Generous, as what a call costs depends on the calls that land before it."""
    call = item.call
    parts = len(call.roster) if isinstance(call, Submit) else 0
    parts += len(call.signatures) if isinstance(call, Settle) else 0
    return (800_000 + 40 * len(item.data) + 16_000 * parts) << 2 * item.attempts


def _changes_key(item: QueuedCall | None, sender: bytes) -> bool:
    call = item.call if item else None
    return isinstance(call, Join | Change) and call.profile.address != sender


class Outbox:
    def __init__(self, rpc: Rpc, mirror: Mirror) -> None:
        self._rpc = rpc
        self._mirror = mirror
        self._domain = mirror.domain
        self._queue: list[QueuedCall] = []
        self._in_flight: list[_Pending] = []
        self._confirmed_at = -1
        with mirror.reader.guarded():
            for (raw,) in mirror.reader.sql.execute("SELECT raw FROM pending ORDER BY nonce"):
                transaction, sender = Transaction.decode(raw, self._domain.chain_id)
                self._in_flight.append(_Pending(sender, transaction, raw))

    @property
    def busy(self) -> bool:
        return bool(self._queue or self._in_flight)

    @property
    def trouble(self) -> str:
        rejections = (pending.rejection for pending in self._in_flight if pending.rejection)
        return next((f"the ledger rejects a transaction: {text}" for text in rejections), "")

    def add(self, call: Call, data: bytes) -> QueuedCall:
        item = QueuedCall(call, data)
        self._queue.append(item)
        return item

    async def advance(self, signer: Signer, head: BlockSummary, confirmed: int) -> None:
        """Do what can be done, given a mirror that reaches block `confirmed`."""
        # What is queued behind a change of keys waits until its caller has set the new signer.
        changing = any(_changes_key(pending.item, pending.sender) for pending in self._in_flight)
        if confirmed != self._confirmed_at:
            for sender in {pending.sender for pending in self._in_flight}:
                await self._confirm(sender, head, confirmed)
            self._confirmed_at = confirmed
        for pending in list(self._in_flight):
            await self._broadcast(pending, signer, head)
        while self._queue and not changing:
            item = self._queue[0]
            if not (item.abandoned or await self._submit(item, signer, head, confirmed)):
                break
            self._queue.pop(0)
            if self._in_flight and self._in_flight[-1].item is item:
                changing = _changes_key(item, signer.address)
                await self._broadcast(self._in_flight[-1], signer, head)

    async def _nonce(self, sender: bytes, block: int) -> int:
        nonce = await self._rpc.number("eth_getTransactionCount", to_hex(sender), hex(block))
        if nonce >= 2**53:
            raise MalformedError("its answer is malformed")
        return nonce

    async def _confirm(self, sender: bytes, head: BlockSummary, confirmed: int) -> None:
        own = [pending for pending in self._in_flight if pending.sender == sender]
        used = await self._nonce(sender, confirmed)
        lowest = own[0].transaction.nonce
        # A reorganisation may have dropped a transaction that another process sent before these.
        nonce_gap = lowest > used and lowest > await self._nonce(sender, head.height)
        for pending in reversed(own):
            if not nonce_gap and pending.transaction.nonce >= used:
                continue
            await self._forget(pending)
            if (item := pending.item) is None:
                continue
            if self._mirror.has_transaction(keccak(pending.raw)):
                item.finished = True
            else:
                item.attempts += not nonce_gap
                self._queue.insert(0, item)

    async def _forget(self, pending: _Pending) -> None:
        query = "DELETE FROM pending WHERE sender = ? AND nonce = ?"
        await self._commit(query, pending.sender, pending.transaction.nonce)
        self._in_flight.remove(pending)

    async def _sign(self, signer: Signer, transaction: Transaction) -> bytes:
        raw = sign_transaction(transaction, signer, self._domain.chain_id)
        query = "INSERT OR REPLACE INTO pending VALUES (?, ?, ?)"
        await self._commit(query, signer.address, transaction.nonce, raw)
        return raw

    async def _commit(self, query: str, *values: object) -> None:
        await self._mirror.run(self._mirror.database.execute, query, *values)

    async def _broadcast(self, pending: _Pending, signer: Signer, head: BlockSummary) -> None:
        now = asyncio.get_running_loop().time()
        if now < pending.broadcast_at + REBROADCAST_SECONDS:
            return
        old = pending.transaction
        again = pending.broadcast_at > float("-inf")
        if again and old.nonce < await self._nonce(pending.sender, head.height):
            pending.broadcast_at, pending.rejection = now, ""  # mined, and waiting to be confirmed
            return
        if again and pending.sender == signer.address:
            quote = await gas_price(self._rpc, head)
            if quote > old.price:
                # Pools want a replacement to pay an eighth more. Coins being passed on pay for it.
                price = max(quote, old.price + old.price // 8 + 1)
                value = max(0, old.value - (price - old.price) * old.gas)
                new = old._replace(price=price, value=value)
                pending.raw, pending.transaction = await self._sign(signer, new), new
        pending.rejection = await broadcast(self._rpc, pending.raw)
        pending.broadcast_at = now
        if _TOO_LARGE.search(pending.rejection) and pending is self._in_flight[-1]:
            await self._forget(pending)  # no pool holds it, so the next call can have its nonce
            if pending.item:
                self._refuse(
                    pending.item, f"the network takes nothing so large: {pending.rejection}"
                )

    def _refuse(self, item: QueuedCall, reason: str) -> None:
        item.refusal = abi.refusal(item.call, reason)
        item.finished = True

    async def _submit(
        self, item: QueuedCall, signer: Signer, head: BlockSummary, confirmed: int
    ) -> bool:
        """Return whether the item can leave the queue."""
        sender = signer.address
        ahead = [pending for pending in self._in_flight if pending.sender == sender]
        if ahead and (
            len(ahead) >= MAX_IN_FLIGHT
            or _changes_key(item, sender)
            or any(other.transaction.data == item.data or other.rejection for other in ahead)
        ):
            return False
        query = {
            "from": to_hex(sender),
            "to": to_hex(self._domain.registry),
            "data": to_hex(item.data),
            "gas": head.gas_limit,
        }
        if reason := await try_call(self._rpc, query, head.number):
            if item.refused_since is None:
                item.refused_since = head.height
            if ahead:  # which may make it acceptable
                return False
            # The cause, perhaps this very call, must be in a block that the mirror has.
            if item.refused_since > confirmed and reason != await try_call(
                self._rpc, query, hex(confirmed)
            ):
                return False
            if await self._mirror.run(self._mirror.has_call, sender, item.call):
                item.finished = True
            else:
                self._refuse(item, reason)
        elif item.attempts >= MAX_ATTEMPTS:
            self._refuse(item, "it fails once mined; it has expired, or needs too much gas")
        else:
            item.refused_since = None
            transaction = await self._build(item, sender, head, ahead)
            raw = await self._sign(signer, transaction)
            self._in_flight.append(_Pending(sender, transaction, raw, item))
        return True

    async def _build(
        self, item: QueuedCall, sender: bytes, head: BlockSummary, ahead: list[_Pending]
    ) -> Transaction:
        mined = await self._nonce(sender, head.height)
        unmined = [other.transaction for other in ahead if other.transaction.nonce >= mined]
        nonce = max([mined, *(transaction.nonce + 1 for transaction in unmined)])
        price = await gas_price(self._rpc, head)
        gas = min(_gas(item), int(head.gas_limit, 16) * 9 // 10)
        value = 0
        if price:
            balance = await self._rpc.number("eth_getBalance", to_hex(sender), head.number)
            spare = balance - gas * price - sum(t.value + t.gas * t.price for t in unmined)
            if spare < 0:
                raise ConnectionError(f"{to_hex(sender)} cannot pay for gas; send it some coins")
            if _changes_key(item, sender):
                value = spare
            elif isinstance(item.call, Vote) and isinstance(item.call.motion, Invite):
                value = min(spare // 10, ALLOWANCE_GAS * price)
        return Transaction(nonce, price, gas, self._domain.registry, value, item.data)
