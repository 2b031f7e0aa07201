import asyncio
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from fedjury.contracts.embedded.host import EmbeddedChain
from tests.contracts.host import AUTHORITY, found


@pytest.fixture(scope="session")
def founded_chains(tmp_path_factory):
    """A folder with the chains "ab" and "abc", named after their members. Tests take copies."""
    folder = tmp_path_factory.mktemp("chains")

    async def make():
        for names in ("ab", "abc"):
            async with EmbeddedChain.open(folder / names, AUTHORITY) as chain:
                await found(chain.answer, names)

    with ThreadPoolExecutor(1) as thread:  # leaves the tests' own event loop alone
        thread.submit(asyncio.run, make()).result()
    return folder


@pytest.fixture
def commits(monkeypatch):
    """The names of the threads that commit to, or close, any SQLite connection opened from now."""
    threads = set()

    def record():
        threads.add(threading.current_thread().name.removesuffix("_0"))

    class Traced(sqlite3.Connection):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            self.set_trace_callback(self.trace)

        def trace(self, statement):
            verb = statement.split()[0].rstrip(";")
            if verb == "COMMIT" or (verb != "SELECT" and not self.in_transaction):
                record()

        def close(self):
            record()  # closing checkpoints the write-ahead log
            super().close()

    monkeypatch.setattr(sqlite3, "connect", partial(sqlite3.connect, factory=Traced))
    return threads
