"""Ethereum's own formats, as far as the registry needs them: transactions, logs and tries."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple, Self, cast

from Crypto.Hash import keccak as _keccak
from rlp.codec import consume_length_prefix, length_prefix
from rlp.exceptions import RLPException

from fedjury.protocol.crypto.keys import Signer, recover
from fedjury.protocol.errors import InvalidError

HALF_ORDER = 0x7FFFFFFFFFFFFFFFFFFFFFFFFFFFFFFF5D576E7357A4501DDFE92F46681B20A0


def keccak(data: bytes) -> bytes:
    return _keccak.new(digest_bits=256, data=data).digest()


def _encode(item: Any) -> bytes:
    if type(item) is int:
        item = item.to_bytes((item.bit_length() + 7) // 8)
    if type(item) is not bytes:
        return pack(*item)
    return item if len(item) == 1 and item < b"\x80" else length_prefix(len(item), 0x80) + item


def pack(*items: object) -> bytes:
    """An RLP list of bytes, integers and lists of them."""
    body = b"".join(map(_encode, items))
    return cast(bytes, length_prefix(len(body), 0xC0) + body)


def unpack(data: bytes, count: int) -> list[bytes]:
    """Read an RLP list of `count` strings. Unlike a general decoder it never descends."""
    items = []
    try:
        position = consume_length_prefix(data, 0)[3]
        for _ in range(count):
            _, _, length, start = consume_length_prefix(data, position)
            position = start + length
            items.append(data[start:position])
    except (RLPException, IndexError):
        raise InvalidError("malformed RLP") from None
    if pack(*items) != data:
        raise InvalidError("malformed RLP")
    return items


@lru_cache(maxsize=16)
def contract_address(deployer: bytes, nonce: int) -> bytes:
    return keccak(pack(deployer, nonce))[12:]


def root_of_one(item: bytes) -> bytes:
    """The root of a block's transaction or receipt trie that holds only `item`."""
    return keccak(pack(b"\x20\x80", item))


class Log(NamedTuple):
    """One of the registry's events. None has indexed fields, so it has one topic."""

    topic: bytes
    data: bytes


def bloom(registry: bytes, logs: Sequence[Log]) -> bytes:
    return _bloom(registry, *(log.topic for log in logs))


@lru_cache(maxsize=64)
def _bloom(*items: bytes) -> bytes:
    bits = 0
    for hashed in map(keccak, items):
        for start in (0, 2, 4):
            bits |= 1 << (int.from_bytes(hashed[start : start + 2]) & 2047)
    return bits.to_bytes(256)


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

    def signed(self, signer: Signer, chain_id: int) -> bytes:
        signature = signer.sign(keccak(pack(*self, chain_id, 0, 0)))
        r, s = int.from_bytes(signature[:32]), int.from_bytes(signature[32:64])
        return pack(*self, chain_id * 2 + 35 + signature[64], r, s)

    @classmethod
    def opened(cls, raw: bytes, chain_id: int) -> tuple[Self, bytes]:
        """Return the transaction and its sender. Raises InvalidError."""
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
