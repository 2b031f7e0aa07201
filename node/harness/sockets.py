"""A federation of real homes, linked over loopback by real TLS, in one process."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from contextlib import asynccontextmanager
from pathlib import Path

from fedjury.node.admin.control import serving
from fedjury.node.admin.operator import Operator
from fedjury.node.config.home import Home
from fedjury.node.config.settings import Consent
from fedjury.node.daemon import open_operator
from fedjury.node.harness.federation import Federation
from fedjury.node.harness.sites import Site
from fedjury.node.harness.task_cache import TaskCache
from fedjury.node.launcher.homes import Settings, make_homes
from fedjury.node.runtime.clock import Clock
from fedjury.protocol.work import Request


class SocketFederation(Federation):
    def __init__(
        self,
        sites: dict[str, Site],
        folder: Path,
        thread: Executor,
        owner: asyncio.TaskGroup,
        seed: int,
    ) -> None:
        """All workers share one thread, since torch's random state is the process's."""
        super().__init__(list(sites), Clock(), owner, seed)
        self.homes = {name: Home(folder / f"site-{n}") for n, name in enumerate(sites)}
        self._sites = sites
        self._thread = thread
        self._cache = TaskCache()

    async def found(self) -> None:
        await make_homes({name: (self.homes[name], self._settings(name)) for name in self.names})

    def _settings(self, name: str) -> Settings:
        site = self._sites[name]
        return {
            "data": site.aliases,
            "workloads": dict(site.workloads),
            "policy": site.policy,
            "consent": Consent(submitters=(self.names[0],) * site.consents),
            **({} if site.listens else {"listen": "", "advertise": ()}),
        }

    @asynccontextmanager
    async def _open(self, name: str) -> AsyncIterator[Operator]:
        home, adversary = self.homes[name], self._sites[name].adversary
        worker = self._cache.worker(home.worker_setup(), adversary)

        async def executor(request: Request) -> object:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._thread, worker.handle, request)

        with home.locked():
            async with (
                open_operator(home, executor, adversary) as operator,
                serving(home, operator.execute),
            ):
                yield operator
