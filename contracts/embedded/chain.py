"""The embedded chain itself: synchronous, durable, and used from one thread.

A block is on disk before anyone hears of it, so the authority never seals two at one height.
A call that fails gets no block and uses no nonce.
"""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from trie.hexary import HexaryTrie

from fedjury.contracts import abi
from fedjury.contracts.blocks import CALL_GAS, EMPTY_ROOT, Block, Header, child, domain_of, genesis
from fedjury.contracts.database import Database
from fedjury.contracts.embedded.checksum import checked_sum, checksum, term
from fedjury.contracts.embedded.evm import Outcome, execute
from fedjury.contracts.ethereum import Transaction, keccak, pack, pack_one
from fedjury.contracts.history import last_header, own_header, store_block, verify_seal
from fedjury.contracts.wire import REJECTED, REVERTED, WRONG_NONCE, RpcError
from fedjury.protocol.codec import decode, encode
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.ledger import HistoryError

SCHEMA = """
CREATE TABLE blocks (number INTEGER PRIMARY KEY, header BLOB, block BLOB);
CREATE TABLE storage (slot BLOB PRIMARY KEY, value BLOB) WITHOUT ROWID;
CREATE TABLE nonces (sender BLOB PRIMARY KEY, nonce BLOB) WITHOUT ROWID;
CREATE TABLE nodes (hash BLOB UNIQUE, node BLOB);
"""
NO_CODE = keccak(b"")
_code_hash = lru_cache(maxsize=4)(keccak)


class _Nodes:
    """The state tries' nodes, as the mapping that HexaryTrie wants."""

    def __init__(self, database: Database) -> None:
        self._database = database

    def __getitem__(self, key: bytes) -> bytes:
        node = self._database.blob("SELECT node FROM nodes WHERE hash = ?", key)
        if node is None:
            raise self._database.damaged("a node of its state is lost")
        if keccak(node) != key:
            raise self._database.damaged("a node of its state does not have its hash")
        return node

    def __contains__(self, key: bytes) -> bool:
        return self._database.blob("SELECT hash FROM nodes WHERE hash = ?", key) is not None

    def __setitem__(self, key: bytes, node: bytes) -> None:
        self._database.sql.execute("INSERT OR IGNORE INTO nodes VALUES (?, ?)", (key, node))


