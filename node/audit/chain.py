"""The ledger as an audit believes it: derived afresh from signed blocks, or read from its URL.

A mirror holds each block and, apart from it, the block's entries. Where one of the two is damaged
the audit says so and goes on with the other, so that the damage hides nothing behind it.
"""

import asyncio
import os
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from fedjury.contracts import abi, database
from fedjury.contracts.blocks import Block, Header, genesis, is_embedded, is_fork
from fedjury.contracts.ethereum import Log, keccak
from fedjury.contracts.history import FraudProof, derive_entries, verify_seal
from fedjury.contracts.wire import Transport
from fedjury.node.audit.findings import Findings, Kind
from fedjury.node.audit.untrusted_database import UntrustedDatabase, blob, decoded
from fedjury.node.config.home import Home
from fedjury.protocol.codec import decode
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.ledger import Domain, Entry, Provenance, Settle
from fedjury.protocol.registry import Registry, by_call


@dataclass
class Chain:
    registry: Registry
    entries: list[Entry] = field(default_factory=list)
    hashes: dict[int, bytes] = field(default_factory=dict)
    """Of the embedded chain's blocks, by number."""
    damaged: set[int] = field(default_factory=set)
    """Damaged blocks. Their entries may be anyone's work, so they accuse nobody."""
    whole: bool = True
    """False if some entries could not be had at all."""

    def last_block(self, job: bytes) -> int:
        """The number of the last block that bears on a job's rounds."""
        job_entry = self.registry.jobs[job]
        certified = (certificate.entry for certificate in job_entry.quorum_certificates.values())
        entries = (job_entry.entry, *certified, *job_entry.provenance.values())
        return max(entry.block for entry in entries)


@dataclass(frozen=True)
class _SignedBlock:
    block: Block
    header: Header
    authority: bytes


