"""A member's private keys."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from fedjury.protocol.codec import Digest, Value, digest
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.crypto.sealing import exchange_key
from fedjury.protocol.ledger import Profile


class Identity(Value, frozen=True, dict=True):
    format: Literal[1]
    signing: Digest
    tls: Digest
    certificate: bytes
    exchange: Digest
    sealing: Digest
    """The member's per-job keys and its reports' salts derive from this."""

    def __repr__(self) -> str:
        return "Identity(...)"

    @classmethod
    def from_seed(cls, seed: bytes) -> "Identity":
        from fedjury.node.config import certificates  # Slow to import, and most commands need none.

        signing, tls, exchange, sealing = (
            digest("identity", use, seed) for use in ("signing", "tls", "exchange", "sealing")
        )
        return cls(1, signing, tls, certificates.issue(tls), exchange, sealing)

    @cached_property
    def signer(self) -> Signer:
        return Signer(self.signing)

    @cached_property
    def _exchange_key(self) -> bytes:
        return exchange_key(self.exchange)

    def profile(self, endpoints: Sequence[str]) -> Profile:
        return Profile(self.signer.address, self.certificate, self._exchange_key, tuple(endpoints))


@dataclass
class Keyring:
    """A member's name and its keys in force, which can be replaced while its node runs."""

    name: str
    identity: Identity
