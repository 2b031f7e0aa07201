"""The embedded chain's host can stall, but whatever else it does is noticed and proved."""

import asyncio
import json
import random
import shutil
from contextlib import AsyncExitStack

import psutil
import pytest
from eth_abi import encode as abi_encode
from msgspec.structs import replace

from fedjury.contracts import abi
from fedjury.contracts.blocks import CALL_GAS, Block, Header, Page, child
from fedjury.contracts.client.ledger import Client
from fedjury.contracts.client.rpc import sign_transaction
from fedjury.contracts.ethereum import HALF_ORDER, Log, Transaction, keccak
from fedjury.contracts.original import mark_original
from fedjury.contracts.wire import OutageError, to_hex
from fedjury.protocol.codec import decode, encode
from fedjury.protocol.ledger import Approve, Change, HistoryError, Remove, Vote
from tests.contracts.host import AUTHORITY, Host, eventually
from tests.contracts.members import key, profile, submit, word

DOMAIN = Host.domain


@pytest.fixture
async def host(tmp_path, founded_chains):
    """Three members and a running job, in 6 blocks. `backup` is a copy of the chain."""
    host = Host()
    shutil.copy(founded_chains / "abc", tmp_path / "chain")
    await host.start(tmp_path / "chain", rash=True)
    async with Client.open(None, DOMAIN, key("a"), host) as client:
        await client.send(submit("job", "a"))
    await host.stop()
    shutil.copy(tmp_path / "chain", tmp_path / "backup")
    await host.start(tmp_path / "chain", rash=True)
    yield host
    await host.stop()


@pytest.fixture
async def member(host, tmp_path):
    async with AsyncExitStack() as stack:

        async def member(name, connection=host):
            return await stack.enter_async_context(
                Client.open(tmp_path / name, DOMAIN, key(name), connection)
            )

        yield member


async def halts(client, reason):
    with pytest.raises(HistoryError, match=reason):
        async for _ in client.follow():
            pass


async def fork(host, tmp_path, blocks):
    """A second host with the same key, which has sealed other blocks after the backup's."""
    twin = Host()
    await twin.start(tmp_path / "backup", rash=True)
    async with Client.open(None, DOMAIN, key("c"), twin) as client:
        for number in range(blocks):
            await client.send(submit(f"forked {number}", "ac"))
    return twin


async def test_a_client_opens_and_sends_while_the_host_is_down(host, member, tmp_path):
    await host.stop()
    client = await member("b")
    assert list(await anext(client.follow())) == []
    sending = asyncio.create_task(client.send(submit("next", "b")))
    await eventually(lambda: "host is down" in client.trouble)
    with pytest.raises(OutageError, match="host is down"):
        await client.sync()
    await host.start(tmp_path / "chain", rash=True)
    await sending
    await eventually(lambda: not client.trouble)


async def test_a_call_whose_answer_was_lost_lands_once(host, member):
    lost = []

    async def lossy(request):
        answer = await host(request)
        if b"sendRaw" in request and not lost:
            lost.append(request)
            raise ConnectionError("the link broke")
        return answer

    client = await member("b", lossy)
    await client.send(submit("next", "ab"))
    assert lost and host.chain.height == 7


async def test_a_call_that_crosses_a_change_of_keys_is_sent_with_the_new_one(host, member):
    async def switching(request):
        answer = await host(request)
        if b"not a member" in answer:
            client.signer = key("new b")
        return answer

    client = await member("b", switching)
    await asyncio.gather(client.send(Change(profile("new b"))), client.send(submit("next", "ab")))
    assert client.entries()[-1].sender == key("new b").address