class Chain:
    def __init__(self, path: Path | None, authority: Signer) -> None:
        self.domain = domain_of(authority.address)
        self.database = Database(path, SCHEMA, flush=True)
        self._authority = authority
        try:
            if self.database.get("authority") not in (None, authority.address):
                raise FedjuryError(f"{path} was sealed with another key; put that key back")
            self._code = self.database.get("code") or b""
            self._sum = checked_sum(self.database, self.domain)
            self.head = last_header(self.database) or genesis(authority.address)
        except BaseException:
            self.database.close()
            raise

    def header(self, number: int) -> Header:
        if number == 0:
            return genesis(self._authority.address)
        if header := own_header(self.database, number, self.domain):
            return header
        raise self.database.damaged(f"block {number} is lost")

    def blocks(self, first: int, last: int) -> Iterator[Block]:
        with self.database.guarded():
            query = "SELECT block FROM blocks WHERE number BETWEEN ? AND ? ORDER BY number"
            for (block,) in self.database.sql.execute(query, (first, last)):
                yield decode(Block, block)

    def nonce(self, sender: bytes) -> int:
        query = "SELECT nonce FROM nonces WHERE sender = ?"
        return int.from_bytes(self.database.blob(query, sender) or b"")

    def call(self, sender: bytes, data: bytes, time: int) -> bytes:
        """Run a call and keep nothing of it. Raises RpcError."""
        return self._run(sender, data, CALL_GAS, time).output if self._code else b""

    def view(self, name: str, *arguments: object) -> Any:
        output = self.call(bytes(20), abi.encode_query(name, *arguments), self.head.time)
        return abi.decode_answer(name, output)[0]

    def _slot(self, slot: int) -> int:
        query = "SELECT value FROM storage WHERE slot = ?"
        return int.from_bytes(self.database.blob(query, slot.to_bytes(32)) or b"")

    def _run(self, sender: bytes, data: bytes, gas: int, time: int) -> Outcome:
        outcome = execute(
            self.domain,
            self._code,
            self._slot,
            sender=sender,
            data=data,
            gas=gas,
            number=self.head.number + 1,
            time=max(time, self.head.time),
        )
        if not outcome.succeeded:
            reason = abi.revert_reason(outcome.output)
            raise RpcError(REVERTED, f"execution reverted: {reason}", outcome.output)
        return outcome

    def dry_run(self, raw: bytes, time: int) -> tuple[bytes, Outcome]:
        """Return a transaction's sender and outcome, if it may be sealed. Raises RpcError."""
        try:
            transaction, sender = Transaction.decode(raw, self.domain.chain_id)
            if transaction.price or transaction.value or transaction.gas > CALL_GAS:
                raise InvalidError(f"this chain has no coins, and allows {CALL_GAS} gas a call")
            if self._code and transaction.to == self.domain.registry:
                abi.decode_call(transaction.data)
            elif self._code or transaction.to or sender != self._authority.address:
                raise InvalidError("this chain holds only the registry that its authority deploys")
        except InvalidError as error:
            raise RpcError(REJECTED, str(error)) from None
        if transaction.nonce != self.nonce(sender):
            raise RpcError(WRONG_NONCE, f"the sender's next nonce is {self.nonce(sender)}")
        return sender, self._run(sender, transaction.data, transaction.gas, time)

    def append(
        self, raw: bytes, sender: bytes, outcome: Outcome, time: int, original: Header | None = None
    ) -> None:
        """Seal what `dry_run` has just given; or, when restoring, check it against `original`."""
        code = self._code or outcome.output
        with self.database.writing():
            state_sum = self._sum_after(sender, outcome)
            header = child(
                self.head,
                self._authority.address,
                transaction=raw,
                logs=outcome.logs,
                gas_used=outcome.gas_used,
                state_root=self._write_state(sender, outcome, code),
                time=time,
            )
            if original and original.unsealed != header.unsealed:
                raise HistoryError(f"block {header.number} is not what its transaction gives")
            header = original or header.sealed_by(self._authority)
            store_block(self.database, header.number, Block(header.encoded, raw, outcome.logs))
            if not self._code:
                self.database.put("code", code)
                self.database.put("authority", self._authority.address)
            root = self.database.get("storage root") or b""
            self.database.put("checksum", checksum(state_sum, code, root, header.hash))
        self.head, self._code, self._sum = header, code, state_sum

    def _sum_after(self, sender: bytes, outcome: Outcome) -> int:
        nonce = self.nonce(sender)
        state_sum = self._sum ^ term(sender, nonce) ^ term(sender, nonce + 1)
        for slot, value in dict(outcome.writes).items():
            key = slot.to_bytes(32)
            state_sum ^= term(key, self._slot(slot)) ^ term(key, value)
        return state_sum

    def _write_state(self, sender: bytes, outcome: Outcome, code: bytes) -> bytes:
        sql = self.database.sql
        nodes = _Nodes(self.database)
        storage = HexaryTrie(nodes, self.database.get("storage root") or EMPTY_ROOT)
        for slot, value in outcome.writes:
            key = slot.to_bytes(32)
            sql.execute("INSERT OR REPLACE INTO storage VALUES (?, ?)", (key, value.to_bytes(32)))
            storage[keccak(key)] = pack_one(value) if value else b""
        self.database.put("storage root", storage.root_hash)
        nonce = self.nonce(sender) + 1
        sql.execute("INSERT OR REPLACE INTO nonces VALUES (?, ?)", (sender, nonce.to_bytes(8)))
        accounts = HexaryTrie(nodes, self.head.state_root)
        accounts[keccak(sender)] = pack(nonce, 0, EMPTY_ROOT, NO_CODE)
        accounts[keccak(self.domain.registry)] = pack(1, 0, storage.root_hash, _code_hash(code))
        return bytes(accounts.root_hash)

    def restore(self, block: Block) -> None:
        """Take back a block that this authority sealed. Raises InvalidError and HistoryError."""
        header, _ = verify_seal(block, self.domain)
        if header.number <= self.head.number:
            if header != self.header(header.number):
                raise HistoryError(f"this chain has another block {header.number}")
            return
        if header.number > self.head.number + 1:
            raise InvalidError(f"block {self.head.number + 1} must come first")
        try:
            sender, outcome = self.dry_run(block.transaction, header.time)
        except RpcError as error:
            raise HistoryError(f"block {header.number} does not follow: {error}") from None
        self.append(block.transaction, sender, outcome, header.time, header)

    def dump(self) -> bytes:
        """Every header, transaction, log and storage slot, as plain bytes."""
        with self.database.guarded():
            slots = self.database.sql.execute("SELECT slot, value FROM storage").fetchall()
        return encode((list(self.blocks(1, self.head.number)), slots))
