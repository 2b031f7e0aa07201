"""Values that people pass to each other as one line of text."""

import base64
import re
from typing import ClassVar, Literal, Self

from fedjury.node.config.settings import Host
from fedjury.protocol.codec import Digest, Value, decode, digest, encode
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.ledger import Domain
from fedjury.protocol.succession import Move

MAX_CHARACTERS = 2**16


class Token(Value, frozen=True):
    word: ClassVar[str]
    """What the line of text calls itself."""

    def token(self) -> str:
        body = encode(self)
        text = base64.urlsafe_b64encode(body + self._checksum(body)).decode()
        return f"fedjury-{self.word}-{text.rstrip('=')}"

    @classmethod
    def from_token(cls, token: str) -> Self:
        """The line breaks and quoting marks that mail adds are ignored. Raises FedjuryError."""
        word, prefix = cls.word, f"fedjury-{cls.word}-"
        text = re.sub(r"[^A-Za-z0-9_-]", "", token[:MAX_CHARACTERS]).removeprefix(prefix)
        data = base64.urlsafe_b64decode(text + "==") if len(text) % 4 != 1 else b""
        if data[-4:] != cls._checksum(data[:-4]):
            raise FedjuryError(f"that is not a whole {word}; copy all of the line {prefix}…")
        try:
            return decode(cls, data[:-4])
        except InvalidError:
            raise FedjuryError(f"that {word} is from another version of fedjury; upgrade") from None

    @classmethod
    def _checksum(cls, body: bytes) -> bytes:
        return digest(cls.word, body)[:4]


class Invitation(Token, frozen=True):
    """Lets one newcomer join."""

    word = "invitation"
    format: Literal[1]
    domain: Domain
    host: Host | None
    seed: Digest
    """Of the one-time identity, which the ledger lets join and do nothing else."""
    name: str = ""
    ledger: str = ""
    """An external ledger's URL, if the inviter's holds no credential."""
    moves: tuple[Move, ...] = ()


class Card(Token, frozen=True):
    """A member's present address and certificate, for a site whose ledger does not have them."""

    word = "card"
    format: Literal[1]
    domain: Domain
    member: Host
