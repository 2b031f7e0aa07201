"""Transactions on their way into an external network.

A call is first tried with eth_call, so that a refusal costs no nonce. It is then signed, saved
and offered until a confirmed block has used its nonce. Receipts are never read: either the
mirror has the transaction by then, or the call is tried afresh, which gives the reason.
"""

import asyncio
from dataclasses import dataclass

from fedjury.contracts import abi
from fedjury.contracts.client.route import OUTAGES
from fedjury.contracts.client.rpc import Rpc
from fedjury.contracts.client.terms import BlockSummary, broadcast, gas_price
from fedjury.contracts.ethereum import Transaction, keccak
from fedjury.contracts.mirror import Mirror
from fedjury.contracts.wire import RpcError, to_hex
from fedjury.protocol.keys import Signer
from fedjury.protocol.ledger import Call, Change, Invite, Join, RefusedError, Settle, Submit, Vote

MAX_IN_FLIGHT = 4
"""Besu's sequenced pool holds about this many for one sender."""
OFFER_AGAIN = 2.0
MAX_ATTEMPTS = 6
ALLOWANCE_GAS = 10**11
"""A newcomer gets the price of this much gas, or a tenth of the inviter's coins if that is less."""


@dataclass(eq=False)
class Item:
    signer: Signer
    call: Call
    data: bytes
    attempts: int = 0
    doubted_at: int | None = None
    """The height at which the registry last refused the call."""
    reason: str = ""
    abandoned: bool = False
    finished: bool = False
    refusal: RefusedError | None = None


@dataclass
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
    return (800_000 + 40 * len(item.data) + 16_000 * parts) << item.attempts


def _hands_over(item: Item) -> bool:
    call = item.call
    return isinstance(call, Join | Change) and call.profile.address != item.signer.address


class Outbox:
    def __init__(self, rpc: Rpc, mirror: Mirror, signer: Signer) -> None:
        self._rpc = rpc
        self._mirror = mirror
        self._domain = mirror.domain
        self._queue: list[Item] = []
        self._flights: list[_Flight] = []
        self._signers = {signer.address: signer}
        self._landed_at = -1
        with mirror.database.guarded():
            for (raw,) in mirror.database.sql.execute("SELECT raw FROM pending ORDER BY nonce"):
                transaction, sender = Transaction.opened(raw, self._domain.chain_id)
                self._flights.append(_Flight(sender, transaction, raw))

    @property
    def trouble(self) -> str:
        objections = (flight.objection for flight in self._flights if flight.objection)
        return next((f"the ledger rejects a transaction: {text}" for text in objections), "")

    def add(self, signer: Signer, call: Call, data: bytes) -> Item:
        item = Item(signer, call, data)
        self._signers[signer.address] = signer
        self._queue.append(item)
        return item

    async def advance(self, head: BlockSummary, confirmed: int) -> None:
        """Do what can be done, given a mirror that reaches block `confirmed`."""
        if self._flights and confirmed != self._landed_at:
            await self._land(confirmed)
            self._landed_at = confirmed
        try:
            while self._queue and await self._launch(self._queue[0], head, confirmed):
                self._queue.pop(0)
        except OUTAGES:
            await self._offer_all(head)  # those ahead may hold the coins that this one lacks
            raise
        await self._offer_all(head)

    async def _offer_all(self, head: BlockSummary) -> None:
        for flight in self._flights:
            await self._offer(flight, head)

    async def _nonce(self, sender: bytes, block: int) -> int:
        nonce = await self._rpc.number("eth_getTransactionCount", to_hex(sender), hex(block))
        if nonce >= 2**53:
            raise ConnectionError("its answer is malformed")
        return nonce

    async def _land(self, confirmed: int) -> None:
        used = {s: await self._nonce(s, confirmed) for s in {f.sender for f in self._flights}}
        landed = [f for f in self._flights if f.transaction.nonce < used[f.sender]]
        for flight in reversed(landed):
            self._forget(flight)
            if (item := flight.item) is None:
                continue
            if self._mirror.has_transaction(keccak(flight.raw)):
                item.finished = True
            else:
                item.attempts += 1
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

    async def _offer(self, flight: _Flight, head: BlockSummary) -> None:
        now = asyncio.get_running_loop().time()
        if now < flight.offered + OFFER_AGAIN:
            return
        old = flight.transaction
        signer = self._signers.get(flight.sender)
        if signer and old.price < int(head.base_fee_per_gas or "0", 16):
            # Pools want a replacement to pay an eighth more. Coins being passed on pay for it.
            price = max(await gas_price(self._rpc, head), old.price + old.price // 8 + 1)
            new = old._replace(price=price, value=max(0, old.value - (price - old.price) * old.gas))
            flight.raw, flight.transaction = self._sign(signer, new), new
        flight.objection = await broadcast(self._rpc, flight.raw)
        flight.offered = now

    async def _launch(self, item: Item, head: BlockSummary, confirmed: int) -> bool:
        """Return whether the item can leave the queue."""
        if item.abandoned:
            return True
        sender = item.signer.address
        ahead = [flight for flight in self._flights if flight.sender == sender]
        if ahead and (
            len(ahead) >= MAX_IN_FLIGHT
            or _hands_over(item)
            or any(f.transaction.data == item.data or f.objection for f in ahead)
        ):
            return False
        if not await self._acceptable(item, head):
            # What is ahead may make it acceptable; what has made it a repeat must reach the mirror.
            if ahead or (item.doubted_at or 0) > confirmed:
                return False
            if not self._mirror.has_call(sender, item.call):
                item.refusal = abi.refusal(item.call, item.reason)
            item.finished = True
            return True
        if item.attempts >= MAX_ATTEMPTS:
            item.refusal = abi.refusal(
                item.call, "it needs more gas than the network's blocks hold"
            )
            item.finished = True
            return True
        transaction = await self._price(item, head, ahead)
        flight = _Flight(sender, transaction, self._sign(item.signer, transaction), item)
        self._flights.append(flight)
        return True

    async def _acceptable(self, item: Item, head: BlockSummary) -> bool:
        query = {
            "from": to_hex(item.signer.address),
            "to": to_hex(self._domain.registry),
            "data": to_hex(item.data),
            "gas": head.gas_limit,
        }
        try:
            await self._rpc.data("eth_call", query, head.number)
        except RpcError as error:
            if not error.data and "revert" not in str(error).lower():
                raise
            item.reason = abi.revert_reason(error.data)
            if item.doubted_at is None:
                item.doubted_at = head.height
            return False
        item.doubted_at = None
        return True

    async def _price(self, item: Item, head: BlockSummary, ahead: list[_Flight]) -> Transaction:
        sender = item.signer.address
        nonce = await self._nonce(sender, head.height)
        nonce = max([nonce, *(flight.transaction.nonce + 1 for flight in ahead)])
        price = await gas_price(self._rpc, head)
        gas = min(_gas(item), int(head.gas_limit, 16) * 9 // 10)
        value = 0
        if price:
            balance = await self._rpc.number("eth_getBalance", to_hex(sender), head.number)
            costs = (f.transaction.value + f.transaction.gas * f.transaction.price for f in ahead)
            spare = balance - sum(costs) - gas * price
            if spare < 0:
                raise ConnectionError(f"{to_hex(sender)} cannot pay for gas; send it some coins")
            if _hands_over(item):
                value = spare
            elif isinstance(item.call, Vote) and isinstance(item.call.motion, Invite):
                value = min(spare // 10, ALLOWANCE_GAS * price)
        return Transaction(nonce, price, gas, self._domain.registry, value, item.data)
