"""A slow disk must not stop a daemon's heartbeats."""

import asyncio
import sqlite3
from pathlib import Path

from fedjury.node.harness import over_sockets
from tests.node.sites import QUICK


async def test_running_nodes_commit_to_no_database_on_the_event_loop(five_sites, monkeypatch):
    connect, commits = sqlite3.connect, set()

    def traced(database, *arguments, **options):
        def note(statement):
            if statement.startswith(("COMMIT", "INSERT", "REPLACE", "DELETE")):
                name = Path(str(database)).name.partition("?")[0]
                commits.add((name, asyncio._get_running_loop() is not None))

        connection = connect(database, *arguments, **options)
        connection.set_trace_callback(note)
        return connection

    monkeypatch.setattr(sqlite3, "connect", traced)
    async with over_sockets(five_sites[:3]) as federation:
        job = await federation.submit(rounds=2, privacy="open", settings=QUICK | {"balance": True})
        await federation.conclude(job)
    assert commits == {("store.sqlite", False), ("ledger.sqlite", False), ("chain.sqlite", False)}
