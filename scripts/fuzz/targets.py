"""Each target makes real inputs once, and then feeds the product one damaged input for each case.

The product may give a result or a FedjuryError. Anything else escapes, and is a crash.
"""

import base64
import json
import shutil
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import closing, suppress
from pathlib import Path
from random import Random
from typing import Any

from msgspec.structs import replace

from fedjury.contracts import abi, blocks
from fedjury.contracts.client.ledger import Client
from fedjury.contracts.client.rpc import sign_transaction
from fedjury.contracts.embedded.host import EmbeddedChain
from fedjury.contracts.ethereum import Log, Transaction
from fedjury.contracts.wire import to_hex
from fedjury.node.admin.tokens import Card, Invitation
from fedjury.node.audit import access
from fedjury.node.audit.chain import block_hash
from fedjury.node.audit.collect import collect_as_member
from fedjury.node.audit.jobs import audit
from fedjury.node.audit.session import Options
from fedjury.node.audit.trace import trace
from fedjury.node.config import certificates
from fedjury.node.config.endpoints import parse_endpoint
from fedjury.node.config.home import Home, Secret, load
from fedjury.node.config.identity import Identity
from fedjury.node.config.settings import Host
from fedjury.node.harness import digit_sites, in_memory, over_sockets
from fedjury.node.harness.schedules import TINY
from fedjury.node.transport import wire
from fedjury.protocol import messages
from fedjury.protocol.codec import decode, digest, encode
from fedjury.protocol.crypto.keys import Signer
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.job import Privacy
from fedjury.protocol.ledger import Domain
from fedjury.protocol.registry import Registry, by_call
from fedjury.protocol.round.context import RoundContext, RoundStart
from fedjury.protocol.round.state import LocalMember, RoundState, Sender
from fedjury.protocol.round.step import step
from fedjury.protocol.round.timeouts import Tick
from fedjury.protocol.work import Inspection
from fedjury.scripts.fuzz.mutation import mutate, mutate_bytes, mutate_text, mutate_value

Case = Callable[[Random], Awaitable[object]]


class WrongAnswerError(Exception):
    pass


async def frames(folder: Path) -> Case:
    """A frame as it was sent, or a message that its author has altered and signed again."""
    modes: tuple[Privacy, ...] = ("private", "summed")
    cases = [await _frames_of_a_job(folder, privacy) for privacy in modes]
    return lambda chance: chance.choice(cases)(chance)


async def _frames_of_a_job(folder: Path, privacy: Privacy) -> Case:
    sent: dict[bytes, None] = {}
    async with in_memory(digit_sites(folder / "data", 4)) as federation:
        federation.network.tap = lambda source, target, frame: sent.setdefault(frame)
        job = (await federation.run(rounds=1, privacy=privacy, settings=TINY)).job
        signers = {name: node.keyring.identity.signer for name, node in federation.nodes.items()}
        fetchers = {name: node.jobs[job.id].fetcher for name, node in federation.nodes.items()}
        own = {name: await fetcher.own_key() for name, fetcher in fetchers.items()}
    domain, calls, seen = (
        federation.chain.domain,
        list(by_call(federation.chain.entries)),
        list(sent),
    )
    asks = (frame.request for frame in map(wire.read_frame, seen) if isinstance(frame, wire.Ask))
    envelopes = (ask.envelope for ask in asks if isinstance(ask, wire.Deliver))
    told = list(dict.fromkeys(messages.read(domain, e) for e in envelopes if e.round == 1))

    def context(count: int) -> RoundContext | None:
        registry = Registry(domain)
        for entries in calls[:count]:
            registry.apply_call(entries)
        entry = registry.jobs.get(job.id)
        is_open = entry and entry.started_at and not entry.committed_rounds
        return (
            RoundContext(registry, entry, job, RoundStart.first(job)) if entry and is_open else None
        )

    moments = [found for count in range(len(calls)) if (found := context(count))]

    async def case(chance: Random) -> None:
        with suppress(InvalidError):
            frame = wire.read_frame(mutate(chance.choice(seen), chance))
            if isinstance(frame, wire.Ask) and isinstance(frame.request, wire.Deliver):
                messages.read(domain, frame.request.envelope)
        true = chance.choice(told)
        body = mutate(true.envelope.body, chance)
        signature = signers[true.author].sign(
            digest("message", domain, job.id, 1, true.author, body)
        )
        false = messages.read(domain, replace(true.envelope, body=body, signature=signature))
        name = chance.choice([name for name in signers if name != true.author])
        site = LocalMember(name, signers[name], own[name], dict(fetchers[name].keys))
        state = RoundState(chance.choice(moments), site, 0)
        for signed in told[: chance.randint(told.index(true) + 1, len(told))]:
            for version in [false, *[true] * chance.randint(0, 1)] if signed == true else [signed]:
                with suppress(InvalidError):
                    if state.admits(version, Sender(version.author, asked=True)):
                        state.add(version)
                        state.inspections[version.id] = Inspection()
        try:
            for now in (1, 1000):
                step(state, Tick(now, {}))
        except FedjuryError as error:
            raise WrongAnswerError("one member's message halts the job") from error

    return case


