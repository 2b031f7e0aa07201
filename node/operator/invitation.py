"""The token that lets one newcomer join."""

import base64
from typing import Literal

from fedjury.node.config import Host
from fedjury.protocol.codec import Digest, Value, decode, digest, encode
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.ledger import Domain

_PREFIX = "fedjury-invitation-"


class Invitation(Value, frozen=True):
    format: Literal[1]
    domain: Domain
    host: Host | None
    seed: Digest
    """Of the one-time identity, which the ledger lets join and do nothing else."""
    name: str = ""

    def token(self) -> str:
        body = encode(self)
        return _PREFIX + base64.urlsafe_b64encode(body + _checksum(body)).decode()

    @classmethod
    def from_token(cls, token: str) -> "Invitation":
        """Mail programs wrap long lines, so white space is ignored. Raises FedjuryError."""
        try:
            data = base64.urlsafe_b64decode("".join(token.split()).removeprefix(_PREFIX))
            if data[-4:] == _checksum(data[:-4]):
                return decode(cls, data[:-4])
        except (ValueError, InvalidError):
            pass
        raise FedjuryError("that is not a whole invitation; copy all that `fedjury invite` printed")


def _checksum(body: bytes) -> bytes:
    return digest("invitation", body)[:4]
