"""What goes wrong on an external network, on anvil with its blocks mined on demand."""

import asyncio
import base64
import json
import logging
import random
from contextlib import AsyncExitStack, asynccontextmanager
from itertools import repeat

import pytest
from aiohttp import web

from fedjury.contracts import abi
from fedjury.contracts.client import external, http, outbox
from fedjury.contracts.client.http import over_http
from fedjury.contracts.client.ledger import Client, deploy
from fedjury.contracts.wire import to_hex
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Domain, HistoryError, Provenance, RefusedError
from tests.contracts import networks
from tests.contracts.host import eventually
from tests.contracts.members import key, profile, submit, word


class Network:
    """A transport to anvil. `intercept` may answer a request in its place."""

    def __init__(self, transport):
        self.transport = transport
        self.intercept = lambda request: None

    async def __call__(self, request):
        return self.intercept(json.loads(request)) or await self.transport(request)

    async def ask(self, method, *params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return json.loads(await self.transport(json.dumps(request).encode()))["result"]

    async def pooled(self, count):
        async with asyncio.timeout(30):
            while int((await self.ask("txpool_status"))["pending"], 16) != count:
                await asyncio.sleep(0.01)

    async def mine_until(self, task):
        while not (await asyncio.wait([task], timeout=0.15))[0]:
            await self.ask("evm_mine")
        await task

    def client(self, path=None, confirmations=0):
        return Client.open(path, self.domain, key("a"), self, confirmations=confirmations)


@pytest.fixture
async def network(tmp_path, monkeypatch):
    monkeypatch.setattr(external, "POLL", 0.02)
    monkeypatch.setattr(outbox, "REBROADCAST_SECONDS", 0.1)
    async with AsyncExitStack() as stack:
        url = stack.enter_context(networks.anvil(tmp_path, key("a").address))
        network = Network(await stack.enter_async_context(over_http(url)))
        network.domain = await deploy(url, key("a"), "a", profile("a"))
        yield network


def events(client):
    return [entry.event for entry in client.entries()]


async def stops(client, reason):
    with pytest.raises(FedjuryError, match=reason):
        await client.send(submit("job", "a"))
    with pytest.raises(FedjuryError, match=reason):
        async for _ in client.follow():
            pass


def answer(**content):
    return json.dumps({"jsonrpc": "2.0", "id": 1, **content}).encode()


async def test_three_calls_share_one_block(network):
    await network.ask("evm_setAutomine", False)
    async with network.client(confirmations=None) as client:
        sends = asyncio.gather(*(client.send(submit(job, "a")) for job in "xyz"))
        await network.pooled(3)
        await network.ask("evm_mine")
        await sends
        assert {entry.block for entry in client.entries()[1:]} == {2}


async def test_a_dropped_transaction_is_sent_again(network):
    await network.ask("evm_setAutomine", False)
    async with network.client() as client:
        sending = asyncio.create_task(client.send(submit("job", "a")))
        await network.pooled(1)
        await network.ask("anvil_dropAllTransactions")
        await network.pooled(1)
        await network.ask("evm_mine")
        await sending


async def test_a_transaction_that_fees_have_outgrown_pays_more(network):
    await network.ask("evm_setAutomine", False)
    async with network.client() as client:
        sending = asyncio.create_task(client.send(submit("job", "a")))
        await network.pooled(1)
        await network.ask("anvil_setNextBlockBaseFeePerGas", hex(10**15))
        await network.ask("evm_mine")
        await network.mine_until(sending)


async def test_what_a_dead_process_left_pending_is_sent_once_and_leaves_no_gap(network, tmp_path):
    await network.ask("evm_setAutomine", False)
    async with network.client(tmp_path / "mirror") as client:
        cancelled = asyncio.create_task(client.send(submit("first", "a")))
        await network.pooled(1)
        cancelled.cancel()
    await network.ask("anvil_dropAllTransactions")
    async with network.client(tmp_path / "mirror") as client:
        sends = asyncio.gather(*(client.send(submit(job, "a")) for job in ("second", "first")))
        await network.pooled(2)
        await network.ask("evm_mine")
        await sends
        assert events(client)[1::2] == [submit("first", "a"), submit("second", "a")]
    assert await network.ask("eth_getTransactionCount", to_hex(key("a").address), "latest") == "0x3"


async def test_a_call_that_loses_a_race_is_refused_with_the_reason(network):
    async with network.client() as client:
        await client.send(submit("job", "a"))
        await network.ask("evm_setAutomine", False)
        calls = [Provenance(word("job"), 1, b"data", model) for model in (b"one", b"other")]
        sends = asyncio.gather(*map(client.send, calls), return_exceptions=True)
        await network.pooled(2)
        await network.ask("evm_mine")
        won, lost = await sends
        assert won is None and isinstance(lost, RefusedError) and "rewritten" in str(lost)


async def test_a_call_too_large_for_the_network_is_refused_and_holds_up_nothing(network):
    def limit(request):
        too_large = request["method"] == "eth_sendRawTransaction" and len(str(request)) > 2**18
        return too_large and answer(error={"code": -32000, "message": "oversized data"})

    network.intercept = limit
    async with network.client() as client:
        calls = [submit("large", "a", sealed=bytes(200_000)), submit("small", "a")]
        large, small = await asyncio.gather(*map(client.send, calls), return_exceptions=True)
        assert "nothing so large" in str(large) and small is None


async def test_a_reorganisation_within_the_confirmations_does_no_harm(network):
    await network.ask("anvil_mine", "0x3")
    async with network.client(confirmations=2) as client:
        sending = asyncio.create_task(client.send(submit("job", "a")))
        while await network.ask("eth_blockNumber") != "0x5":
            await client.sync()
        await network.ask("anvil_reorg", 1, [])
        await network.mine_until(sending)
        assert [entry.block > 5 for entry in client.entries()[1:]] == [True, True]


async def test_a_reorganisation_under_the_mirror_halts_the_client(network):
    async with network.client() as client:
        await client.send(submit("job", "a"))
        await network.ask("anvil_reorg", 1, [])
        await eventually(lambda: "reorganisation has dropped block 2" in client.trouble)
        await network.ask("anvil_mine", hex(external.REORG_BLOCKS))
        with pytest.raises(HistoryError, match="reorganised"):
            async for _ in client.follow():
                pass


async def test_a_reorganisation_that_brings_the_same_entries_back_is_survived(network):
    async with network.client() as client:
        await client.send(submit("job", "a"))
        before = events(client)
        raw = await network.ask(
            "eth_getRawTransactionByHash", to_hex(client.entries()[-1].transaction)
        )
        await network.ask("anvil_reorg", 1, [])
        await network.ask("eth_sendRawTransaction", raw)
        await client.send(submit("next", "a"))
        assert events(client)[:3] == before
        assert [entry.block for entry in client.entries()] == [1, 3, 3, 4, 4]


async def test_logs_are_paged_to_what_the_endpoint_allows(network):
    async with network.client() as client:
        for job in "xyz":
            await client.send(submit(job, "a"))
            await network.ask("anvil_mine", hex(20))
        expected = client.entries()

    def narrow(request):
        if request["method"] == "eth_getLogs":
            (wanted,) = request["params"]
            if int(wanted["toBlock"], 16) - int(wanted["fromBlock"], 16) >= 7:
                return answer(error={"code": -32005, "message": "range too wide"})
        return None

    network.intercept = narrow
    async with network.client() as late:
        await late.sync()
        assert late.entries() == expected


async def test_an_endpoint_that_is_down_or_talks_nonsense_is_waited_out(network, monkeypatch):
    monkeypatch.setattr("fedjury.contracts.client.backend.backoff", lambda: repeat(0))
    rng = random.Random(0)
    nonsense = [
        b"[" * 200_000,
        b"\xff",
        b"{}",
        b"[]",
        answer(error="text"),
        answer(error={"code": 1}),
    ]
    nonsense += [answer(result=value) for value in (None, 7, "0xzz", [[]], {}, [{"topics": []}])]
    spoiled = set()

    def intercept(request):
        if rng.random() > 0.15:
            return None
        spoiled.add(request["method"])
        if rng.random() < 0.2:
            raise ConnectionError("it is down")
        return rng.choice(nonsense)

    network.intercept = intercept
    async with network.client() as client:
        for number in range(12):
            await client.send(submit(f"job {number}", "a"))
        assert events(client)[1::2] == [submit(f"job {number}", "a") for number in range(12)]
    assert {"eth_getLogs", "eth_call", "eth_sendRawTransaction", "eth_getBlockByNumber"} <= spoiled


async def test_logs_that_break_the_rules_never_reach_the_mirror(network):
    async with network.client() as client:
        await client.send(submit("job", "a"))
    logs = await network.ask("eth_getLogs", {"fromBlock": "0x0"})
    network.intercept = lambda request: (
        request["method"] == "eth_getLogs" and answer(result=logs[:2])
    )
    async with network.client() as client:
        await eventually(lambda: "cannot have" in client.trouble)
        assert client.entries() == []


def calling_twice(registry):
    """A contract's code, which passes each half of its input on to the registry."""
    zero, half = "6000", "60023604"
    calls = (f"{zero * 2}{half}{start}{zero}73{registry.hex()}5af1" for start in (zero, half))
    return f"0x36{zero * 2}37" + "".join(calls)


async def test_a_member_whose_key_is_a_contract_stalls_nobody(network, tmp_path):
    account, calls = to_hex(key("a").address), [submit(job, "a") for job in "xy"]
    await network.ask("anvil_setCode", account, calling_twice(network.domain.registry))
    payer, data = to_hex(key("payer").address), to_hex(b"".join(map(abi.encode_call, calls)))
    await network.ask("anvil_setBalance", payer, hex(10**20))
    await network.ask("anvil_impersonateAccount", payer)
    transaction = {"from": payer, "to": account, "data": data, "gas": hex(3_000_000)}
    await network.ask("eth_sendTransaction", transaction)
    for _ in ("fetched", "read back"):
        async with network.client(tmp_path / "mirror") as client, asyncio.timeout(30):
            while len(client.entries()) < 5:
                await client.sync()
            assert events(client)[1::2] == calls
            assert len({entry.transaction for entry in client.entries()[1:]}) == 1


async def test_the_wrong_chain_stops_the_client(network):
    other = Domain(1, network.domain.registry)
    async with Client.open(None, other, key("a"), network) as client:
        await stops(client, "is chain 4242, not 1")


@pytest.mark.parametrize("method", ["eth_getLogs", "eth_sendRawTransaction"])
@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        (answer(error={"code": -32601, "message": "Method not enabled"}), "lacks a method"),
        (answer(result=7), "keeps failing in one way: its answer is malformed"),
    ],
    ids=["unknown", "malformed"],
)
async def test_a_method_that_never_works_stops_the_client(
    network, monkeypatch, method, reply, reason
):
    monkeypatch.setattr(external, "MALFORMED_SECONDS", 0)
    network.intercept = lambda request: request["method"] == method and reply
    async with network.client() as client:
        await stops(client, reason)


