"""Checking the embedded chain's signed blocks, as they arrive or long afterwards."""

from contextlib import closing, suppress

from fedjury.contracts import abi
from fedjury.contracts.blocks import VANITY, Block, Header, Page, child, domain_of
from fedjury.contracts.database import Database
from fedjury.contracts.ethereum import Log, Transaction, keccak, receipt, root_of_one
from fedjury.contracts.wire import PAGE_BLOCKS, PAGE_BYTES
from fedjury.protocol.codec import Value, decode, encode
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.ledger import Domain, Entry, Inherit, Join, RefusedError
from fedjury.protocol.registry import Registry


class FraudProof(Value, frozen=True):
    """What the authority sealed and should not have."""

    fault: str
    headers: tuple[bytes, ...] = ()
    """Two for one height, or a header and the other parent that it names."""
    block: Block | None = None


def verify_seal(block: Block, domain: Domain) -> tuple[Header, bytes]:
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


def derive_entries(
    block: Block, header: Header, parent: Header, authority: bytes, registry: Registry
) -> list[Entry]:
    """An authentic block's entries, if its sender signed for them. Raises InvalidError."""
    domain, logs = domain_of(authority), tuple(Log(*log) for log in block.logs)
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
    transaction, sender = Transaction.decode(block.transaction, domain.chain_id)
    entries = abi.decode_logs(logs, header.number, keccak(block.transaction))
    if entries and isinstance(entries[0].event, Inherit):
        return entries  # It counts only as part of a history that the members have signed.
    if transaction.nonce != registry.nonces.get(sender, 0):
        raise InvalidError("it repeats a transaction or takes one out of order")
    if not entries or (entries[0].sender, entries[0].time) != (sender, header.time):
        raise InvalidError("its logs do not name its sender and time")
    call = entries[0].event
    try:
        if header.number == 1:
            signed = isinstance(call, Join) and abi.is_founding(transaction.data, call)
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


def own_header(database: Database, number: int, domain: Domain) -> Header | None:
    """For one that a block or an accusation will rest on. Raises StorageError if it is damaged."""
    query = "SELECT CAST(header AS BLOB) FROM blocks WHERE number = ?"
    if (stored := database.blob(query, number)) is None:
        return None
    with suppress(InvalidError):
        header = Header.decode(stored)
        header.sealer(domain)
        if header.number == number:
            return header
    raise database.damaged(f"block {number} does not have its seal")


def own_head(database: Database, domain: Domain) -> Header | None:
    """Likewise, the last."""
    return own_header(database, int(database.blob("SELECT max(number) FROM blocks") or 0), domain)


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
