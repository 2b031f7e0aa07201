"""A host checks its chain's file, since a block sealed from damaged state is proof against it.

The state trie would show damage too, but to read through it takes many times as long.
"""

import hashlib

from fedjury.contracts.database import Database
from fedjury.contracts.ethereum import keccak
from fedjury.contracts.history import own_head
from fedjury.protocol.codec import digest
from fedjury.protocol.ledger import Domain


def term(key: bytes, value: int) -> int:
    """Of a storage slot or a nonce. The state's sum is the exclusive or of all."""
    return int.from_bytes(hashlib.sha256(key + value.to_bytes(32)).digest()) if value else 0


def checksum(state_sum: int, code: bytes, storage_root: bytes, head: bytes) -> bytes:
    return digest("chain", state_sum.to_bytes(32), code, storage_root, head)


def checked_sum(database: Database, domain: Domain) -> int:
    """The state's sum, from the whole file. Raises StorageError if that is damaged."""
    with database.guarded(), database.sql:
        database.sql.execute("BEGIN")  # Its host may be writing.
        head, state_sum = own_head(database, domain), 0
        for rows in ("slot, value FROM storage", "sender, nonce FROM nonces"):
            for key, value in database.sql.execute(f"SELECT {rows}"):
                if not (isinstance(key, bytes) and isinstance(value, bytes) and len(value) <= 32):
                    raise database.damaged("a row of its state is malformed")
                state_sum ^= term(key, int.from_bytes(value))
        code, root, saved = (database.get(x) or b"" for x in ("code", "storage root", "checksum"))
    # 0.1.0 saved none.
    if saved and saved != checksum(state_sum, code, root, head.hash if head else b""):
        raise database.damaged("its state is not what was stored")
    return state_sum


def check_all(database: Database, domain: Domain) -> None:
    """Also the trie's nodes, which a host checks as it uses them. Raises StorageError."""
    if database.format:
        checked_sum(database, domain)
        for name, node in database.sql.execute("SELECT hash, CAST(node AS BLOB) FROM nodes"):
            if keccak(node) != name:
                raise database.damaged("a node of its state does not have its hash")
