"""A home's ledgers: the present one, the next while a move is made, and those it has left.

A move takes effect when membership.json is written. `finish_move` then puts the files in their
places, and is repeated at each start until it has got through.
"""

import asyncio
import os
import shutil
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from fedjury.contracts import history
from fedjury.contracts.blocks import Page, genesis, is_embedded
from fedjury.contracts.database import Database
from fedjury.contracts.mirror import Mirror, mirrored_ledger, read_entries
from fedjury.contracts.original import mark_original
from fedjury.node.config.home import Home, Secret, load, save
from fedjury.node.config.identity import Keyring
from fedjury.node.config.settings import Host
from fedjury.node.store.database import Store
from fedjury.node.succession.ledgers import Ask
from fedjury.node.succession.messages import GetBlocks, Pledge
from fedjury.node.succession.rollback import roll_back
from fedjury.node.transport.ledger import open_chain, open_external
from fedjury.protocol.codec import decode
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.ledger import Entry
from fedjury.protocol.succession import Move, Statement, registry_of
from fedjury.roles.storage import files


class HomeLedgers:
    """The `Ledgers` of a daemon."""

    def __init__(self, home: Home, keyring: Keyring) -> None:
        membership = home.membership()
        self.home = home
        self.moves = membership.moves
        self.pledge = Pledge(membership.ledger)
        self._first = membership.domain
        self._keyring = keyring
        if home.pledge_file.exists():
            saved = load(home.pledge_file, Pledge)
            self.pledge = saved if saved.ledger == membership.ledger else self.pledge

    def save(self, pledge: Pledge) -> None:
        save(self.home.pledge_file, pledge)
        self.pledge = pledge

    def blocks(self, request: GetBlocks) -> bytes:
        left = [move.statement.ledger for move in self.moves]
        if request.ledger in left:
            mirror = self.home.past(left.index(request.ledger)).mirror
        elif request.ledger == self.pledge.ledger:
            mirror = self.home.mirror
        else:
            raise InvalidError("it knows no such ledger")
        with closing(Database(mirror, None)) as database:
            last = history.last_header(database)
            return history.page_after(database, request.after, last.number if last else 0)

    async def branch(self, ask: Ask) -> list[Entry]:
        ledger, moved = self.pledge.ledger, self.moves[-1].statement if self.moves else None
        parent = None

        def take(page: Page) -> None:
            nonlocal parent
            for block in page.blocks:
                header, authority = history.verify_seal(block, ledger)
                before = parent or genesis(authority)
                with mirror.writing():
                    mirror.append(
                        history.derive_entries(block, header, before, authority, mirror.registry)
                    )
                parent = header

        async with Mirror.open(None, self._first, moved) as mirror:
            height = 0
            while (page := decode(Page, await ask(GetBlocks(ledger, height)))).blocks:
                try:
                    await mirror.run(take, page)
                except InvalidError:
                    break  # A branch ends at its last valid block.
                height += len(page.blocks)
            return mirror.entries()

    async def set_up(self, entries: Sequence[Entry], external: bool) -> list[Entry]:
        from fedjury.contracts.client import successor  # It needs the EVM.

        following, name = self.home.next, self._keyring.name
        if external:
            async with open_external(following) as transport:
                signer = self._keyring.identity.signer
                return await successor.set_up(transport, signer, self._first, entries, name)
        _remove(following.chain)
        authority = Signer(os.urandom(32))
        save(following.authority_file, Secret(1, authority.secret))
        async with open_chain(following, authority) as chain:
            return await successor.set_up(chain, authority, self._first, entries, name)

    async def check(self, statement: Statement, inherited: Sequence[Entry]) -> None:
        if is_embedded(statement.successor):
            return
        if not self.home.next.access_file.exists():
            raise FedjuryError(
                "the members have moved to an external ledger; give its URL with "
                f"`fedjury move DIR --to {statement.leader} --ledger URL`"
            )
        from fedjury.contracts.client import successor  # It needs the EVM.

        async with open_external(self.home.next) as transport:
            signer = self._keyring.identity.signer
            await successor.check(transport, signer, self._first, statement, inherited)

    async def adopt(self, move: Move, inherited: Sequence[Entry]) -> None:
        statement, following = move.statement, self.home.next
        following.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        _remove(following.mirror)
        async with Mirror.open(following.mirror, self._first, statement) as mirror:

            def fill() -> None:
                with mirror.writing():
                    mirror.inherit(inherited)

            await mirror.run(fill)
        await asyncio.to_thread(files.sync, following.mirror)
        host = None
        if is_embedded(statement.successor):
            leader = registry_of(self._first, inherited).members[statement.leader]
            host = Host(leader.name, leader.profile, len(inherited))
        membership = replace(self.home.membership(), host=host, moves=(*self.moves, move))
        save(self.home.membership_file, membership)


def finish_move(home: Home) -> None:
    """The caller holds the home's lock. Raises FedjuryError."""
    membership, following = home.membership(), home.next
    if not membership.moves:
        return
    past = home.past(len(membership.moves) - 1)
    if mirrored_ledger(following.mirror) != membership.ledger:
        return
    if home.mirror.exists():
        with closing(Store(home.store)) as store:
            own, inherited = read_entries(home.mirror), read_entries(following.mirror)
            roll_back(store, membership.name, membership.domain, own, inherited)
        _remove(home.chain)  # The mirror has its blocks, and without its key it seals no more.
        home.authority_file.unlink(missing_ok=True)
        home.access_file.unlink(missing_ok=True)
        _put(home.mirror, past.mirror)
    if membership.host is None:
        _put(following.access_file, home.access_file)
    elif membership.host.name == membership.name:
        _put(following.authority_file, home.authority_file)
        _put(following.chain, home.chain)
        mark_original(home.chain)
    _put(following.mirror, home.mirror)
    shutil.rmtree(following.folder)


def _put(source: Path, target: Path) -> None:
    if not source.exists():
        return
    if source.suffix == ".sqlite":
        with closing(Database(source, "--")) as database:
            if database.blob("PRAGMA wal_checkpoint(TRUNCATE)"):
                raise FedjuryError(f"another program is reading {source}; start again later")
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    files.move(source, target, durable=True)
    _remove(source)


def _remove(database: Path) -> None:
    for suffix in ("-wal", "-shm", ""):
        database.with_name(database.name + suffix).unlink(missing_ok=True)
