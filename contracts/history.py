"""Checking the embedded chain's signed blocks, as they arrive or long afterwards."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from fedjury.contracts import abi
from fedjury.contracts.blocks import VANITY, Block, Header, Page, child, genesis, is_embedded
from fedjury.contracts.database import Database
from fedjury.contracts.ethereum import Log, Transaction, keccak, receipt, root_of_one
from fedjury.contracts.replay import Replay
from fedjury.contracts.wire import PAGE_BLOCKS, PAGE_BYTES
from fedjury.protocol.codec import decode, encode
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.ledger import Domain, Entry, HistoryError, Join, RefusedError


class BadBlockError(HistoryError):
    """The first block at which a stored copy of the chain fails."""

    def __init__(self, number: int, fault: str, *, missing: bool = False) -> None:
        super().__init__(f"ledger block {number} is {'missing' if missing else 'altered'}: {fault}")
        self.number = number
        self.missing = missing


def authentic(block: Block, domain: Domain) -> tuple[Header, bytes]:
    """Return the header and the authority that sealed all of this block. Raises InvalidError."""
    header = Header.decode(block.header)
    authority = header.sealer(domain)
    if not header.extra.startswith(VANITY):
        raise FedjuryError("the ledger's host runs a newer fedjury; upgrade this site")
    if header.transaction_root != root_of_one(block.transaction):
        raise InvalidError("its transaction is not the one that was sealed")
    logs = [Log(*log) for log in block.logs]
    if header.receipt_root != root_of_one(receipt(domain.registry, logs, header.gas_used)):
        raise InvalidError("its logs are not the ones that were sealed")
    return header, authority


def derive(
    block: Block, header: Header, parent: Header, authority: bytes, replay: Replay, domain: Domain
) -> list[Entry]:
    """An authentic block's entries, if its sender signed for them. Raises InvalidError."""
    logs = tuple(Log(*log) for log in block.logs)
    expected = child(
        parent,
        authority,
        transaction=block.transaction,
        logs=logs,
        gas_used=header.gas_used,
        state_root=header.state_root,
        time=header.time,
    )
    if header.unsealed != expected.unsealed:
        raise InvalidError("it does not follow the block before it")
    transaction, sender = Transaction.opened(block.transaction, domain.chain_id)
    if transaction.nonce != replay.sent.get(sender, 0):
        raise InvalidError("it repeats a transaction or takes one out of order")
    entries = abi.decode_logs(logs, header.number, keccak(block.transaction))
    if not entries or (entries[0].sender, entries[0].time) != (sender, header.time):
        raise InvalidError("its logs do not name its sender and time")
    call = entries[0].event
    try:
        if header.number == 1:
            signed = isinstance(call, Join) and abi.founds(transaction.data, call)
        else:
            signed = transaction.to == domain.registry and abi.decode_call(transaction.data) == call
    except RefusedError:
        signed = False
    if not signed:
        raise InvalidError("it logs a call that its sender did not sign")
    return entries


def stored_header(database: Database, number: int) -> bytes:
    return database.blob("SELECT header FROM blocks WHERE number = ?", number) or b""


def last_header(database: Database) -> Header | None:
    found = database.blob("SELECT header FROM blocks ORDER BY number DESC LIMIT 1")
    return Header.decode(found) if found else None


def store_block(database: Database, number: int, block: Block) -> None:
    query = "INSERT INTO blocks (number, header, block) VALUES (?, ?, ?)"
    database.sql.execute(query, (number, block.header, encode(block)))


def page_after(database: Database, number: int, height: int) -> bytes:
    """An encoded Page of the blocks after `number`, from a chain or a mirror of `height` blocks."""
    blocks: list[Block] = []
    size = 0
    query = "SELECT block FROM blocks WHERE number > ? ORDER BY number LIMIT ?"
    with database.guarded(), closing(database.sql.execute(query, (number, PAGE_BLOCKS))) as rows:
        for (block,) in rows:
            size += len(block)
            if blocks and size > PAGE_BYTES:
                break
            blocks.append(decode(Block, block))
    return encode(Page(tuple(blocks), height, stored_header(database, min(number, height))))


def read_pages(path: Path, after: int = 0) -> Iterator[bytes]:
    """A mirror's or chain's blocks, for `EmbeddedChain.restore`."""
    with closing(Database(path, None)) as database:
        last = last_header(database)
        while last and after < last.number:
            page = page_after(database, after, last.number)
            yield page
            after += len(decode(Page, page).blocks)


def verify_mirror(path: Path, domain: Domain, block_hash: bytes | None = None) -> list[Entry]:
    """Derive the entries afresh from a mirror's blocks, and check that it stores the same.

    With `block_hash`, the blocks must include that one. Raises BadBlockError.
    """
    if not is_embedded(domain):
        raise FedjuryError(
            "only an embedded chain's blocks are kept; check against the ledger's URL"
        )
    if not path.exists():
        raise BadBlockError(1, f"there is no {path}", missing=True)
    replay = Replay(domain)
    derived: list[Entry] = []
    parent: Header | None = None
    found = block_hash is None
    number = 1
    with closing(Database(path, None)) as database, database.guarded():
        database.sql.execute("BEGIN")  # one view of the file, although a daemon may be writing
        stored = database.sql.execute("SELECT position, entry FROM entries ORDER BY position")
        rows = database.sql.execute("SELECT number, header, block FROM blocks ORDER BY number")
        try:
            for kept_number, kept_header, kept_block in rows:
                if kept_number != number:
                    raise BadBlockError(number, "this copy skips it", missing=True)
                block = decode(Block, kept_block)
                header, authority = authentic(block, domain)
                if kept_header != block.header:
                    raise InvalidError("the two copies of its header differ")
                entries = derive(
                    block, header, parent or genesis(authority), authority, replay, domain
                )
                replay.take(entries)
                for entry in entries:
                    position, kept = next(stored, (0, b""))
                    if position != len(derived) + 1:
                        raise BadBlockError(number, "one of its entries is gone", missing=True)
                    if decode(Entry, kept) != entry:
                        raise InvalidError("the stored entries differ from it")
                    derived.append(entry)
                found = found or header.hash == block_hash
                parent = header
                number += 1
            if number == 1 or next(stored, None) is not None:
                raise BadBlockError(number, "this copy ends before it", missing=True)
        except (InvalidError, TypeError) as error:
            raise BadBlockError(number, str(error)) from None
    if not found:
        raise BadBlockError(number, "no block before it has the given hash", missing=True)
    return derived
