"""The embedded chain: a real Ethereum chain, durable, and unmoved by whatever it is sent."""

import asyncio
import json
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
import rlp
from hypothesis import given, settings
from hypothesis import strategies as st

from fedjury.contracts import abi
from fedjury.contracts.blocks import CALL_GAS, Block, Header, Page, genesis
from fedjury.contracts.client.ledger import Client, deploy
from fedjury.contracts.client.rpc import sign_transaction
from fedjury.contracts.embedded import methods
from fedjury.contracts.embedded.host import EmbeddedChain
from fedjury.contracts.ethereum import Log, Transaction, keccak
from fedjury.contracts.mirror import read_entries
from fedjury.contracts.wire import from_hex, to_hex
from fedjury.protocol.codec import decode
from fedjury.protocol.errors import FedjuryError, InvalidError
from fedjury.protocol.ledger import Change, Provenance, RefusedError, Remove, Vote
from tests.contracts.host import AUTHORITY, Host, eventually, found
from tests.contracts.members import invite, key, profile, settle, submit, word
from tests.contracts.networks import ROOT


async def ask(chain, method, *params):
    request = {"jsonrpc": "2.0", "id": 7, "method": method, "params": params}
    return json.loads(await chain.answer(json.dumps(request).encode()))


async def view(chain, name, *arguments):
    query = {
        "to": to_hex(chain.domain.registry),
        "data": to_hex(abi.encode_query(name, *arguments)),
    }
    reply = await ask(chain, "eth_call", query, "latest")
    return abi.decode_answer(name, from_hex(reply["result"]))


@pytest.fixture
async def chain(tmp_path, founded_chains):
    shutil.copy(founded_chains / "ab", tmp_path / "chain")
    async with EmbeddedChain.open(tmp_path / "chain", AUTHORITY) as chain:
        for name in "ab":  # It is a copy, so it waits for them.
            async with Client.open(None, chain.domain, key(name), chain.answer) as member:
                await member.sync()
        yield chain


@pytest.fixture
async def client(chain, tmp_path):
    async with Client.open(tmp_path / "a", chain.domain, key("a"), chain.answer) as client:
        await client.send(submit("job", "a"))
        yield client


async def test_py_evms_own_chain_imports_the_blocks(chain, client, monkeypatch):
    from eth.chains.base import Chain
    from eth.consensus.clique import CliqueApplier, CliqueConsensusContext
    from eth.db.atomic import AtomicDB
    from eth.vm.forks.london import LondonVM
    from eth.vm.forks.london.blocks import LondonBlock, LondonBlockHeader, LondonTransactionBuilder

    await client.send(Provenance(word("job"), 1, b"data", b"model"))
    await client.send(settle(chain.domain, "job", 1, "close", "a", "a"))
    await client.send(Change(profile("new a")))  # clears a slot, and so earns a refund
    blocks, _ = decode(tuple[list[Block], list], await chain.dump())
    # py-evm wants rising timestamps; EIP-225 with a period of zero allows equal ones.
    monkeypatch.setattr(LondonVM, "validate_header", classmethod(lambda *_: None))
    # Clique has no reward, but py-evm would still make an empty account to pay zero into.
    monkeypatch.setattr(LondonVM, "_assign_block_rewards", lambda *_: None)
    reference = Chain.configure(
        vm_configuration=CliqueApplier().amend_vm_configuration(((0, LondonVM),)),
        consensus_context_class=CliqueConsensusContext,
        chain_id=chain.domain.chain_id,
    ).from_genesis_header(
        AtomicDB(), rlp.decode(genesis(AUTHORITY.address).encoded, LondonBlockHeader)
    )
    for block in blocks:
        header = rlp.decode(block.header, LondonBlockHeader)
        transactions = [LondonTransactionBuilder.decode(block.transaction)]
        imported = reference.import_block(LondonBlock(header, transactions)).imported_block
        assert imported.hash == keccak(block.header)
        reference.get_vm(header).validate_seal_extension(header, ())
    assert reference.get_canonical_head().block_number == 7


