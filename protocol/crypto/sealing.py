"""Sealing values for the ledger, and wrapping the keys for those entitled to open them.

A sealed value starts with its key's fingerprint, so it has one opening. AES-SIV needs no nonce,
so a node that restarts seals the same value to the same bytes.
"""

from typing import Literal, TypeVar

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers.aead import AESSIV
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedjury.protocol.codec import Value, decode, digest, encode
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import Domain

T = TypeVar("T")

PADDING = 256

Field = Literal["job", "data", "model", "close", "record", "post"]


class AssociatedData(Value, frozen=True):
    """Where a sealed value stands. Moved anywhere else, it does not open."""

    domain: Domain
    job: bytes
    round: int
    """Or a post's topic."""
    author: str
    field: Field


def job_key(secret: bytes, domain: Domain, job: bytes, removals: int) -> bytes:
    """A member's own key for a job. Each removal of a member brings a new one."""
    return _derive(secret, digest("job key", domain, job, removals))


def fingerprint(key: bytes) -> bytes:
    return digest("key", key)


def key_needed(sealed: bytes) -> bytes:
    """The fingerprint of the key that opens a sealed value."""
    return sealed[:32].ljust(32, b"\0")


def seal(key: bytes, place: AssociatedData, value: object) -> bytes:
    plain = encode(value) + b"\1"
    plain += bytes(-len(plain) % PADDING)
    return fingerprint(key) + AESSIV(key).encrypt(plain, [encode(place)])


def unseal(key: bytes, place: AssociatedData, kind: type[T], sealed: bytes) -> T:
    """Raises InvalidError."""
    if key_needed(sealed) != fingerprint(key):
        raise InvalidError(f"the sealed {place.field} belongs to another key")
    try:
        plain = AESSIV(key).decrypt(sealed[32:], [encode(place)])
    except (InvalidTag, ValueError):
        raise InvalidError(f"the sealed {place.field} does not open in its place") from None
    return decode(kind, plain.rstrip(b"\0")[:-1])


def exchange_key(secret: bytes) -> bytes:
    """The X25519 public key for a secret one."""
    return X25519PrivateKey.from_private_bytes(secret).public_key().public_bytes_raw()


def wrap(key: bytes, recipient: bytes, ephemeral: bytes) -> bytes:
    """Wrap to an X25519 public key, with 32 fresh random bytes. Raises InvalidError."""
    public = exchange_key(ephemeral)
    return public + _wrapper(ephemeral, recipient, public + recipient).encrypt(key, None)


def unwrap(wrapped: bytes, secret: bytes, expected: bytes) -> bytes:
    """Return the key with the expected fingerprint. Raises InvalidError."""
    public = wrapped[:32]
    try:
        key = _wrapper(secret, public, public + exchange_key(secret)).decrypt(wrapped[32:], None)
    except (InvalidTag, ValueError):
        raise InvalidError("the key was not wrapped for this member") from None
    if len(key) != 64 or fingerprint(key) != expected:
        raise InvalidError("the key does not have the fingerprint that the ledger shows")
    return key


def _wrapper(secret: bytes, public: bytes, context: bytes) -> AESSIV:
    return AESSIV(shared_key(secret, public, digest("wrapping", context)))


def shared_key(secret: bytes, public: bytes, context: bytes) -> bytes:
    """What two holders of X25519 keys can both derive, and nobody else. Raises InvalidError."""
    try:
        peer = X25519PublicKey.from_public_bytes(public)
        shared = X25519PrivateKey.from_private_bytes(secret).exchange(peer)
    except ValueError:
        raise InvalidError("the exchange key is malformed") from None
    return _derive(shared, context)


def _derive(secret: bytes, context: bytes) -> bytes:
    return HKDF(SHA256(), 64, None, context).derive(secret)