async def test_nothing_is_committed_on_the_event_loop(network, tmp_path, commits):
    async with network.client(tmp_path / "mirror") as client:
        await client.send(submit("job", "a"))
    assert commits == {"mirror"}


async def test_an_account_without_coins_is_named(network):
    with pytest.raises(FedjuryError, match=f"send coins to {to_hex(key('poor').address)}"):
        await deploy(network, key("poor"), "poor", profile("poor"))
    await network.ask("anvil_setBalance", to_hex(key("a").address), "0x1")
    await network.ask("evm_mine")
    async with network.client() as client:
        sending = asyncio.create_task(client.send(submit("job", "a")))
        await eventually(lambda: "cannot pay for gas" in client.trouble)
        await network.ask("anvil_setBalance", to_hex(key("a").address), hex(10**20))
        await sending


@asynccontextmanager
async def serving(handler):
    runner = web.ServerRunner(web.Server(handler, access_log=None))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    try:
        yield f"127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


async def test_credentials_are_sent_and_never_shown(caplog):
    caplog.set_level(logging.DEBUG)
    accepted = {"Basic " + base64.b64encode(b"site:s3cret").decode(), "Bearer s3cret"}

    async def guard(request):
        return web.Response(
            body=b"in", status=200 if request.headers.get("Authorization") in accepted else 401
        )

    async with serving(guard) as host_port:
        for url, token in (
            (f"http://site:s3cret@{host_port}", ""),
            (f"http://{host_port}", "s3cret"),
        ):
            async with over_http(url, token) as transport:
                assert await transport(b"{}") == b"in"
        with pytest.raises(FedjuryError, match="cannot be sent"):
            await deploy(f"http://site:s3cret€@{host_port}", key("a"), "a", profile("a"))
        wrong = f"http://site:s3cret2@{host_port}/s3cret?key=s3cret"
        with pytest.raises(FedjuryError, match="refuses this site's credentials") as refused:
            await deploy(wrong, key("a"), "a", profile("a"))
    with pytest.raises(FedjuryError, match="no answer from") as down:
        await deploy(wrong, key("a"), "a", profile("a"))
    assert "s3cret" not in f"{refused.value} {down.value} {caplog.text}"