async def test_a_trainers_list_is_read_back_by_index(chain, client):
    await client.send(settle(chain.domain, "job", 1, "close", "a", "a"))
    await client.send(settle(chain.domain, "job", 1, "record", "a", "a"))
    for round in (2, 1):
        await client.send(Provenance(word("job"), round, b"data", b"model %d" % round))
    assert await view(chain, "memberOf", key("a").address) == ("a",)
    assert await view(chain, "provenanceCount", "a") == (2,)
    assert await view(chain, "provenanceCount", "b") == (0,)
    job, round, height, payload = await view(chain, "provenanceAt", "a", 1)
    assert (job, round, payload) == (word("job"), 1, keccak(keccak(b"data") + keccak(b"model 1")))
    (log,) = (await ask(chain, "eth_getLogs", {"fromBlock": hex(height)}))["result"]
    content = [Log(from_hex(log["topics"][0]), from_hex(log["data"]))]
    assert abi.decode_logs(content, height, from_hex(log["transactionHash"])) == [
        client.mirror.record("a", 1)
    ]
    assert (await ask(chain, "eth_getBlockByNumber", "latest", False))["result"]["hash"] == log[
        "blockHash"
    ]


async def test_the_dump_has_transactions_logs_and_storage(chain, client):
    await client.send(Provenance(word("job"), 1, b"a marked value", b""))
    dump = await chain.dump()
    assert dump.count(b"a marked value") == 2
    assert dump.count(keccak(keccak(b"a marked value") + keccak(b""))) == 1


async def test_only_successful_registry_calls_get_a_block(chain):
    registry, chain_id = chain.domain.registry, chain.domain.chain_id
    data = abi.encode_call(Vote(invite("c")))
    good = Transaction(1, 0, CALL_GAS, registry, 0, data)
    bad = [
        sign_transaction(good._replace(nonce=0), key("stranger"), chain_id),
        sign_transaction(good._replace(to=b"", data=abi.BYTECODE), AUTHORITY, chain_id),
        sign_transaction(good, key("a"), chain_id + 1),
        *(
            sign_transaction(good._replace(**change), key("a"), chain_id)
            for change in (
                {"nonce": 0},
                {"nonce": 2},
                {"value": 1},
                {"gas": 30_000},
                {"to": key("b").address},
                {"data": data + b"\0"},
                {"data": abi.encode_query("memberCount")},
                {"data": abi.encode_call(Vote(Remove("nobody")))},
            )
        ),
    ]
    before = await chain.dump()
    for raw in bad:
        assert "error" in await ask(chain, "eth_sendRawTransaction", to_hex(raw))
    assert await chain.dump() == before
    assert "result" in await ask(
        chain, "eth_sendRawTransaction", to_hex(sign_transaction(good, key("a"), chain_id))
    )


async def test_a_poll_at_the_head_needs_the_chains_thread_only_for_the_next_block(chain):
    head, run, turns = chain._methods.chain.head, chain._run, []
    chain._run = lambda work: turns.append(work) or run(work)
    poll = asyncio.create_task(ask(chain, "fedjury_blocks", to_hex(head.encoded), "0x", True))
    await asyncio.sleep(0)
    data = abi.encode_call(Vote(invite("c")))
    call = Transaction(1, 0, CALL_GAS, chain.domain.registry, 0, data)
    raw = sign_transaction(call, key("a"), chain.domain.chain_id)
    await ask(chain, "eth_sendRawTransaction", to_hex(raw))
    page = decode(Page, from_hex((await poll)["result"]))
    assert [block.transaction for block in page.blocks] == [raw]
    assert len(turns) == 2


async def test_only_the_authority_founds_an_empty_chain():
    async with EmbeddedChain.open(None, AUTHORITY) as chain:
        raw = sign_transaction(
            Transaction(0, 0, CALL_GAS, b"", 0, b"\0"), key("a"), chain.domain.chain_id
        )
        assert "error" in await ask(chain, "eth_sendRawTransaction", to_hex(raw))
        with pytest.raises(RefusedError, match="1 to 64 characters"):
            await deploy(chain.answer, AUTHORITY, "", profile("a"))
        assert chain.height == 0


