"""What an external network says of its blocks and its price for gas."""

import msgspec

from fedjury.contracts.client.rpc import Rpc
from fedjury.contracts.wire import Hash, Quantity, RpcError, to_hex

BFT_MIX_HASH = to_hex(b"ctical byzantine fault tolerance")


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
    def is_final(self) -> bool:
        """QBFT and IBFT mark their blocks so, and never reorganise."""
        return self.mix_hash == BFT_MIX_HASH


async def block_at(rpc: Rpc, place: int | str) -> BlockSummary:
    tag = hex(place) if isinstance(place, int) else place
    block: BlockSummary | None = await rpc.ask(
        BlockSummary | None, "eth_getBlockByNumber", tag, False
    )
    if block is None or block.height >= 2**53 or (tag != "latest" and block.height != place):
        raise ConnectionError(f"it does not have block {place}")
    return block


async def gas_price(rpc: Rpc, head: BlockSummary) -> int:
    """Enough to stay above a base fee that rises for a few blocks; zero where gas is free."""
    return await rpc.number("eth_gasPrice") + int(head.base_fee_per_gas or "0", 16)


async def broadcast(rpc: Rpc, raw: bytes) -> str:
    """Offer a transaction. Return the network's objection, unless it only has it already."""
    try:
        await rpc.data("eth_sendRawTransaction", to_hex(raw))
    except RpcError as error:
        harmless = ("known", "already", "nonce", "underpriced", "replacement")
        if not any(word in str(error).lower() for word in harmless):
            return str(error) or "no reason given"
    return ""
