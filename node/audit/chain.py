"""The ledger as an audit believes it: derived afresh from signed blocks, or read from its URL.

A mirror holds each block and, apart from it, the block's entries. Where one of the two is damaged
the audit says so and goes on with the other, so that the damage hides nothing behind it.

A successor's first blocks carry the earlier ledgers' entries, which the members have signed for.
"""

import asyncio
import os
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path

from fedjury.contracts import abi, database
from fedjury.contracts.blocks import Block, Header, genesis, is_embedded, is_fork
from fedjury.contracts.client.ledger import Client
from fedjury.contracts.ethereum import Log, keccak
from fedjury.contracts.history import FraudProof, derive_entries, verify_seal
from fedjury.contracts.inheritance import Inheritance
from fedjury.contracts.mirror import read_entries
from fedjury.contracts.wire import Transport
from fedjury.node.audit.findings import Findings, Kind
from fedjury.node.audit.untrusted_database import UntrustedDatabase, blob, decoded
from fedjury.node.config.home import Home
from fedjury.node.runtime.text import listed
from fedjury.protocol.codec import decode
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.ledger import Domain, Entry, Moved, Provenance, Settle
from fedjury.protocol.registry import Registry, by_call
from fedjury.protocol.succession import Move, Statement, is_enough, present_ledger, shared, signers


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
    loaded: int = 0
    """The last of the blocks that carry what a successor inherits."""

    def last_block(self, job: bytes) -> int:
        """The number of the last block that bears on a job's rounds."""
        job_entry = self.registry.jobs[job]
        certified = (certificate.position for certificate in job_entry.quorum_certificates.values())
        entered = (at for order in job_entry.provenance_order.values() for at in order.values())
        if not (moved_at := self.registry.moved_at):
            return max([job_entry.entry.block, *self._blocks([*certified, *entered])])
        later = (at for at in (job_entry.started_at, *certified, *entered) if at > moved_at)
        return max([self.loaded, *self._blocks(later)])

    def _blocks(self, positions: Iterable[int]) -> Iterable[int]:
        return (self.entries[position - 1].block for position in positions)


@dataclass(frozen=True)
class _SignedBlock:
    block: Block
    header: Header
    authority: bytes


class LedgerCopy:
    """One stored copy of the ledger."""

    def __init__(
        self,
        path: Path,
        domain: Domain,
        holder: str,
        findings: Findings,
        moves: Sequence[Move] = (),
    ) -> None:
        """Raises FedjuryError if nothing in it can be read."""
        self._domain = present_ledger(domain, moves)
        self._moves = moves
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
        if self._moves:
            parent = self._inherit()
            if not (parent and chain.whole):
                return chain
            number = parent.number + 1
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

    def _inherit(self) -> Header | None:
        """Take what a successor inherits. Return the last block that carries it, if all is well."""
        chain, statement = self._chain, self._moves[-1].statement
        inheritance, inherited, parent = Inheritance(statement), None, None
        while inherited is None and chain.loaded + 1 in self._blocks:
            chain.loaded += 1
            if not (signed := self._authentic(chain.loaded)):
                break
            try:
                inherited = inheritance.take(self._derive(signed, parent))
            except InvalidError as error:
                self._blame_host(chain.loaded, f"the chain's authority sealed it although {error}")
                break
            parent = signed.header
        if inherited is None:
            parent, stored = None, (self._stored.get(n) for n in range(1, len(self._stored) + 1))
            inherited = statement.inherits(list(filter(None, stored)))
            chain.damaged.clear()
            self._findings.skip(
                None, None, "all that the new ledger holds, from its first blocks on"
            )
        try:
            for entries in by_call(inherited or ()):
                self._compare(entries)
                self._take(entries)
        except InvalidError as error:
            self._blame_host(chain.loaded, f"it inherits an entry although {error}")
            parent = None
        chain.whole = parent is not None
        return parent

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
        if isinstance(entries[0].event, Moved):
            self._check_move(entries[0])
        self._chain.registry.apply_call(entries)
        self._chain.entries += entries
        self._position += len(entries)

    def _check_move(self, moved: Entry) -> None:
        chain = self._chain
        statement = Statement.of(chain.registry.ledger, [*chain.entries, moved])
        move = next((move for move in self._moves if move.statement == statement), None)
        if move and is_enough(chain.registry, statement.to_sign, move.signatures):
            names = signers(chain.registry, statement.to_sign, move.signatures)
            self._findings.notes.append(
                f"after block {statement.block} of registry 0x{statement.ledger.registry.hex()}, "
                "the federation moved to registry "
                f"0x{statement.successor.registry.hex()}, which {statement.leader} set up; "
                f"signed by {listed(sorted(names))}"
            )
        else:
            self._flag("altered", "move", (), "too few members' signatures are kept for that move")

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
        host = self._moves[-1].statement.leader if self._moves else self._chain.registry.founder
        answerable = [host] * bool(host)
        self._findings.add("false", "chain block", str(number), detail, answerable, member=host)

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
    mirror: Path,
    domain: Domain,
    holder: str,
    findings: Findings,
    transport: Transport | str = "",
    moves: Sequence[Move] = (),
) -> Chain:
    """Raises FedjuryError."""
    if not (transport or is_embedded(present_ledger(domain, moves))):
        raise FedjuryError("this federation's ledger is an external one; give its URL in --ledger")
    copy = await asyncio.to_thread(LedgerCopy, mirror, domain, holder, findings, moves)
    if transport:
        chain = copy.compare_with(await read_ledger(None, domain, transport, moves))
    else:
        chain = await asyncio.to_thread(copy.verify_blocks)
    for number, move in enumerate(moves):
        past = Home(mirror.parent).past(number).mirror
        if past.exists() and is_embedded(move.statement.ledger):
            before = Findings()
            old = await asyncio.to_thread(LedgerCopy, past, domain, holder, before, moves[:number])
            entries = (await asyncio.to_thread(old.verify_blocks)).entries
            _report_past(
                move.statement, shared(entries, chain.entries), len(entries), before, findings
            )
    return chain


