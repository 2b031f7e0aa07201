"""JSON-RPC as both ends speak it: limits, error codes and hexadecimal values."""

import ipaddress
from collections.abc import Awaitable, Callable
from typing import Annotated

from msgspec import Meta

from fedjury.protocol.codec import digest
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Domain

Transport = Callable[[bytes], Awaitable[bytes]]
"""Carries one request and its reply, several at once.

Raises ConnectionError when it is down or takes too long, since only it can see the bytes move.
"""

MAX_MESSAGE = 4 * 2**20
"""The most that the embedded chain takes in a request or gives in a reply."""
PAGE_BYTES = 2**20
PAGE_BLOCKS = 64
LONG_POLL = 20.0

BFT_MIX_HASH = "0x" + b"ctical byzantine fault tolerance".hex()
"""How QBFT and IBFT mark their blocks."""

REVERTED = 3
REJECTED = -32000
UNAVAILABLE = -32002
WRONG_NONCE = -32010
INVALID_REQUEST = -32600
UNKNOWN_METHOD = -32601

Quantity = Annotated[str, Meta(pattern=r"\A0x[0-9a-fA-F]{1,64}\Z")]
Hash = Annotated[str, Meta(pattern=r"\A0x[0-9a-fA-F]{64}\Z")]


class OutageError(FedjuryError):
    """The ledger cannot be used just now, and another attempt may work."""


class RpcError(Exception):
    """A JSON-RPC error object."""

    def __init__(self, code: int, message: str, data: bytes = b"") -> None:
        super().__init__(message)
        self.code = code
        self.data = data


# Not eth-utils' pair: it takes 0.28 s to import, which would double `fedjury status`.
def to_hex(data: bytes) -> str:
    return "0x" + data.hex()


def from_hex(text: str) -> bytes:
    """Raises ValueError."""
    return bytes.fromhex(text.removeprefix("0x"))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def head_digest(domain: Domain, header: bytes) -> bytes:
    """What a member signs to tell the host how far its copy of the chain reaches."""
    return digest("ledger holding", domain, header)
