"""The calls that load a successor. Its storage is what this release's contract makes of the past.

So no rule is written a second time, and a registry of any release can be succeeded.
"""

from collections.abc import Sequence
from itertools import zip_longest

from fedjury.contracts import abi
from fedjury.contracts.blocks import CALL_GAS
from fedjury.contracts.embedded.evm import execute
from fedjury.protocol.codec import encode
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Carried, Domain, Entry, Inherit, Moved, Started

HISTORY_BYTES = 64 * 1024
SLOT_BYTES = 150 * 64
"""A call with both takes under 6 million gas, and fits networks that stop at 128 KiB."""


def loading_calls(first: Domain, inherited: Sequence[Entry]) -> list[Inherit]:
    """Raises FedjuryError."""
    storage = sorted(_replay(first, inherited).items())
    slots = b"".join(slot.to_bytes(32) + value.to_bytes(32) for slot, value in storage if value)
    histories = _pieces(encode(inherited), HISTORY_BYTES)
    pieces = list(zip_longest(histories, _pieces(slots, SLOT_BYTES), fillvalue=b""))
    return [Inherit(*piece, last=n == len(pieces)) for n, piece in enumerate(pieces, 1)]


def _pieces(data: bytes, size: int) -> list[bytes]:
    return [data[start : start + size] for start in range(0, len(data), size)]


def _replay(first: Domain, entries: Sequence[Entry]) -> dict[int, int]:
    code, storage = b"", dict[int, int]()
    for entry in entries:
        call = Inherit(b"", b"", last=True) if isinstance(entry.event, Moved) else entry.event
        if isinstance(call, Carried | Started):
            continue
        outcome = execute(
            first,
            code,
            lambda slot: storage.get(slot, 0),
            sender=entry.sender,
            data=abi.encode_logged(call, founding=not code),
            gas=CALL_GAS,
            number=entry.block,
            time=entry.time,
        )
        if not outcome.succeeded:
            raise FedjuryError(
                f"this release's registry refuses {entry.author}'s call in block {entry.block}: "
                f"{abi.revert_reason(outcome.output)}"
            )
        code = code or outcome.output
        storage.update(outcome.writes)
    return storage