async def tokens(folder: Path) -> Case:
    """Text that was damaged on its way, or a damaged body under a true checksum."""
    identity, domain = Identity.from_seed(b"fuzz"), Domain(7, bytes(20))
    host = Host("north", identity.profile(["north.example:7470", "[::1]:1"]), 3)
    request = access.Auditor(1, "office", identity).request
    passed = access.AuditPass(1, domain, bytes(32), host)
    invitation = Invitation(1, domain, host, bytes(32), "west", "https://ledger.example")

    async def case(chance: Random) -> None:
        value = chance.choice((invitation, Card(1, domain, host), request, passed))
        body = mutate(encode(value), chance)
        if isinstance(value, Invitation | Card):
            text, checksum = value.token(), value._checksum(body)
        else:
            text, checksum = access.to_token(value), access._checksum(body)
        prefix = "-".join(text.split("-")[:2])
        forged = f"{prefix}-{base64.urlsafe_b64encode(body + checksum).decode()}"
        text = chance.choice((forged, forged, mutate_text(text, chance)))
        if isinstance(value, Invitation | Card):
            token = value.from_token(text)
            named = token.member if isinstance(token, Card) else token.host
        elif isinstance(value, access.AuditPass):
            named = access.from_token(access.AuditPass, text).host
        else:
            certificates.is_sound(access.from_token(access.AuditRequest, text).certificate)
            return
        if named:
            certificates.is_sound(named.profile.certificate)
            list(map(parse_endpoint, named.profile.endpoints))

    return case


async def _finished_home(folder: Path) -> Home:
    """The host's, after a job. It is made once, so that a case repeats in the same folder."""
    if not (folder / "bundle").exists():
        shutil.rmtree(folder / "homes", ignore_errors=True)
        sites = digit_sites(folder / "data", 3)
        async with over_sockets(sites, folder=folder / "homes") as federation:
            await federation.conclude(
                await federation.submit(rounds=1, settings=TINY, privacy="open")
            )
        await collect_as_member(folder / "homes/site-0", folder / "bundle", Options(offline=True))
    return Home(folder / "homes/site-0")


async def bundles(folder: Path) -> Case:
    """A damaged file, row or cell. However it is damaged, nobody may be found to have lied."""
    options = Options(
        offline=True, block=block_hash((await _finished_home(folder)).folder, None)[1]
    )
    sound, copy = Home(folder / "bundle"), Home(folder / "damaged")

    async def case(chance: Random) -> None:
        shutil.rmtree(copy.folder, ignore_errors=True)
        shutil.copytree(sound.folder, copy.folder)
        for _ in range(chance.choice((1, 1, 3))):
            _damage(copy, chance)
        found = await (audit if chance.random() < 0.7 else trace)(copy.folder, options)
        if false := [finding for finding in found.findings if finding.kind == "false"]:
            raise WrongAnswerError(f"an honest site is accused: {false[0]}")

    return case


def _damage(bundle: Home, chance: Random) -> None:
    model = chance.choice(sorted(bundle.models.iterdir()))
    path = chance.choice([bundle.folder / "bundle.json", model, *[bundle.store, bundle.mirror] * 5])
    data = path.read_bytes()
    if path.suffix != ".sqlite" or chance.random() < 0.15:
        path.write_bytes(mutate(data, chance))
    elif chance.random() < 0.3:  # Where SQLite describes the file, its tables, and each page.
        at = chance.choice(
            (
                chance.randrange(100),
                chance.randrange(4096),
                chance.randrange(len(data) + 1) // 4096 * 4096 + chance.randrange(24),
            )
        )
        path.write_bytes(data[:at] + chance.randbytes(1) + data[at + 1 :])
    else:
        with suppress(sqlite3.Error, ValueError, OverflowError, IndexError):
            _damage_cell(path, chance)


def _damage_cell(path: Path, chance: Random) -> None:
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("PRAGMA synchronous = OFF")
        query = "SELECT name FROM sqlite_master WHERE type = 'table' AND sql NOT LIKE '%ROWID'"
        tables = [name for (name,) in database.execute(query)]
        filled = [name for name in tables if database.execute(f"SELECT 1 FROM {name}").fetchall()]
        rows = database.execute(f"SELECT rowid, * FROM {(table := chance.choice(filled))}")
        row, *values = chance.choice(rows.fetchall())
        place = chance.choice((-1, chance.randrange(len(values))))  # The last is the largest.
        column, value = rows.description[1:][place][0], values[place]
        if chance.random() < 0.1:
            database.execute(f"DELETE FROM {table} WHERE rowid = ?", (row,))
        else:
            changed = (mutate_value(value, chance), row)
            database.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", changed)


