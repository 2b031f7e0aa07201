"""Values that people pass to each other as one line of text."""

import base64
import re
from typing import Literal, TypeVar

from fedjury.node.config.settings import Host
from fedjury.protocol.codec import Value, decode, digest, encode
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.ledger import Domain

T = TypeVar("T")

MAX_CHARACTERS = 2**16


def write_token(word: str, value: Value) -> str:
    body = encode(value)
    text = base64.urlsafe_b64encode(body + _checksum(word, body)).decode()
    return f"fedjury-{word}-{text.rstrip('=')}"


def read_token(word: str, kind: type[T], token: str) -> T:
    """The line breaks and quoting marks that mail adds are ignored. Raises FedjuryError."""
    text = re.sub(r"[^A-Za-z0-9_-]", "", token[:MAX_CHARACTERS]).removeprefix(f"fedjury-{word}-")
    data = base64.urlsafe_b64decode(text + "==") if len(text) % 4 != 1 else b""
    if data[-4:] != _checksum(word, data[:-4]):
        raise FedjuryError(f"that is not a whole {word}; copy all of the line fedjury-{word}-…")
    try:
        return decode(kind, data[:-4])
    except InvalidError:
        raise FedjuryError(f"that {word} is from another version of fedjury; upgrade") from None


def _checksum(word: str, body: bytes) -> bytes:
    return digest(word, body)[:4]


class Card(Value, frozen=True):
    """A member's present address and certificate, for a site whose ledger does not have them."""

    format: Literal[1]
    domain: Domain
    member: Host

    def token(self) -> str:
        return write_token("card", self)

    @classmethod
    def from_token(cls, token: str) -> "Card":
        """Raises FedjuryError."""
        return read_token("card", cls, token)