async def test_peers_on_two_forks_all_halt_with_proof(host, member, tmp_path):
    twin = await fork(host, tmp_path, blocks=3)
    behind, ahead, bystander = await member("a"), await member("b", twin), await member("c")
    await behind.send(submit("honest", "ab"))
    await ahead.sync()
    ahead.compare(behind.head())
    bystander.compare(ahead.head())
    behind.compare(bystander.head())
    for client in (ahead, bystander, behind):
        await halts(client, "two histories, which differ at block 7")
        first, second = map(Header.decode, client.proof.headers)
        assert first != second and first.number == second.number == 7
        assert first.sealer(DOMAIN) == second.sealer(DOMAIN) == AUTHORITY.address
    await twin.stop()
    with pytest.raises(HistoryError):
        await (await member("a")).send(Approve(word("job")))  # also after a restart


async def test_nothing_is_committed_on_the_event_loop(commits, host, tmp_path):
    twin = await fork(host, tmp_path, blocks=1)
    async with Client.open(tmp_path / "a", DOMAIN, key("a"), host) as client:
        await client.send(submit("honest", "ab"))
        client.compare(encode([(await all_blocks(twin))[-1].header]))
        await halts(client, "signed proof is in")
    await twin.stop()
    assert commits == {"ledger", "mirror"}


async def test_an_unsigned_error_halts_nobody_as_a_relay_could_have_made_it_up(host, member):
    errors = [json.dumps({"error": {"code": -32601}}).encode(), b"nonsense"] * 2

    async def relay(request):
        return errors.pop() if errors else await host(request)

    await (await member("a", relay)).send(submit("next", "ab"))
    assert not errors


@pytest.mark.parametrize("length", [1, 2, 3])
async def test_a_rewritten_chain_is_noticed(host, member, tmp_path, length):
    await (await fork(host, tmp_path, length)).stop()
    client = await member("a")
    await client.send(submit("first", "ab"))
    await client.send(submit("second", "ab"))
    await host.start(tmp_path / "backup", rash=True)
    await halts(client, "two histories")
    assert client.entries()[-1].event == submit("second", "ab")


async def test_nothing_that_a_peer_can_make_up_halts_a_member(host, member):
    client = await member("a")
    await client.sync()
    old = client.head()
    await client.send(submit("next", "ab"))
    (genuine,) = map(Header.decode, decode(list[bytes], client.head()))
    seal = genuine.extra[-65:]
    mirrored = (2 * HALF_ORDER + 1 - int.from_bytes(seal[32:64])).to_bytes(32)
    bent = genuine._replace(extra=genuine.extra[:-33] + mirrored + bytes([seal[64] ^ 1]))
    lies = [bent, genuine._replace(time=1), genuine._replace(time=1).sealed_by(key("b"))]
    rng = random.Random(0)
    for head in (
        *(encode([lie.encoded]) for lie in lies),
        *(encode([genuine.encoded, lie.encoded]) for lie in lies),
        *(rng.randbytes(size) for size in range(0, 2000, 7)),
        encode([genuine.encoded] * 2),
        encode([*decode(list[bytes], old), genuine.encoded]),
        b"\x91" * 1000,
        old,
    ):
        client.compare(head)
    await client.send(submit("still going", "ab"))
    assert client.proof is None


def log(event, types, author, sender, time, *fields):
    listed = ",".join(["(string,address,uint64)", *types])
    data = abi_encode(["(string,address,uint64)", *types], [(author, sender, time), *fields])
    return Log(keccak(f"{event}({listed})".encode()), data)


def forgery(kind, parent, blocks):
    """A transaction, and logs that the contract would not give for it."""

    def signed(name, call):
        data = abi.encode_call(call)
        return sign_transaction(
            Transaction(0, 0, CALL_GAS, DOMAIN.registry, 0, data), key(name), DOMAIN.chain_id
        )

    def vote(author, sender, member):
        return log("Remove", ["string"], author, key(sender).address, parent.time, member)

    carried = log("Carried", [], "b", key("b").address, parent.time)
    return {
        "did not sign": (signed("b", Vote(Remove("c"))), [vote("b", "b", "a")]),
        "name its sender": (signed("b", Vote(Remove("c"))), [vote("a", "a", "c")]),
        "author or outcome": (signed("b", Vote(Remove("c"))), [vote("a", "b", "c")]),
        "not what the rules give": (signed("b", Vote(Remove("c"))), [vote("b", "b", "c"), carried]),
        "not a member": (signed("x", Vote(Remove("c"))), [vote("b", "x", "c")]),
        "repeats a transaction": (blocks[1].transaction, [Log(*item) for item in blocks[1].logs]),
    }[kind]


