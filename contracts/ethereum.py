"""Ethereum's own formats, as far as the registry needs them: transactions, logs and tries."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import NamedTuple, Self, cast

import rlp
from eth_bloom.bloom import BloomFilter
from eth_hash.auto import keccak as keccak
from trie.hexary import HexaryTrie

from fedjury.protocol.crypto.keys import recover
from fedjury.protocol.errors import InvalidError

HALF_ORDER = 0x7FFFFFFFFFFFFFFFFFFFFFFFFFFFFFFF5D576E7357A4501DDFE92F46681B20A0


def pack(*items: object) -> bytes:
    """An RLP list of bytes, integers and lists of them."""
    return cast(bytes, rlp.encode(items))


def unpack(data: bytes, count: int) -> list[bytes]:
    """Read an RLP list of `count` strings; lazily, so that nested or long input costs nothing."""
    with suppress(rlp.RLPException, IndexError, AssertionError):  # rlp asserts that lengths fit
        items = list(islice(rlp.decode_lazy(data), count))
        if [type(item) for item in items] == [bytes] * count and pack(*items) == data:
            return items
    raise InvalidError("malformed RLP")


@lru_cache(maxsize=16)
def contract_address(deployer: bytes, nonce: int) -> bytes:
    return keccak(pack(deployer, nonce))[12:]


def root_of_one(item: bytes) -> bytes:
    """The root of a block's transaction or receipt trie that holds only `item`."""
    trie = HexaryTrie({})
    trie[rlp.encode(0)] = item
    return bytes(trie.root_hash)


class Log(NamedTuple):
    """One of the registry's events. None has indexed fields, so it has one topic."""

    topic: bytes
    data: bytes


def bloom(registry: bytes, logs: Sequence[Log]) -> bytes:
    return int(BloomFilter.from_iterable([registry, *(log.topic for log in logs)])).to_bytes(256)


def receipt(registry: bytes, logs: Sequence[Log], gas_used: int) -> bytes:
    """The receipt of a successful transaction that is alone in its block."""
    listed = [(registry, [log.topic], log.data) for log in logs]
    return pack(1, gas_used, bloom(registry, logs), listed)


class Transaction(NamedTuple):
    """A legacy transaction bound to one chain (EIP-155), which every PoA client takes."""

    nonce: int
    price: int
    gas: int
    to: bytes
    value: int
    data: bytes

    @classmethod
    def decode(cls, raw: bytes, chain_id: int) -> tuple[Self, bytes]:
        """Return the transaction and its sender. Raises InvalidError.

        eth-account's `recover_transaction` gives only the sender, whatever the chain. It would add
        0.7 s of imports to every audit, and takes 370 µs a transaction.
        """
        fields = unpack(raw, 9)
        to, data = fields[3], fields[5]
        numbers = [*fields[:3], fields[4], *fields[6:]]
        if any(len(number) > 32 or number[:1] == b"\0" for number in numbers):
            raise InvalidError("the transaction is malformed")
        nonce, price, gas, value, v, r, s = map(int.from_bytes, numbers)
        parity = v - chain_id * 2 - 35
        if parity not in (0, 1) or s > HALF_ORDER:
            raise InvalidError("the transaction is not signed for this chain")
        transaction = cls(nonce, price, gas, to, value, data)
        signature = r.to_bytes(32) + s.to_bytes(32) + bytes([parity])
        return transaction, recover(keccak(pack(*transaction, chain_id, 0, 0)), signature)
