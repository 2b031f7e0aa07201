"""Deploying the registry."""

import asyncio

from fedjury.contracts import abi
from fedjury.contracts.blocks import CALL_GAS, domain_of
from fedjury.contracts.client.backend import OUTAGES
from fedjury.contracts.client.eth_api import block_at, broadcast, gas_price, try_call
from fedjury.contracts.client.outbox import REBROADCAST_SECONDS
from fedjury.contracts.client.rpc import Rpc, sign_transaction
from fedjury.contracts.ethereum import Transaction, contract_address
from fedjury.contracts.wire import REVERTED, UNKNOWN_METHOD, RpcError, to_hex
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Domain, Join

DEPLOYMENT_GAS = 6_000_000
CONFIRM_SECONDS = 300.0


async def deploy_registry(rpc: Rpc, signer: Signer, founder: Join) -> Domain:
    data = abi.encode_founding(founder)
    chain_id = await rpc.number("eth_chainId")
    domain = domain_of(signer.address)
    if chain_id != domain.chain_id:
        return await _deploy_externally(rpc, signer, chain_id, founder, data)
    raw = sign_transaction(Transaction(0, 0, CALL_GAS, b"", 0, data), signer, chain_id)
    try:
        await rpc.data("eth_sendRawTransaction", to_hex(raw))
    except RpcError as error:
        reason = abi.revert_reason(error.data) if error.code == REVERTED else str(error)
        raise abi.refusal(founder, reason) from None
    return domain


async def _deploy_externally(
    rpc: Rpc, signer: Signer, chain_id: int, founder: Join, data: bytes
) -> Domain:
    sender = to_hex(signer.address)
    head = await block_at(rpc, "latest")
    price = await gas_price(rpc, head)
    if await rpc.number("eth_getBalance", sender, "latest") < DEPLOYMENT_GAS * price:
        raise FedjuryError(f"gas has a price on this ledger; send coins to {sender} and try again")
    query = {"from": sender, "data": to_hex(data), "gas": hex(DEPLOYMENT_GAS)}
    if reason := await try_call(rpc, query, "latest"):
        raise abi.refusal(founder, reason)
    nonce = await rpc.number("eth_getTransactionCount", sender, "latest")
    raw = sign_transaction(
        Transaction(nonce, price, DEPLOYMENT_GAS, b"", 0, data), signer, chain_id
    )
    domain = Domain(chain_id, contract_address(signer.address, nonce))
    try:
        async with asyncio.timeout(CONFIRM_SECONDS):
            code = await _mined_code(rpc, raw, sender, nonce, domain)
    except TimeoutError:
        raise FedjuryError("the ledger did not take the registry; check its validators") from None
    if not code:
        raise FedjuryError("the registry failed to deploy; check that the ledger runs London rules")
    return domain


async def _mined_code(rpc: Rpc, raw: bytes, sender: str, nonce: int, domain: Domain) -> bytes:
    loop = asyncio.get_running_loop()
    broadcast_at = float("-inf")
    while True:
        # Giving up over a short outage would leave behind a registry that nobody knows of.
        try:
            if await rpc.number("eth_getTransactionCount", sender, "latest") > nonce:
                return await rpc.data("eth_getCode", to_hex(domain.registry), "latest")
            if loop.time() > broadcast_at + REBROADCAST_SECONDS:
                rejection = await broadcast(rpc, raw)
                if rejection and broadcast_at == float("-inf"):
                    raise FedjuryError(f"the ledger will not take the registry: {rejection}")
                broadcast_at = loop.time()
        except OUTAGES as outage:
            if isinstance(outage, RpcError) and outage.code == UNKNOWN_METHOD:
                raise
        await asyncio.sleep(0.2)