async def test_time_follows_the_hosts_clock_and_never_goes_back():
    now = 5000
    async with EmbeddedChain.open(None, AUTHORITY, clock=lambda: now) as chain:
        await found(chain.answer, "a")
        async with Client.open(None, chain.domain, key("a"), chain.answer) as client:
            for now in (5000.2, 5000.9, 1400, 8600):
                await client.send(Change(profile("a", (f"host:{now}",))))
            assert [entry.time for entry in client.entries()] == [5000] * 4 + [8600]


async def test_a_member_that_writes_too_fast_has_to_wait(monkeypatch):
    monkeypatch.setattr(methods, "BURST_BYTES", 300_000)
    now = 5000
    async with EmbeddedChain.open(None, AUTHORITY, clock=lambda: now) as chain:
        await found(chain.answer, "a")
        async with Client.open(None, chain.domain, key("a"), chain.answer) as client:
            await client.send(submit("first", "a", sealed=bytes(100_000)))
            second = asyncio.create_task(client.send(submit("second", "a", sealed=bytes(100_000))))
            await eventually(lambda: "faster than" in client.trouble)
            now += 60
            await second


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=9)
    | st.sampled_from(["latest", "0x", "0x1", "-0x1", "0x" + "f" * 99])
    | st.binary(max_size=70).map(to_hex),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["to", "data", "from", "fromBlock", "toBlock"]), inner)
    ),
    max_leaves=5,
)
METHODS = """eth_call eth_getLogs eth_getBlockByNumber eth_getTransactionCount other
eth_sendRawTransaction fedjury_blocks fedjury_restore"""


def test_any_request_gets_an_answer():
    with asyncio.Runner() as runner:
        opened = EmbeddedChain.open(None, AUTHORITY)
        chain = runner.run(opened.__aenter__())
        runner.run(found(chain.answer, "a"))
        calls = st.fixed_dictionaries(
            {
                "id": st.just(1) | JSON,
                "method": st.sampled_from(METHODS.split()),
                "params": st.lists(JSON, max_size=3),
            }
        )

        @settings(derandomize=True, max_examples=400, deadline=None, database=None)
        @given(st.binary() | calls.map(json.dumps).map(str.encode))
        def answered(request):
            assert {"result", "error"} & json.loads(runner.run(chain.answer(request))).keys()

        try:
            answered()
            assert chain.height == 1
        finally:
            runner.run(opened.__aexit__(None, None, None))


async def test_deep_and_long_requests_are_refused(chain):
    deep = b"[" * 1_000_000
    nested_rlp = b""
    for _ in range(3000):
        nested_rlp = rlp.codec.length_prefix(len(nested_rlp), 0xC0) + nested_rlp
    for request in (deep, b'{"method":"eth_call","params":' + deep, b'{"x":' + deep, b" " * 2**23):
        assert "error" in json.loads(await chain.answer(request))
    assert "error" in await ask(chain, "eth_sendRawTransaction", to_hex(nested_rlp))


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [("embedded.host", "web3"), ("client.ledger", "web3"), ("client.web3_rpc", "eth")],
)
def test_loading_a_side_keeps_the_stack_safe_and_leaves_the_other_out(module, unwanted):
    script = f"""
import json, sys, fedjury.contracts.mirror, fedjury.contracts.history
assert not {{"web3", "eth"}} & sys.modules.keys()
import fedjury.contracts.{module}
assert "{unwanted}" not in sys.modules and sys.getrecursionlimit() == 1000
try:
    json.loads("[" * 1_000_000)
except RecursionError:
    print("survived")
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "survived\n"


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(st.data())
def test_a_damaged_value_is_refused_or_reads_as_something_else(data):
    domain = Host.domain
    call = data.draw(
        st.sampled_from(
            [
                submit("job", "abç"),
                Change(profile("a")),
                settle(domain, "job", 1, "close", "a", "ab"),
            ]
        )
    )
    calldata = abi.encode_call(call)
    raw = sign_transaction(
        Transaction(3, 0, 9, domain.registry, 0, calldata), key("a"), domain.chain_id
    )
    sound, read = data.draw(
        st.sampled_from(
            [
                (calldata, abi.decode_call),
                (raw, lambda raw: Transaction.decode(raw, domain.chain_id)),
                (genesis(AUTHORITY.address).encoded, Header.decode),
            ]
        )
    )
    start = data.draw(st.integers(0, len(sound) - 1))
    damaged = (
        sound[:start]
        + data.draw(st.binary(max_size=3))
        + sound[start + data.draw(st.integers(0, 3)) :]
    )
    original = read(sound)
    try:
        assert (read(damaged) == original) == (damaged == sound)
    except InvalidError:
        assert damaged != sound


WRITER = """
import asyncio, itertools, pathlib, sys
from fedjury.contracts.client.ledger import Client
from fedjury.contracts.embedded.host import EmbeddedChain
from tests.contracts.host import AUTHORITY, found
from tests.contracts.members import key, submit

