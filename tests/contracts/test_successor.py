"""Whoever sets a successor up is trusted for nothing."""

import pytest
from msgspec.structs import replace

from fedjury.contracts import abi
from fedjury.contracts.client import successor
from fedjury.contracts.client.http import over_http
from fedjury.contracts.client.ledger import Client
from fedjury.contracts.embedded.host import EmbeddedChain
from fedjury.contracts.embedded.inline import InlineChain
from fedjury.contracts.embedded.replay import loading_calls
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Cancel, HistoryError, Provenance, RefusedError, Vote
from fedjury.protocol.succession import Move, Statement, inheritance
from tests.contracts.members import key, profile, submit, word
from tests.contracts.networks import anvil


@pytest.fixture(scope="module")
def old():
    """Its history takes several calls to load."""
    chain = InlineChain(key("old"), "a", profile("a"), lambda: 1000)
    chain.apply(key("a"), submit("job", "a", sealed=bytes(150_000)))
    chain.apply(key("a"), Provenance(word("job"), 1, b"data", b"model"))
    return chain


async def test_a_newcomer_reads_the_whole_history_from_the_successor_or_halts(old, tmp_path):
    async with EmbeddedChain.open(None, key("new")) as chain:
        inherited = await successor.set_up(chain.answer, key("new"), old.domain, old.entries, "a")
        assert chain.height == 4

        def open_client(path, entries):
            moves = [Move(Statement.of(old.domain, entries), ())]
            return Client.open(path, old.domain, key("a"), chain.answer, moves=moves)

        for _ in range(2):
            async with open_client(tmp_path / "mirror", inherited) as client:
                await client.send(Vote(Cancel(word("job"))))
                assert client.entries()[:-2] == inherited
                with pytest.raises(RefusedError, match="cannot be rewritten"):
                    await client.send(Provenance(word("job"), 1, b"other", b"model"))
        signed = inheritance(old.entries[:-1], "a", chain.domain)
        async with open_client(None, signed) as client:
            with pytest.raises(HistoryError, match="another history than the members signed"):
                await client.sync()


async def test_a_successor_with_other_code_or_storage_is_refused(old, tmp_path, monkeypatch):
    def planted(first, inherited):
        *calls, last = loading_calls(first, inherited)
        return [*calls, replace(last, slots=last.slots + word("slot") + word("value"))]

    leader = key("leader")
    with anvil(tmp_path, leader.address) as url:
        async with over_http(url) as transport:
            for target, name, value, complaint in (
                (successor, "loading_calls", planted, "not yet loaded with the federation's"),
                (
                    abi,
                    "BYTECODE",
                    abi.BYTECODE.replace(b"a record", b"A record"),
                    "not this release's",
                ),
            ):
                with monkeypatch.context() as patch:
                    patch.setattr(target, name, value)
                    made = await successor.set_up(transport, leader, old.domain, old.entries, "a")
                statement = Statement.of(old.domain, made)
                with pytest.raises(FedjuryError, match=complaint):
                    await successor.check(transport, key("a"), old.domain, statement, made)