async def pages(folder: Path) -> Case:
    """A damaged page, or a damaged block that the host has sealed, at a member and at the host."""
    home = await _finished_home(folder)
    domain, authority = home.membership().domain, Signer(load(home.authority_file, Secret).secret)
    members = [Home(path).identity().signer for path in sorted(home.folder.parent.iterdir())]
    with closing(sqlite3.connect(home.mirror)) as database:
        stored = database.execute("SELECT block FROM blocks ORDER BY number").fetchall()
    chain = [decode(blocks.Block, block) for (block,) in stored]

    def forged(number: int, chance: Random) -> blocks.Block:
        true, header = chain[number], blocks.Header.decode(chain[number].header)
        raw, logs = true.transaction, [Log(*log) for log in true.logs]
        transaction, sender = Transaction.decode(raw, domain.chain_id)
        at, kind = chance.randrange(len(logs)), chance.randrange(5)
        if kind == 0:
            raw = mutate_bytes(raw, chance)
        elif kind == 1:
            signer = next((member for member in members if member.address == sender), authority)
            altered = transaction._replace(data=mutate_bytes(transaction.data, chance))
            raw = sign_transaction(altered, signer, domain.chain_id)
        elif kind == 2:
            logs[at:] = [Log(*log) for log in chance.choice(chain).logs][: chance.randint(0, 2)]
        else:
            logs[at] = Log(logs[at].topic, mutate_bytes(logs[at].data, chance))
        parent = blocks.genesis(authority.address)
        child = blocks.child(
            blocks.Header.decode(chain[number - 1].header) if number else parent,
            authority.address,
            transaction=raw,
            logs=tuple(logs),
            gas_used=header.gas_used,
            state_root=header.state_root,
            time=header.time,
        )
        return blocks.Block(child.sealed_by(authority).encoded, raw, tuple(logs))

    async def case(chance: Random) -> None:
        number = chance.randrange(len(chain))
        last = forged(number, chance) if (is_forged := chance.random() < 0.6) else chain[number]
        tail = encode(blocks.Page((last,), number + 1, chain[number - 1].header * bool(number)))
        sent = [encode(blocks.Page(tuple(chain[:number]), number + 1))] * bool(number)
        sent.append(tail if is_forged else mutate(tail, chance))
        if chance.random() < 0.15:
            await _feed_host(authority, sent, last, chance)
            return
        replies = [_json({"id": 0, "result": to_hex(page)}, chance) for page in sent]

        async def transport(request: bytes) -> bytes:
            if not replies:
                raise ConnectionError
            return replies.pop(0)

        async with Client.open(None, domain, members[1], transport) as client:
            with suppress(FedjuryError):
                while replies:
                    await client.sync()
            client.compare(mutate(encode([chain[0].header, last.header]), chance))
            async for _ in client.follow():
                await client.sync()  # It raises whatever has stopped the client.

    return case


def _json(document: dict[str, Any], chance: Random) -> bytes:
    data = json.dumps({"jsonrpc": "2.0", **document}, default=bytes.hex).encode()
    return mutate(data, chance) if chance.random() < 0.1 else data


async def _feed_host(
    authority: Signer, sent: list[bytes], last: blocks.Block, chance: Random
) -> None:
    """It answers any bytes, and raises nothing."""
    async with EmbeddedChain.open(None, authority, sync_timeout=0) as host:
        query = {"to": to_hex(host.domain.registry), "data": to_hex(abi.encode_query("format"))}
        calls: list[tuple[str, list[object]]] = [
            ("eth_sendRawTransaction", [to_hex(last.transaction)]),
            ("fedjury_blocks", [to_hex(last.header), to_hex(bytes(65)), False]),
            ("eth_getLogs", [{"fromBlock": "0x1", "toBlock": "latest"}]),
            ("eth_getBlockByNumber", ["0x1", False]),
            ("eth_getTransactionCount", [to_hex(authority.address), "latest"]),
            ("eth_call", [query, "latest"]),
        ]
        for page in sent:
            await host.answer(
                _json({"method": "fedjury_restore", "params": [to_hex(page)]}, chance)
            )
        for method, params in chance.choices(calls, k=30):
            request = _json({"method": method, "params": mutate_value(params, chance)}, chance)
            await host.answer(request.replace(b"true", b"false"))  # No long poll.


TARGETS = {target.__name__: target for target in (frames, tokens, bundles, pages)}
