"""The token that lets one newcomer join."""

from typing import Literal

from fedjury.node.admin.tokens import read_token, write_token
from fedjury.node.config.settings import Host
from fedjury.protocol.codec import Digest, Value
from fedjury.protocol.ledger import Domain

LONGEST_HOURS = 24 * 90


class Invitation(Value, frozen=True):
    format: Literal[1]
    domain: Domain
    host: Host | None
    seed: Digest
    """Of the one-time identity, which the ledger lets join and do nothing else."""
    name: str = ""
    ledger: str = ""
    """An external ledger's URL, if the inviter's holds no credential."""

    def token(self) -> str:
        return write_token("invitation", self)

    @classmethod
    def from_token(cls, token: str) -> "Invitation":
        """Raises FedjuryError."""
        return read_token("invitation", cls, token)