class LedgerCopy:
    """One stored copy of the ledger."""

    def __init__(self, path: Path, domain: Domain, holder: str, findings: Findings) -> None:
        """Raises FedjuryError if nothing in it can be read."""
        self._domain = domain
        self._holder = holder
        self._findings = findings
        with closing(UntrustedDatabase(path, database.FORMAT)) as file:
            file.sql.execute("BEGIN")  # One view of the file, although a daemon may be writing.
            blocks = file.rows("blocks", "number, header, block")
            entries = file.rows("entries", "position, entry")
            self._proofs = file.rows("facts", "value", name="proof")
        self._blocks = {n: row for n, *row in blocks if isinstance(n, int)}
        self._stored = {n: decoded(Entry, entry) for n, entry in entries if isinstance(n, int)}
        self._unreadable = bool(file.damage)
        if file.damage:
            self._flag("altered", path.name, (), f"the ledger's file is damaged ({file.damage})")
        self._chain = Chain(Registry(domain))
        self._position = 1

    def verify_blocks(self) -> Chain:
        """Check the signature of every block and call, and the registry's rules."""
        chain, number = self._chain, 1
        parent: Header | None = None
        while True:
            if number not in self._blocks and not self._stored_for(number):
                later = min((n for n in self._blocks if n > number), default=None)
                if later is None:
                    break
                self._skip(number, later)
                number, parent = later, None
            signed = self._authentic(number)
            try:
                entries = self._derive(signed, parent) if signed else self._stored_for(number)
                if signed:
                    self._compare(entries)
                self._take(entries)
            except InvalidError as error:
                self._give_up(number, signed, error)
                return chain
            number, parent = number + 1, signed.header if signed else None
        if max(self._stored, default=0) >= self._position:
            self._flag("altered", number, (), "this copy has entries that no block holds")
        elif number == 1:
            self._flag("missing", number, (), "this copy of the ledger is empty")
        self._check_fork()
        return chain

    def compare_with(self, entries: Sequence[Entry]) -> Chain:
        """Believe entries just read from the ledger itself, and hold this copy to them."""
        last = max(self._stored, default=0)
        for taken in by_call(entries):
            if self._position <= last:
                self._compare(taken)
            self._take(taken)
        if self._position <= last:
            self._flag("altered", "end", (), "this copy has entries that the ledger does not")
        return self._chain

    def _stored_for(self, number: int) -> list[Entry]:
        entries: list[Entry] = []
        while (entry := self._stored.get(self._position + len(entries))) and entry.block == number:
            entries.append(entry)
        return entries

    def _skip(self, number: int, later: int) -> None:
        """Go on behind blocks of which nothing is left."""
        self._chain.whole = False
        span = f"blocks {number} to {later - 1}" if later > number + 1 else "it"
        self._flag("missing", number, (), f"this copy skips {span}")
        positions = (p for p, entry in self._stored.items() if entry and entry.block >= later)
        self._position = min(positions, default=self._position)

    def _authentic(self, number: int) -> _SignedBlock | None:
        self._chain.damaged.add(number)
        if number not in self._blocks:
            self._flag("missing", number, self._stored_for(number), "only its entries are left")
            return None
        kept_header, kept_block = self._blocks[number]
        try:
            block = decode(Block, blob(kept_block))
            header, authority = verify_seal(block, self._domain)
            if header.number != number:
                raise InvalidError(f"block {header.number} stands in its place")
        except InvalidError as error:
            self._flag("altered", number, self._stored_for(number), str(error))
            return None
        if kept_header != block.header:
            self._flag("altered", number, self._stored_for(number), "its header's copy differs")
        self._chain.damaged.remove(number)
        self._chain.hashes[number] = header.hash
        return _SignedBlock(block, header, authority)

    def _derive(self, signed: _SignedBlock, parent: Header | None) -> list[Entry]:
        block, header = signed.block, signed.header
        parent = genesis(signed.authority) if header.number == 1 else parent
        if parent and self._chain.whole:
            return derive_entries(block, header, parent, signed.authority, self._chain.registry)
        # Behind damage there is no parent, or no count of a sender's calls, to hold it to.
        logs = tuple(Log(*log) for log in block.logs)
        return abi.decode_logs(logs, header.number, keccak(block.transaction))

    def _compare(self, entries: Sequence[Entry]) -> None:
        for position, entry in enumerate(entries, self._position):
            if position not in self._stored:
                self._flag("missing", entry.block, entries, "its entry is not in this copy")
            elif self._stored[position] != entry:
                self._flag("altered", entry.block, entries, "its stored entry differs from it")

    def _take(self, entries: Sequence[Entry]) -> None:
        if not entries:
            raise InvalidError("it has no entry")
        self._chain.registry.apply_call(entries)
        self._chain.entries += entries
        self._position += len(entries)

    def _give_up(self, number: int, signed: _SignedBlock | None, error: Exception) -> None:
        if signed and self._chain.whole and not self._chain.damaged:
            self._blame_host(number, f"the chain's authority sealed it although {error}")
        self._chain.whole = False
        self._findings.skip(None, None, f"all that the ledger holds from block {number} on")

    def _check_fork(self) -> None:
        """A node that saw the host seal two histories has kept both headers."""
        for (saved,) in self._proofs:
            with suppress(InvalidError, ValueError):
                proof = decode(FraudProof, blob(saved))
                if proof.block:
                    number = verify_seal(proof.block, self._domain)[0].number
                    self._findings.skip(None, None, f"block {number}, which this site refused")
                    continue
                one, other = map(Header.decode, proof.headers)
                for header in (one, other):
                    header.sealer(self._domain)
                if is_fork(one, other):
                    self._blame_host(one.number, "the chain's authority sealed two histories")

    def _blame_host(self, number: int, detail: str) -> None:
        founder = tuple(self._chain.registry.members)[:1]
        self._findings.add(
            "false", "chain block", str(number), detail, founder, member="".join(founder)
        )

    def _flag(self, kind: Kind, name: int | str, entries: Sequence[Entry], detail: str) -> None:
        if kind == "missing" and self._unreadable:
            return  # The file's damage has been named.
        call = entries[0].event if entries else None
        job, round = (
            (call.job, call.round) if isinstance(call, Provenance | Settle) else (None, None)
        )
        author = entries[0].author if entries else ""
        self._findings.add(
            kind, "chain block", str(name), detail, [self._holder], job, round, author
        )


async def check_ledger(
    mirror: Path, domain: Domain, holder: str, findings: Findings, transport: Transport | str = ""
) -> Chain:
    """Raises FedjuryError."""
    if not (transport or is_embedded(domain)):
        raise FedjuryError("this federation's ledger is an external one; give its URL in --ledger")
    copy = await asyncio.to_thread(LedgerCopy, mirror, domain, holder, findings)
    if transport:
        return copy.compare_with(await read_ledger(None, domain, transport))
    return await asyncio.to_thread(copy.verify_blocks)


async def read_ledger(
    mirror: Path | None, domain: Domain, transport: Transport | str
) -> list[Entry]:
    """All that the ledger has now. Raises FedjuryError."""
    from fedjury.contracts.client.ledger import Client  # web3 is slow to import.

    # Without confirmations, or an honest member's copy could be ahead of what is read here.
    reader = Signer(os.urandom(32))
    async with Client.open(mirror, domain, reader, transport, confirmations=0) as ledger:
        await ledger.sync()
        return ledger.entries()


def block_hash(folder: Path, number: int | None) -> tuple[int, bytes]:
    """Of a home's block, by default its last. Raises FedjuryError."""
    home, findings = Home(folder), Findings()
    membership = home.membership()
    if membership.host is None:
        raise FedjuryError("this federation's ledger is an external one; give auditors its URL")
    copy = LedgerCopy(home.mirror, membership.domain, membership.name, findings)
    hashes = copy.verify_blocks().hashes
    if findings.exit_code:
        raise FedjuryError(f"{home.mirror} is not in order; `fedjury audit` says why")
    number = number or max(hashes)
    if number not in hashes:
        raise FedjuryError(f"this site has only {max(hashes)} blocks; let its daemon catch up")
    return number, hashes[number]