def _report_past(
    statement: Statement, agreed: int, held: int, before: Findings, findings: Findings
) -> None:
    """What the old host did wrong is no fault in the history that the members kept."""
    old, kept = f"registry 0x{statement.ledger.registry.hex()}", statement.entries - 1
    for found in before.found:
        if found.kind == "altered":
            detail = f"in the copy of {old}, {found.detail}"
            findings.add("altered", found.artifact, found.name, detail, found.answerable)
        elif found.kind == "false":
            findings.notes.append(f"on {old}, at block {found.name}, {found.detail}")
    dropped = f", and for {held - agreed} that the members dropped" * (held > agreed)
    findings.notes.append(
        f"the copy of {old} has signed blocks for {agreed} of the {kept} entries kept{dropped}"
    )


async def read_ledger(
    mirror: Path | None, domain: Domain, transport: Transport | str, moves: Sequence[Move] = ()
) -> list[Entry]:
    """All that the ledger has now. Raises FedjuryError."""
    # Without confirmations, or an honest member's copy could be ahead of what is read here.
    reader = Signer(os.urandom(32))
    async with Client.open(
        mirror, domain, reader, transport, confirmations=0, moves=moves
    ) as ledger:
        await ledger.sync()
        return ledger.entries()


def block_hash(folder: Path, number: int | None, past: int | None = None) -> tuple[int, bytes]:
    """Of a home's block, by default its last. `past` counts ledgers from 1. Raises FedjuryError."""
    home, findings = Home(folder), Findings()
    membership = home.membership()
    moves = membership.moves
    if past is not None:
        if not (0 < past <= len(moves) and home.past(past - 1).mirror.exists()):
            raise FedjuryError(f"this site has no copy of such a ledger; {len(moves)} were left")
        home, moves = home.past(past - 1), moves[: past - 1]
    if not is_embedded(present_ledger(membership.domain, moves)):
        raise FedjuryError("this federation's ledger is an external one; give auditors its URL")
    copy = LedgerCopy(home.mirror, membership.domain, membership.name, findings, moves)
    chain = copy.verify_blocks()
    hashes = chain.hashes
    if past is not None:  # Its host may have gone wrong; only what the members kept is vouched for.
        kept = shared(chain.entries, read_entries(Home(folder).mirror))
        hashes = {n: found for n, found in hashes.items() if n <= chain.entries[kept - 1].block}
    if (findings.exit_code and past is None) or not hashes:
        raise FedjuryError(f"{home.mirror} is not in order; `fedjury audit` says why")
    number = number or max(hashes)
    if number not in hashes:
        raise FedjuryError(f"this site has only {max(hashes)} blocks; let its daemon catch up")
    return number, hashes[number]
