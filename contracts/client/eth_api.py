"""Requests to an external network, and the ways in which its clients' answers differ."""

import re

import msgspec

from fedjury.contracts import abi
from fedjury.contracts.client.rpc import Rpc
from fedjury.contracts.wire import BFT_MIX_HASH, UNKNOWN_METHOD, Hash, Quantity, RpcError, to_hex

GWEI = 10**9


class BlockSummary(msgspec.Struct, frozen=True, rename="camel"):
    number: Quantity
    hash: Hash
    gas_limit: Quantity
    mix_hash: Hash | None = None
    base_fee_per_gas: Quantity | None = None

    @property
    def height(self) -> int:
        return int(self.number, 16)

    @property
    def base_fee(self) -> int:
        return int(self.base_fee_per_gas or "0", 16)

    @property
    def is_final(self) -> bool:
        """QBFT and IBFT never reorganise."""
        return self.mix_hash == BFT_MIX_HASH


async def block_at(rpc: Rpc, block_id: int | str) -> BlockSummary:
    tag = hex(block_id) if isinstance(block_id, int) else block_id
    block: BlockSummary | None = await rpc.ask(
        BlockSummary | None, "eth_getBlockByNumber", tag, False
    )
    if block is None or block.height >= 2**53 or (tag != "latest" and block.height != block_id):
        raise ConnectionError(f"it does not have block {block_id}")
    return block


async def gas_price(rpc: Rpc, head: BlockSummary) -> int:
    """Enough to stay above a base fee that rises for a few blocks; zero where gas is free."""
    try:
        quote = await rpc.number("eth_gasPrice")
    except RpcError:  # @ethereumjs/client cannot quote after a block with a legacy transaction
        quote = head.base_fee + GWEI
    if quote + head.base_fee >= 2**128:
        raise ConnectionError("its price for gas is absurd")
    # Where gas has a price, pools do not pass on what pays little, whatever their node quotes.
    return max(quote + head.base_fee, GWEI) if quote or head.base_fee else 0


async def try_call(rpc: Rpc, query: dict[str, str], block: str) -> str:
    """Run a call without sending it. Return the registry's reason if it would refuse."""
    try:
        output = await rpc.data("eth_call", query, block)
    except RpcError as error:
        if not error.data and "revert" not in str(error).lower():
            raise
        return abi.revert_reason(error.data)
    # @ethereumjs/client gives a revert's bytes as if they were a result.
    return abi.revert_reason(output) if output.startswith(abi.REVERT) else ""


async def broadcast(rpc: Rpc, raw: bytes) -> str:
    """Send a transaction. Return why the network rejects it, unless it only has it already."""
    try:
        await rpc.data("eth_sendRawTransaction", to_hex(raw))
    except RpcError as error:
        if error.code == UNKNOWN_METHOD:
            raise
        harmless = ("known", "already", "nonce", "replacement")
        if not any(re.search(rf"\b{word}", str(error), re.IGNORECASE) for word in harmless):
            return str(error) or "no reason given"
    return ""
