"""A member's signing key (secp256k1), and recovery of a signer's ledger address.

This calls coincurve, as eth-keys does. eth-keys itself takes 0.37 s to import, which would double
`fedjury status`, and 97 µs instead of 51 to recover each signature of a round.
"""

from functools import lru_cache

import coincurve
from eth_hash.auto import keccak

from fedjury.protocol.errors import InvalidError


def _address(key: coincurve.PublicKey) -> bytes:
    return _address_of_point(key.format(compressed=False)[1:])


@lru_cache(maxsize=4096)
def _address_of_point(point: bytes) -> bytes:
    return keccak(point)[12:]


class Signer:
    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self._key = coincurve.PrivateKey(secret)
        self.address = _address(self._key.public_key)

    def sign(self, digest: bytes) -> bytes:
        """Return r, s and a recovery id of 0 or 1. The same digest gives the same signature."""
        return self._key.sign_recoverable(digest, hasher=None)


@lru_cache(maxsize=4096)
def recover(digest: bytes, signature: bytes) -> bytes:
    """Return the address that signed. Raises InvalidError."""
    try:
        if signature[64:] not in (b"\0", b"\1"):
            raise ValueError("bad recovery id")
        return _address(coincurve.PublicKey.from_signature_and_message(signature, digest, None))
    except ValueError:
        raise InvalidError("the signature is malformed") from None
