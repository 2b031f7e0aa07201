"""Reading what a successor inherits out of its first calls."""

from collections.abc import Sequence

from fedjury.protocol.codec import decode, digest
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import Entry, Inherit
from fedjury.protocol.succession import Statement


class Inheritance:
    """The ledger's word counts for nothing here: only the history that the members signed does."""

    def __init__(self, statement: Statement) -> None:
        self._statement = statement
        self._pieces: dict[bytes, bytes] = {}
        """By transaction, so that a call may be taken again after a write has failed."""

    def take(self, entries: Sequence[Entry]) -> list[Entry] | None:
        """Take one call. With the last, return the inherited entries. Raises InvalidError."""
        call = entries[0].event
        if len(entries) != 1 or not isinstance(call, Inherit):
            raise InvalidError("it has a call before all that it inherits")
        if call.history:
            self._pieces[entries[0].transaction] = call.history
        if not call.last and sum(map(len, self._pieces.values())) <= self._statement.size:
            return None
        history = b"".join(self._pieces.values())
        if digest("history", history) != self._statement.history:
            raise InvalidError("it inherits another history than the members signed")
        return decode(list[Entry], history)
