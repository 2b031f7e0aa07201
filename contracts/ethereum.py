"""Ethereum's own formats, as far as the registry needs them: transactions, logs and tries."""

from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple, Self

from eth_bloom.bloom import BloomFilter
from eth_hash.auto import keccak as keccak
from rlp.codec import consume_length_prefix, length_prefix
from rlp.exceptions import DecodingError

from fedjury.protocol.crypto.keys import recover
from fedjury.protocol.errors import InvalidError

HALF_ORDER = 0x7FFFFFFFFFFFFFFFFFFFFFFFFFFFFFFF5D576E7357A4501DDFE92F46681B20A0

Item = bytes | int | Sequence["Item"]


def pack(*items: Item) -> bytes:
    """An RLP list. `rlp.encode` takes six times as long, since it builds a schema for each call."""
    payload = b"".join(map(pack_one, items))
    return bytes(length_prefix(len(payload), 0xC0) + payload)


def pack_one(item: Item) -> bytes:
    if isinstance(item, int):
        item = item.to_bytes((item.bit_length() + 7) // 8)
    if not isinstance(item, bytes):
        return pack(*item)
    return item if len(item) == 1 and item[0] < 0x80 else length_prefix(len(item), 0x80) + item


def unpack(data: bytes, count: int) -> list[bytes]:
    """Read an RLP list of `count` strings. Nested or long input costs nothing."""
    with suppress(DecodingError, IndexError):
        items, (*_, start) = [], consume_length_prefix(data, 0)
        for _ in range(count):
            *_, length, start = consume_length_prefix(data, start)
            items.append(data[start : (start := start + length)])
        if pack(*items) == data:
            return items
    raise InvalidError("malformed RLP")


@lru_cache(maxsize=16)
def contract_address(deployer: bytes, nonce: int) -> bytes:
    return keccak(pack(deployer, nonce))[12:]


def root_of_one(item: bytes) -> bytes:
    """The root of a block's transaction or receipt trie that holds only `item`."""
    return keccak(pack(b"\x20\x80", item))  # One leaf, whose path is the RLP of index 0.


class Log(NamedTuple):
    """One of the registry's events. None has indexed fields, so it has one topic."""

    topic: bytes
    data: bytes


def bloom(registry: bytes, logs: Sequence[Log]) -> bytes:
    return _bloom(registry, *(log.topic for log in logs))


@lru_cache(maxsize=16)
def _bloom(*values: bytes) -> bytes:
    return int(BloomFilter.from_iterable(values)).to_bytes(256)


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