async def main(folder):
    async with EmbeddedChain.open(folder / "chain", AUTHORITY) as chain:
        if not chain.height:
            await found(chain.answer, "a")
        async with Client.open(folder / "mirror", chain.domain, key("a"), chain.answer) as client:
            for number in itertools.count():
                await client.send(submit(f"job {number}", "a"))
                print(number, flush=True)

asyncio.run(main(pathlib.Path(sys.argv[1])))
"""


async def test_kill_9_loses_nothing_and_repeated_sends_add_nothing(tmp_path):
    for stop in (5, 17, 30):
        command = [sys.executable, "-c", WRITER, tmp_path]
        with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE) as writer:
            try:
                assert stop in map(int, writer.stdout)
                assert len(read_entries(tmp_path / "mirror")) > 2 * stop  # while it writes
            finally:
                writer.kill()
    async with (
        EmbeddedChain.open(tmp_path / "chain", AUTHORITY) as chain,
        Client.open(None, chain.domain, key("a"), chain.answer) as client,
    ):
        await client.sync()
        calls = [entry.event for entry in client.entries()[1::2]]
        assert len(calls) > 30
        assert calls == [submit(f"job {number}", "a") for number in range(len(calls))]
        mirrored = read_entries(tmp_path / "mirror")
        assert client.entries()[: len(mirrored)] == mirrored


@pytest.mark.parametrize("side", ["host", "member"])
async def test_a_full_disk_is_named_and_loses_nothing(chain, client, side):
    async def limit(pages):
        statement = f"PRAGMA max_page_count = {pages}"
        if side == "host":
            await chain._run(
                lambda: chain._methods.chain.database.sql.execute(statement).fetchall()
            )
        else:
            client.mirror.database.sql.execute(statement).fetchall()

    await limit(1)
    call = Provenance(word("job"), 1, b"data", bytes(50_000))
    sending = asyncio.create_task(client.send(call))
    await eventually(lambda: "disk is full" in client.trouble)
    await limit(10**6)
    await sending
    assert [entry.event for entry in client.entries()].count(call) == 1


async def test_a_file_of_another_kind_is_refused_and_left_alone(chain, client, tmp_path):
    with pytest.raises(FedjuryError, match="another key"):
        await EmbeddedChain.open(tmp_path / "chain", key("other")).__aenter__()
    other = type(chain.domain)(1, bytes(20))
    with pytest.raises(FedjuryError, match="another federation"):
        await Client.open(tmp_path / "a", other, key("a"), chain.answer).__aenter__()
    with closing(sqlite3.connect(tmp_path / "newer")) as newer:
        newer.execute("PRAGMA user_version = 2")
    with pytest.raises(FedjuryError, match="newer fedjury"):
        read_entries(tmp_path / "newer")
    (tmp_path / "text").write_text("not a database" * 20)
    with pytest.raises(FedjuryError, match="is damaged"):
        await EmbeddedChain.open(tmp_path / "text", AUTHORITY).__aenter__()
    assert (tmp_path / "text").read_text() == "not a database" * 20
