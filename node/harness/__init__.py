"""Whole federations inside one process, for tests and research.

async with in_memory(digit_sites(tmp_path, 5)) as federation:
    history = await federation.run(rounds=3, settings=DIGITS)
assert history.rounds[-1].accuracy > 0.9
"""

import tempfile
from collections.abc import AsyncIterator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from fedjury.node.demo.digits import DIGITS, partition_digits
from fedjury.node.harness.federation import Federation
from fedjury.node.harness.memory import MemoryFederation
from fedjury.node.harness.sites import Site
from fedjury.node.harness.sockets import SocketFederation
from fedjury.node.harness.virtual import VirtualClock, numbered_tasks
from fedjury.node.runtime.tasks import running, task_group

__all__ = ["DIGITS", "Federation", "Site", "digit_sites", "in_memory", "over_sockets"]


def digit_sites(folder: Path, count: int, seed: int = 0) -> list[Site]:
    """Honest sites that hold uneven shares of real handwritten digits."""
    return [Site(path) for path in partition_digits(folder, count, seed).sites]


@asynccontextmanager
async def in_memory(
    sites: Sequence[Site], *, seed: int = 0, share: bool = False, folder: Path | None = None
) -> AsyncIterator[MemoryFederation]:
    """Run nodes under a virtual clock, on a network that a test can break.

    With `share`, the nodes keep their models in one folder and do each pure computation once.
    """
    clock = VirtualClock()
    with _workspace(folder) as workspace, numbered_tasks():
        async with running(clock.run()), task_group() as owner:
            federation = MemoryFederation(_named(sites), workspace, clock, owner, seed, share)
            async with _started(federation):
                yield federation


@asynccontextmanager
async def over_sockets(
    sites: Sequence[Site], *, seed: int = 0, folder: Path | None = None
) -> AsyncIterator[SocketFederation]:
    """Run nodes as daemons do, but in this process. Their homes stay in `folder`, if given."""
    with _workspace(folder) as workspace, ThreadPoolExecutor(1) as thread:
        async with task_group() as owner:
            federation = SocketFederation(_named(sites), workspace, thread, owner, seed)
            await federation.found()
            async with _started(federation):
                yield federation


@asynccontextmanager
async def _started(federation: Federation) -> AsyncIterator[None]:
    try:
        await federation.start_all()
        yield
    finally:
        await federation.close()


def _named(sites: Sequence[Site]) -> dict[str, Site]:
    return {site.name or f"site-{number}": site for number, site in enumerate(sites)}


@contextmanager
def _workspace(folder: Path | None) -> Iterator[Path]:
    if folder:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="fedjury-") as temporary:
        yield Path(temporary)
