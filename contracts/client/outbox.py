"""Transactions on their way into an external network.

A call is first tried with eth_call, so that a refusal costs no nonce. It is then signed, saved
and offered until a confirmed block has used its nonce. Receipts are never read: either the
mirror has the transaction by then, or the call is tried afresh, which gives the reason.
"""

import asyncio
import re
from dataclasses import dataclass

from fedjury.contracts import abi
from fedjury.contracts.client.fees import BlockSummary, broadcast, gas_price, try_call
from fedjury.contracts.client.rpc import Rpc
from fedjury.contracts.ethereum import Transaction, keccak
from fedjury.contracts.mirror import Mirror
from fedjury.contracts.wire import to_hex
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.ledger import Call, Change, Invite, Join, RefusedError, Settle, Submit, Vote

MAX_IN_FLIGHT = 4
"""Besu's sequenced pool holds about this many for one sender."""
OFFER_AGAIN = 2.0
MAX_ATTEMPTS = 3
_TOO_LARGE = re.compile(r"too large|oversized", re.IGNORECASE)
ALLOWANCE_GAS = 10**11
"""A newcomer gets the price of this much gas, or a tenth of the inviter's coins if that is less."""


@dataclass(eq=False)
class Item:
    call: Call
    data: bytes
    attempts: int = 0
    doubted_at: int | None = None
    """The height at which the registry began to refuse the call."""
    abandoned: bool = False
    finished: bool = False
    refusal: RefusedError | None = None


@dataclass(eq=False)
class _Flight:
    sender: bytes
    transaction: Transaction
    raw: bytes
    item: Item | None = None
    """None for what an earlier process sent."""
    offered: float = float("-inf")
    objection: str = ""


def _gas(item: Item) -> int:
    """Generous, as what a call costs depends on the calls that land before it."""
    call = item.call
    parts = len(call.roster) if isinstance(call, Submit) else 0
    parts += len(call.signatures) if isinstance(call, Settle) else 0
    return (800_000 + 40 * len(item.data) + 16_000 * parts) << 2 * item.attempts


def _hands_over(item: Item | None, sender: bytes) -> bool:
    call = item.call if item else None
    return isinstance(call, Join | Change) and call.profile.address != sender


