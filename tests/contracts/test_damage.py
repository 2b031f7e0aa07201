"""A bit that flips in a chain or a mirror is named as damage, and is no proof against the host."""

import asyncio

import pytest

from fedjury.contracts.client.ledger import Client
from fedjury.contracts.database import DamageError
from tests.contracts import test_history
from tests.contracts.host import eventually
from tests.contracts.members import key, submit
from tests.contracts.test_history import DOMAIN
from tests.node.audit.runs import flipped, sql

host, member = test_history.host, test_history.member


def flip(path, table, column, where):
    row = f"WHERE {column} = (SELECT {column} FROM {table} WHERE {where} LIMIT 1) AND {where}"
    (value,), *_ = sql(path, f"SELECT {column} FROM {table} {row}")
    sql(path, f"UPDATE {table} SET {column} = ? {row}", flipped(value, len(value) // 2))


@pytest.mark.parametrize(
    ("table", "column", "where"),
    [
        ("blocks", "header", "number = 6"),
        ("storage", "value", "true"),
        ("storage", "slot", "true"),
        ("nonces", "nonce", "true"),
        ("facts", "value", "name = 'code'"),
        ("facts", "value", "name = 'storage root'"),
    ],
)
async def test_a_host_does_not_open_a_damaged_chain(host, tmp_path, table, column, where):
    await host.stop()
    flip(tmp_path / "chain", table, column, where)
    with pytest.raises(DamageError, match="doctor --repair"):
        await host.start(tmp_path / "chain")


async def test_a_host_seals_no_state_root_from_a_damaged_node(host, member, tmp_path):
    root = "hash = (SELECT value FROM facts WHERE name = 'storage root')"
    flip(tmp_path / "chain", "nodes", "node", root)
    client = await member("a")
    sending = asyncio.create_task(client.send(submit("next", "ab")))
    await eventually(lambda: sending.done() or "is damaged" in client.trouble)
    sending.cancel()
    assert host.chain.height == 6 and "is damaged" in client.trouble


async def test_a_damaged_header_is_no_second_history(host, member, tmp_path):
    async with Client.open(tmp_path / "b", DOMAIN, key("b"), host) as client:
        await client.sync()
        earlier = client.head()
        await client.send(submit("next", "ab"))
    flip(tmp_path / "b", "blocks", "header", "number = 6")
    async with Client.open(tmp_path / "b", DOMAIN, key("b"), host) as client:
        client.compare(earlier)
        assert client.proof is None and "is damaged" in client.trouble
    flip(tmp_path / "b", "blocks", "header", "number = 7")
    with pytest.raises(DamageError, match="block 7 does not have its seal"):
        await member("b")