def serving(page):
    async def transport(request):
        return json.dumps({"result": to_hex(encode(page))}).encode()

    return transport


async def all_blocks(host):
    return decode(tuple[tuple[Block, ...], list], await host.chain.dump())[0]


@pytest.mark.parametrize(
    "kind",
    [
        "did not sign",
        "name its sender",
        "author or outcome",
        "not what the rules give",
        "not a member",
        "repeats a transaction",
    ],
)
async def test_the_host_cannot_forge(host, member, kind):
    blocks = await all_blocks(host)
    parent = Header.decode(blocks[-1].header)
    transaction, logs = forgery(kind, parent, blocks)
    content = {"transaction": transaction, "logs": tuple(logs), "gas_used": 1, "time": parent.time}
    header = child(parent, AUTHORITY.address, state_root=bytes(32), **content).sealed_by(AUTHORITY)
    forged = Block(header.encoded, transaction, tuple(logs))
    client = await member("a", serving(Page((*blocks, forged), 7)))
    await halts(client, f"sealed block 7 although .*{kind}")
    assert client.proof.block == forged
    assert client.entries()[-1].block == 6


@pytest.mark.parametrize("part", ["logs", "transaction", "header"])
async def test_a_block_that_the_authority_did_not_seal_is_only_an_outage(host, member, part):
    *sound, last = await all_blocks(host)
    impostor = Header.decode(last.header).sealed_by(key("b")).encoded
    changes = {"logs": last.logs[:1], "transaction": sound[-1].transaction, "header": impostor}
    client = await member("a", serving(Page((*sound, replace(last, **{part: changes[part]})), 6)))
    await eventually(lambda: "not valid" in client.trouble)
    assert client.proof is None and client.entries()[-1].block == 5


@pytest.mark.parametrize("copy", ["backup", "nothing"])
async def test_a_host_that_lost_blocks_gets_them_back_before_it_seals(
    host, member, tmp_path, copy, monkeypatch
):
    monkeypatch.setattr("fedjury.contracts.history.PAGE_BLOCKS", 4)
    async with Client.open(tmp_path / "b", DOMAIN, key("b"), host) as ahead:
        for number in range(9):  # more than a page
            await ahead.send(submit(f"job {number}", "ab"))
    before = await all_blocks(host)
    await host.start(tmp_path / copy, sync_timeout=600)
    unaware, _ = await member("a"), await member("c")
    sending = asyncio.create_task(unaware.send(submit("after the loss", "ab")))
    assert not (await asyncio.wait([sending], timeout=0.3))[0]
    ahead = await member("b")
    await sending
    assert (await all_blocks(host))[:-1] == before
    await ahead.sync()
    assert ahead.entries() == unaware.entries()


async def test_a_reopened_chain_goes_on_without_a_member_that_stays_away(host, member, tmp_path):
    await host.start(tmp_path / "chain", sync_timeout=0.2)
    client = await member("a")
    sending = asyncio.create_task(client.send(submit("next", "ab")))
    await eventually(lambda: "waits for another member" in client.trouble)
    await member("b")
    await sending
    assert host.chain.height == 7


