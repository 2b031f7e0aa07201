"""Deploying the registry, and loading a successor: calls that no mirror follows."""

import asyncio
from contextlib import suppress
from itertools import islice

from fedjury.contracts import abi
from fedjury.contracts.blocks import CALL_GAS, domain_of
from fedjury.contracts.client.backend import OUTAGES, backoff
from fedjury.contracts.client.eth_api import block_at, broadcast, gas_price, try_call
from fedjury.contracts.client.outbox import REBROADCAST_SECONDS
from fedjury.contracts.client.rpc import Rpc, sign_transaction
from fedjury.contracts.ethereum import Transaction, contract_address
from fedjury.contracts.wire import REVERTED, UNKNOWN_METHOD, RpcError, to_hex
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Domain, Inherit, Join

DEPLOYMENT_GAS = 6_000_000
CONFIRM_SECONDS = 300.0


async def deploy_registry(rpc: Rpc, signer: Signer, founder: Join) -> Domain:
    chain_id = await rpc.number("eth_chainId")
    nonce = await transact(rpc, signer, chain_id, b"", founder)
    domain = Domain(chain_id, contract_address(signer.address, nonce))
    if domain != domain_of(signer.address) and not await _has_code(rpc, domain):
        raise FedjuryError("the registry failed to deploy; check that the ledger runs London rules")
    return domain


async def _has_code(rpc: Rpc, domain: Domain) -> bool:
    for pause in islice(backoff(), 20):  # As in `_mine`.
        with suppress(ConnectionError):
            return bool(await rpc.data("eth_getCode", to_hex(domain.registry), "latest"))
        await asyncio.sleep(pause)
    raise ConnectionError("it has stopped answering")


async def transact(rpc: Rpc, signer: Signer, chain_id: int, to: bytes, call: Join | Inherit) -> int:
    """Return the transaction's nonce once it is in a block."""
    data = abi.encode_founding(call) if isinstance(call, Join) else abi.encode_call(call)
    sender = to_hex(signer.address)
    nonce = await rpc.number("eth_getTransactionCount", sender, "latest")
    if chain_id == domain_of(signer.address).chain_id:
        raw = sign_transaction(Transaction(nonce, 0, CALL_GAS, to, 0, data), signer, chain_id)
        try:
            await rpc.data("eth_sendRawTransaction", to_hex(raw))
        except RpcError as error:
            reason = abi.revert_reason(error.data) if error.code == REVERTED else str(error)
            raise abi.refusal(call, reason) from None
        return nonce
    price = await gas_price(rpc, await block_at(rpc, "latest"))
    if await rpc.number("eth_getBalance", sender, "latest") < DEPLOYMENT_GAS * price:
        raise FedjuryError(f"gas has a price on this ledger; send coins to {sender} and try again")
    query = {"from": sender, "data": to_hex(data), "gas": hex(DEPLOYMENT_GAS)}
    if reason := await try_call(rpc, query | {"to": to_hex(to)} if to else query, "latest"):
        raise abi.refusal(call, reason)
    raw = sign_transaction(Transaction(nonce, price, DEPLOYMENT_GAS, to, 0, data), signer, chain_id)
    try:
        async with asyncio.timeout(CONFIRM_SECONDS):
            await _mine(rpc, raw, sender, nonce)
    except TimeoutError:
        raise FedjuryError("the ledger did not take the registry; check its validators") from None
    return nonce


async def _mine(rpc: Rpc, raw: bytes, sender: str, nonce: int) -> None:
    loop = asyncio.get_running_loop()
    broadcast_at = float("-inf")
    while True:
        # Giving up over a short outage would leave behind a registry that nobody knows of.
        try:
            if await rpc.number("eth_getTransactionCount", sender, "latest") > nonce:
                return
            if loop.time() > broadcast_at + REBROADCAST_SECONDS:
                rejection = await broadcast(rpc, raw)
                if rejection and broadcast_at == float("-inf"):
                    raise FedjuryError(f"the ledger will not take the registry: {rejection}")
                broadcast_at = loop.time()
        except OUTAGES as outage:
            if isinstance(outage, RpcError) and outage.code == UNKNOWN_METHOD:
                raise
        await asyncio.sleep(0.2)