class Outbox:
    def __init__(self, rpc: Rpc, mirror: Mirror) -> None:
        self._rpc = rpc
        self._mirror = mirror
        self._domain = mirror.domain
        self._queue: list[Item] = []
        self._flights: list[_Flight] = []
        self._landed_at = -1
        with mirror.database.guarded():
            for (raw,) in mirror.database.sql.execute("SELECT raw FROM pending ORDER BY nonce"):
                transaction, sender = Transaction.opened(raw, self._domain.chain_id)
                self._flights.append(_Flight(sender, transaction, raw))

    @property
    def busy(self) -> bool:
        return bool(self._queue or self._flights)

    @property
    def trouble(self) -> str:
        objections = (flight.objection for flight in self._flights if flight.objection)
        return next((f"the ledger rejects a transaction: {text}" for text in objections), "")

    def add(self, call: Call, data: bytes) -> Item:
        item = Item(call, data)
        self._queue.append(item)
        return item

    async def advance(self, signer: Signer, head: BlockSummary, confirmed: int) -> None:
        """Do what can be done, given a mirror that reaches block `confirmed`."""
        # What is queued behind a change of keys waits until its caller has set the new signer.
        changing = any(_hands_over(flight.item, flight.sender) for flight in self._flights)
        if confirmed != self._landed_at:
            for sender in {flight.sender for flight in self._flights}:
                await self._land(sender, head, confirmed)
            self._landed_at = confirmed
        for flight in list(self._flights):
            await self._offer(flight, signer, head)
        while self._queue and not changing:
            item = self._queue[0]
            if not (item.abandoned or await self._launch(item, signer, head, confirmed)):
                break
            self._queue.pop(0)
            if self._flights and self._flights[-1].item is item:
                changing = _hands_over(item, signer.address)
                await self._offer(self._flights[-1], signer, head)

    async def _nonce(self, sender: bytes, block: int) -> int:
        nonce = await self._rpc.number("eth_getTransactionCount", to_hex(sender), hex(block))
        if nonce >= 2**53:
            raise ConnectionError("its answer is malformed")
        return nonce

    async def _land(self, sender: bytes, head: BlockSummary, confirmed: int) -> None:
        flights = [flight for flight in self._flights if flight.sender == sender]
        used = await self._nonce(sender, confirmed)
        lowest = flights[0].transaction.nonce
        # A reorganisation may have dropped a transaction that another process sent before these.
        stranded = lowest > used and lowest > await self._nonce(sender, head.height)
        for flight in reversed(flights):
            if not stranded and flight.transaction.nonce >= used:
                continue
            self._forget(flight)
            if (item := flight.item) is None:
                continue
            if self._mirror.has_transaction(keccak(flight.raw)):
                item.finished = True
            else:
                item.attempts += not stranded
                self._queue.insert(0, item)

    def _forget(self, flight: _Flight) -> None:
        with self._mirror.database.writing() as sql:
            query = "DELETE FROM pending WHERE sender = ? AND nonce = ?"
            sql.execute(query, (flight.sender, flight.transaction.nonce))
        self._flights.remove(flight)

    def _sign(self, signer: Signer, transaction: Transaction) -> bytes:
        raw = transaction.signed(signer, self._domain.chain_id)
        with self._mirror.database.writing() as sql:
            query = "INSERT OR REPLACE INTO pending VALUES (?, ?, ?)"
            sql.execute(query, (signer.address, transaction.nonce, raw))
        return raw

    async def _offer(self, flight: _Flight, signer: Signer, head: BlockSummary) -> None:
        now = asyncio.get_running_loop().time()
        if now < flight.offered + OFFER_AGAIN:
            return
        old = flight.transaction
        again = flight.offered > float("-inf")
        if again and old.nonce < await self._nonce(flight.sender, head.height):
            flight.offered, flight.objection = now, ""  # mined, and waiting to be confirmed
            return
        if again and flight.sender == signer.address:
            quote = await gas_price(self._rpc, head)
            if quote > old.price:
                # Pools want a replacement to pay an eighth more. Coins being passed on pay for it.
                price = max(quote, old.price + old.price // 8 + 1)
                value = max(0, old.value - (price - old.price) * old.gas)
                new = old._replace(price=price, value=value)
                flight.raw, flight.transaction = self._sign(signer, new), new
        flight.objection = await broadcast(self._rpc, flight.raw)
        flight.offered = now
        if _TOO_LARGE.search(flight.objection) and flight is self._flights[-1]:
            self._forget(flight)  # no pool holds it, so the next call can have its nonce
            if flight.item:
                self._refuse(flight.item, f"the network takes nothing so large: {flight.objection}")

    def _refuse(self, item: Item, reason: str) -> None:
        item.refusal = abi.refusal(item.call, reason)
        item.finished = True

    async def _launch(self, item: Item, signer: Signer, head: BlockSummary, confirmed: int) -> bool:
        """Return whether the item can leave the queue."""
        sender = signer.address
        ahead = [flight for flight in self._flights if flight.sender == sender]
        if ahead and (
            len(ahead) >= MAX_IN_FLIGHT
            or _hands_over(item, sender)
            or any(f.transaction.data == item.data or f.objection for f in ahead)
        ):
            return False
        query = {
            "from": to_hex(sender),
            "to": to_hex(self._domain.registry),
            "data": to_hex(item.data),
            "gas": head.gas_limit,
        }
        if reason := await try_call(self._rpc, query, head.number):
            if item.doubted_at is None:
                item.doubted_at = head.height
            if ahead:  # which may make it acceptable
                return False
            # The cause, perhaps this very call, must be in a block that the mirror has.
            if item.doubted_at > confirmed and reason != await try_call(
                self._rpc, query, hex(confirmed)
            ):
                return False
            if self._mirror.has_call(sender, item.call):
                item.finished = True
            else:
                self._refuse(item, reason)
        elif item.attempts >= MAX_ATTEMPTS:
            self._refuse(item, "it fails once mined; it has expired, or needs too much gas")
        else:
            item.doubted_at = None
            transaction = await self._price(item, sender, head, ahead)
            self._flights.append(
                _Flight(sender, transaction, self._sign(signer, transaction), item)
            )
        return True

    async def _price(
        self, item: Item, sender: bytes, head: BlockSummary, ahead: list[_Flight]
    ) -> Transaction:
        mined = await self._nonce(sender, head.height)
        unmined = [f.transaction for f in ahead if f.transaction.nonce >= mined]
        nonce = max([mined, *(transaction.nonce + 1 for transaction in unmined)])
        price = await gas_price(self._rpc, head)
        gas = min(_gas(item), int(head.gas_limit, 16) * 9 // 10)
        value = 0
        if price:
            balance = await self._rpc.number("eth_getBalance", to_hex(sender), head.number)
            spare = balance - gas * price - sum(t.value + t.gas * t.price for t in unmined)
            if spare < 0:
                raise ConnectionError(f"{to_hex(sender)} cannot pay for gas; send it some coins")
            if _hands_over(item, sender):
                value = spare
            elif isinstance(item.call, Vote) and isinstance(item.call.motion, Invite):
                value = min(spare // 10, ALLOWANCE_GAS * price)
        return Transaction(nonce, price, gas, self._domain.registry, value, item.data)