async def test_a_machine_that_boots_from_a_snapshot_loses_no_block(
    host, member, tmp_path, monkeypatch
):
    await host.stop()
    shutil.copy(tmp_path / "chain", tmp_path / "later")  # The file itself plays the snapshot.
    await host.start(tmp_path / "later", rash=True)
    async with Client.open(tmp_path / "c", DOMAIN, key("c"), host) as ahead:
        await ahead.send(submit("seen only by c", "ac"))
    before, booted = await all_blocks(host), psutil.boot_time()
    monkeypatch.setattr(psutil, "boot_time", lambda: booted + 3600)
    await host.start(tmp_path / "chain", sync_timeout=0)
    client, behind = await member("a"), await member("b")
    await behind.sync()
    sending = asyncio.create_task(client.send(submit("next", "ab")))
    await eventually(lambda: sending.done() or "perhaps from a snapshot" in client.trouble)
    assert host.chain.height == 6
    await member("c")
    await sending
    assert (await all_blocks(host))[:-1] == before


async def test_an_operator_can_vouch_for_a_copy(host, member, tmp_path):
    mark_original(tmp_path / "backup")
    await host.start(tmp_path / "backup", sync_timeout=0)
    client, _ = await member("a"), await member("b")
    await client.send(submit("next", "ab"))
    assert host.chain.height == 7


@pytest.mark.parametrize("copied", ["to another name", "over the file"])
async def test_a_backup_seals_nothing_until_every_member_has_shown_its_head(
    host, member, tmp_path, copied
):
    async with Client.open(tmp_path / "c", DOMAIN, key("c"), host) as ahead:
        await ahead.send(submit("seen only by c", "ac"))
    before, path = await all_blocks(host), tmp_path / "backup"
    await host.stop()
    if copied == "over the file":
        path = shutil.copyfile(path, tmp_path / "chain")
    for _ in range(2):  # A restart does not make it forget that it is a copy.
        await host.start(path, sync_timeout=0)
        async with Client.open(None, DOMAIN, key("b"), host) as behind:
            await behind.sync()
    client, _ = await member("a"), await member("b")
    sending = asyncio.create_task(client.send(submit("next", "ab")))
    await eventually(lambda: "waits for all 3 members to show" in client.trouble)
    assert host.chain.height == 6
    await member("c")
    await sending
    assert (await all_blocks(host))[:-1] == before


async def restore(host, blocks):
    page = to_hex(encode(Page(tuple(blocks), len(blocks))))
    request = {"method": "fedjury_restore", "params": [page]}
    return json.loads(await host(json.dumps(request).encode()))


async def test_a_chain_is_restored_from_its_own_blocks_but_not_from_false_ones(host):
    blocks = await all_blocks(host)
    fresh = Host()
    await fresh.start(None)
    for false in ([replace(blocks[0], transaction=blocks[1].transaction)], blocks[1:]):
        assert "error" in await restore(fresh, false)
    assert (await restore(fresh, blocks))["result"] == 6
    assert await fresh.chain.dump() == await host.chain.dump()
    await fresh.stop()


async def test_restored_blocks_renew_the_wait_of_a_call_that_is_already_waiting(
    host, tmp_path, monkeypatch
):
    async with Client.open(None, DOMAIN, key("b"), host) as ahead:
        await ahead.send(submit("lost", "ab"))
    blocks = await all_blocks(host)
    await host.start(tmp_path / "backup", sync_timeout=600)
    data = abi.encode_call(submit("after the loss", "ac"))
    raw = sign_transaction(
        Transaction(0, 0, CALL_GAS, DOMAIN.registry, 0, data), key("c"), DOMAIN.chain_id
    )
    request = {"method": "eth_sendRawTransaction", "params": [to_hex(raw)]}
    sending = asyncio.create_task(host(json.dumps(request).encode()))
    assert not (await asyncio.wait([sending], timeout=0.1))[0]
    loop = asyncio.get_running_loop()
    real_time, skipped = loop.time, 400
    monkeypatch.setattr(loop, "time", lambda: real_time() + skipped)
    assert (await restore(host, blocks))["result"] == 7
    skipped = 800
    assert not (await asyncio.wait([sending], timeout=0.5))[0]
    skipped = 1200
    assert "waits for all 3 members" in json.loads(await sending)["error"]["message"]