@pytest.mark.parametrize(
    ("status", "reason"), [(401, "credentials"), (403, "credentials"), (404, "HTTP status 404")]
)
async def test_an_http_refusal_stops_the_client_and_an_outage_does_not(monkeypatch, status, reason):
    monkeypatch.setattr(external, "MALFORMED_SECONDS", 0)
    monkeypatch.setattr("fedjury.contracts.client.backend.backoff", lambda: repeat(0))
    outages = [503] * 3 + [429] * 3

    async def refuse(request):
        return web.json_response({"error": "no"}, status=outages.pop() if outages else status)

    async with (
        serving(refuse) as host_port,
        Client.open(None, Domain(1, bytes(20)), key("a"), f"http://{host_port}") as client,
    ):
        await stops(client, reason)
    assert not outages


@pytest.mark.parametrize(
    ("url", "reason"),
    [
        ("http://site:s3cret@ledger.invalid", "in the clear"),
        ("site:s3cret@ledger.invalid", "malformed"),
    ],
)
async def test_an_unsafe_url_is_refused_before_any_request(url, reason):
    with pytest.raises(FedjuryError, match=reason) as caught:
        await over_http(url).__aenter__()
    assert "s3cret" not in str(caught.value)


async def test_an_endless_answer_is_cut_off(monkeypatch):
    monkeypatch.setattr(http, "MAX_REPLY", 2**20)

    async def flood(request):
        response = web.StreamResponse()
        await response.prepare(request)
        while True:
            await response.write(bytes(65536))

    async with serving(flood) as host_port, over_http(f"http://{host_port}") as transport:
        with pytest.raises(ConnectionError, match="too long"):
            await transport(b"{}")
