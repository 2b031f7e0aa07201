"""The embedded chain's blocks: Clique (EIP-225) with one signer and one transaction each.

The authority deploys the registry with its first transaction, and the chain's id is cut from
the registry's address. So a Domain alone says whose seal to expect.
"""

from functools import lru_cache
from typing import NamedTuple, Self

from fedjury.contracts import ethereum
from fedjury.contracts.ethereum import Log, keccak, pack, unpack
from fedjury.protocol.codec import Count, Digest, Value
from fedjury.protocol.crypto.keys import Signer, recover
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import Domain

VANITY = b"fedjury chain 1".ljust(32, b"\0")
CALL_GAS = 2**28
# A block that is under half full keeps a base fee of zero at zero.
BLOCK_GAS = 2 * CALL_GAS
EPOCH = 30_000
EMPTY_ROOT = keccak(b"\x80")
NO_UNCLES = keccak(pack())
MAX_HEADER = 700


def _chain_id(registry: bytes) -> int:
    return 2**48 + int.from_bytes(registry[:6])


def domain_of(authority: bytes) -> Domain:
    registry = ethereum.contract_address(authority, 0)
    return Domain(_chain_id(registry), registry)


def is_embedded(domain: Domain) -> bool:
    return domain.chain_id == _chain_id(domain.registry)


class Header(NamedTuple):
    """A London header, in Ethereum's order. py-evm's own takes 0.7 s to import."""

    parent: bytes
    uncles: bytes
    coinbase: bytes
    state_root: bytes
    transaction_root: bytes
    receipt_root: bytes
    bloom: bytes
    difficulty: int
    number: int
    gas_limit: int
    gas_used: int
    time: int
    extra: bytes
    mix: bytes
    nonce: bytes
    base_fee: int

    @classmethod
    def decode(cls, data: bytes) -> Self:
        """Raises InvalidError."""
        if len(data) > MAX_HEADER:
            raise InvalidError("the header is too long")
        kinds = cls.__annotations__.values()
        fields = zip(kinds, unpack(data, len(kinds)), strict=True)
        header = cls._make(
            int.from_bytes(field) if kind is int else field for kind, field in fields
        )
        if header.encoded != data or max(header.number, header.time) >= 2**53:
            raise InvalidError("the header is malformed")
        return header

    @property
    def encoded(self) -> bytes:
        return _encoded(self)

    @property
    def hash(self) -> bytes:
        return _hash(self)

    @property
    def unsealed(self) -> bytes:
        """What the authority signs."""
        return self._replace(extra=self.extra[:-65]).hash

    def sealed_by(self, authority: Signer) -> Self:
        return self._replace(extra=self.extra[:-65] + authority.sign(self.unsealed))

    def sealer(self, domain: Domain) -> bytes:
        """Return the authority's address, if the seal is its own. Raises InvalidError."""
        seal = self.extra[-65:]
        address = recover(self.unsealed, seal)
        # Anyone can mirror `s` and so give one block a second hash, which would look like a fork.
        if int.from_bytes(seal[32:64]) > ethereum.HALF_ORDER or domain_of(address) != domain:
            raise InvalidError("it is not sealed by the chain's authority")
        return address


# A member meets each header several times: sealed, as expected, and as the next one's parent.
@lru_cache(maxsize=16)
def _encoded(header: Header) -> bytes:
    return pack(*header)


@lru_cache(maxsize=16)
def _hash(header: Header) -> bytes:
    return keccak(header.encoded)


def is_fork(first: Header, second: Header) -> bool:
    """Whether one chain cannot hold both: two for one height, or a child of another parent."""
    twins = first.number == second.number and first != second
    return twins or (second.number == first.number + 1 and second.parent != first.hash)


def genesis(authority: bytes) -> Header:
    return Header(
        parent=bytes(32),
        uncles=NO_UNCLES,
        coinbase=bytes(20),
        state_root=EMPTY_ROOT,
        transaction_root=EMPTY_ROOT,
        receipt_root=EMPTY_ROOT,
        bloom=bytes(256),
        difficulty=1,
        number=0,
        gas_limit=BLOCK_GAS,
        gas_used=0,
        time=0,
        extra=VANITY + authority + bytes(65),
        mix=bytes(32),
        nonce=bytes(8),
        base_fee=0,
    )


def child(
    parent: Header,
    authority: bytes,
    *,
    transaction: bytes,
    logs: tuple[Log, ...],
    gas_used: int,
    state_root: bytes,
    time: int,
) -> Header:
    """The one header that may follow `parent` with this content, with a blank seal."""
    registry = ethereum.contract_address(authority, 0)
    number = parent.number + 1
    return genesis(authority)._replace(
        parent=parent.hash,
        state_root=state_root,
        transaction_root=ethereum.root_of_one(transaction),
        receipt_root=ethereum.root_of_one(ethereum.receipt(registry, logs, gas_used)),
        bloom=ethereum.bloom(registry, logs),
        difficulty=2,
        number=number,
        gas_used=gas_used,
        time=max(time, parent.time),
        extra=VANITY + (b"" if number % EPOCH else authority) + bytes(65),
    )


class Block(Value, frozen=True):
    header: bytes
    transaction: bytes
    logs: tuple[tuple[Digest, bytes], ...]


class Page(Value, frozen=True):
    """Consecutive blocks, as they travel between the host and a member."""

    blocks: tuple[Block, ...]
    height: Count
    """How many blocks the sender has."""
    anchor: bytes = b""
    """The sender's header just before these blocks, or its last if it has no more."""
