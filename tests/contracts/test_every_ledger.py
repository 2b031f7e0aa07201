"""One suite, through the real client, for the embedded chain, anvil and a Clique network."""

import asyncio
from contextlib import AsyncExitStack
from types import SimpleNamespace

import pytest
import pytest_asyncio
from msgspec.structs import replace

from fedjury.contracts.client.ledger import Client, deploy, join
from fedjury.contracts.embedded.host import EmbeddedChain
from fedjury.protocol.ledger import (
    Approve,
    Cancel,
    Carried,
    Change,
    Domain,
    Grant,
    Join,
    Provenance,
    RefusedError,
    Remove,
    Started,
    Vote,
)
from tests.contracts import networks
from tests.contracts.members import invite, invitee, key, profile, settle, submit, word

pytestmark = [pytest.mark.asyncio(loop_scope="module"), pytest.mark.timeout(600)]
NAMES = ("a", "b", "ç", "d", "e")
JURY = NAMES[:3]


# A group keeps one ledger's tests on one xdist worker, so that its network starts once.
LEDGERS = [
    pytest.param(name, marks=pytest.mark.xdist_group(name))
    for name in ("embedded", "anvil", "clique")
]


@pytest_asyncio.fixture(scope="module", loop_scope="module", params=LEDGERS)
async def federation(request, tmp_path_factory):
    """Five members. The first three run "job", whose first round is closed.

    "d" and "e" each belong to one test, so that the tests can run in any order.
    """
    folder = tmp_path_factory.mktemp(request.param)
    founder = key("a")
    async with AsyncExitStack() as stack:
        if request.param == "embedded":
            chain = await stack.enter_async_context(EmbeddedChain.open(folder / "chain", founder))
            connections = [chain.answer]
        elif request.param == "anvil":
            connections = [
                stack.enter_context(networks.anvil(folder, founder.address, "--block-time=0.2"))
            ]
        else:
            connections = stack.enter_context(networks.clique(folder, founder.address))
        domain = await deploy(connections[0], founder, "a", profile("a"))
        clients = {
            name: await stack.enter_async_context(
                Client.open(folder / name, domain, key(name), connections[index % len(connections)])
            )
            for index, name in enumerate((*NAMES, "stranger"))
        }
        await asyncio.gather(*(clients["a"].send(Vote(invite(name))) for name in NAMES[1:]))
        await asyncio.gather(
            *(join(connections[-1], domain, invitee(n), n, profile(n)) for n in NAMES[1:])
        )
        await clients["a"].send(submit("job", JURY, sealed=bytes(range(250)) * 400))
        await asyncio.gather(*(clients[name].send(Approve(word("job"))) for name in JURY[1:]))
        await clients["a"].send(settle(domain, "job", 1, "close", "a", "çb"))
        yield SimpleNamespace(domain=domain, clients=clients)


async def entries_until(client, event):
    seen = []
    async for batch in client.follow():
        seen += batch
        for count, entry in enumerate(seen, 1):
            if entry.event == event:
                return seen[:count]
    raise AssertionError("follow() must not end")


async def test_every_member_follows_the_same_entries(federation):
    close = settle(federation.domain, "job", 1, "close", "a", "çb")
    first, *others = [await entries_until(federation.clients[name], close) for name in NAMES]
    assert others == [first] * 4
    assert (first[0].author, first[0].event) == ("a", Join("a", profile("a")))
    assert [entry.event for entry in first[1:3]] == [Vote(invite("b")), Carried(invite("b"))]
    joins = {entry.event: entry.sender for entry in first[9:13]}
    assert joins == {Join(name, profile(name)): invitee(name).address for name in NAMES[1:]}
    assert first[13].event == submit("job", JURY, sealed=bytes(range(250)) * 400)
    assert [entry.event for entry in first[-2:]] == [Started(word("job")), close]


def record(domain, signers="ab", job="job", round=1):
    return settle(domain, job, round, "record", "a", signers)


REFUSALS = {
    "a non-member": ("stranger", lambda _: Approve(word("job")), "not a member"),
    "a rewritten record": (
        "a",
        lambda domain: settle(domain, "job", 1, "close", "a", "ab", sealed=b"other"),
        "cannot be rewritten",
    ),
    "a round out of order": ("a", lambda domain: record(domain, round=2), "has not begun"),
    "too few signatures": ("a", lambda domain: record(domain, "a"), "too few"),
    "one signer twice": ("a", lambda domain: record(domain, "aa"), "counted twice"),
    "a member who is no witness": ("a", lambda domain: record(domain, "ad"), "not by one of"),
    "another job's signatures": (
        "a",
        lambda domain: replace(record(domain, job="other"), job=word("job")),
        "for something else",
    ),
    "another registry's signatures": (
        "a",
        lambda domain: record(Domain(domain.chain_id, bytes(20))),
        "for something else",
    ),
    "another chain's signatures": (
        "a",
        lambda domain: record(Domain(domain.chain_id + 1, domain.registry)),
        "for something else",
    ),
    "another aggregator's signatures": ("b", record, "for something else"),
}


@pytest.mark.parametrize("case", REFUSALS)
async def test_the_registry_refuses(federation, case):
    sender, call, reason = REFUSALS[case]
    with pytest.raises(RefusedError, match=reason):
        await federation.clients[sender].send(call(federation.domain))


async def test_a_call_that_is_already_there_counts_as_sent(federation):
    client = federation.clients["b"]
    await client.send(Approve(word("job")))
    made = [entry.author for entry in client.entries() if entry.event == Approve(word("job"))]
    assert made.count("b") == 1


async def test_concurrent_calls_land_in_order_around_a_refused_and_a_cancelled_one(federation):
    client = federation.clients["d"]
    calls = [
        submit("solo", "d"),
        Provenance(word("solo"), 1, b"data", b"model"),
        Provenance(word("solo"), 9, b"too", b"early"),
        submit("perhaps", "da"),
        settle(federation.domain, "solo", 1, "close", "d", "d"),
        settle(federation.domain, "solo", 1, "record", "d", "d", last=True),
    ]
    sends = [asyncio.create_task(client.send(call)) for call in calls]
    await asyncio.wait(sends[:1])
    sends[3].cancel()
    results = await asyncio.gather(*sends, return_exceptions=True)
    assert isinstance(results[2], RefusedError)
    landed = [entry.event for entry in client.entries() if entry.event in calls]
    assert [call for call in landed if call != calls[3]] == [*calls[:2], *calls[4:]]
    assert client.mirror.record_count("d") == 1
    assert client.mirror.record("d", 0).event == calls[1]


async def test_a_member_replaces_its_key_and_is_then_removed_by_a_majority(federation):
    client = federation.clients["e"]
    await client.send(Change(profile("new e")))
    await client.send(Change(profile("new e")))  # as after a crash before the key was switched
    client.signer = key("new e")
    await client.send(submit("with the new key", "ea"))
    assert client.entries()[-1].author == "e"
    await asyncio.gather(*(federation.clients[name].send(Vote(Remove("e"))) for name in JURY))
    await entries_until(client, Carried(Remove("e")))
    with pytest.raises(RefusedError, match="not a member"):
        await client.send(Vote(Cancel(word("with the new key"))))


async def test_a_majority_of_a_jobs_sites_lets_an_auditor_in(federation):
    grant = Grant(word("job"), "auditor", b"an auditor's certificate", word("exchange"))
    await asyncio.gather(*(federation.clients[name].send(Vote(grant)) for name in "ab"))
    entries = await entries_until(federation.clients["a"], Carried(grant))
    assert [entry.event for entry in entries].count(Vote(grant)) == 2
