"""How a node finds out that a copy of its home runs too.

Each process names itself by a random id when it links. A peer that has a link to one process of a
member does not use a link to another. It has each sign the other's id, and passes that on. Only a
process that runs at the same time with the same keys can do so, so no peer can fake the news.
"""

import hmac
import os

from fedjury.node.config.identity import Keyring
from fedjury.node.runtime.clock import Clock
from fedjury.protocol.codec import Count, Digest, Value, decode, digest, encode
from fedjury.protocol.errors import InvalidError

TIE_MILLISECONDS = 1000
"""A proof takes time to arrive, so between closer starts the ids decide."""


class _Proof(Value, frozen=True):
    process: str
    age: Count
    """In milliseconds."""
    tag: Digest


class Process:
    def __init__(self, keyring: Keyring, clock: Clock) -> None:
        self.id = os.urandom(16).hex()
        self._keyring = keyring
        self._clock = clock
        self._began = clock.now()

    def _age(self) -> int:
        return int(1000 * (self._clock.now() - self._began))

    def _tag(self, process: str, age: int, shown_to: str) -> bytes:
        return digest("process", self._keyring.identity.sealing, process, age, shown_to)

    def prove(self, to: str) -> bytes:
        age = self._age()
        return encode(_Proof(self.id, age, self._tag(self.id, age, to)))

    def came_second(self, proof: bytes) -> bool:
        """Raises InvalidError unless the proof is from another process with these keys."""
        other = decode(_Proof, proof)
        is_true = hmac.compare_digest(other.tag, self._tag(other.process, other.age, self.id))
        if not is_true or other.process == self.id:
            raise InvalidError("that proves no copy of this site")
        lead = other.age - self._age()
        return lead > 0 if abs(lead) > TIE_MILLISECONDS else other.process < self.id
