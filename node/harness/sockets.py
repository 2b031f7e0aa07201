"""A federation of real homes, linked over loopback by real TLS, in one process."""

import asyncio
from collections.abc import AsyncIterator
from concurrent.futures import Executor
from contextlib import asynccontextmanager
from pathlib import Path

from fedjury.node.admin.control import serving
from fedjury.node.admin.founding import found, join
from fedjury.node.admin.invitation import Invitation
from fedjury.node.admin.operator import Operator
from fedjury.node.config.home import Home
from fedjury.node.config.settings import Config, Consent
from fedjury.node.daemon import open_node
from fedjury.node.driver.node import Node
from fedjury.node.harness.federation import Federation
from fedjury.node.harness.sites import Site
from fedjury.node.harness.task_cache import TaskCache
from fedjury.node.runtime.clock import Clock
from fedjury.node.transport.endpoints import free_loopback_endpoints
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
        """Make every home. The founder is left running."""
        founder = self.names[0]
        endpoints = free_loopback_endpoints(len(self.names))
        for (name, site), endpoint in zip(self._sites.items(), endpoints, strict=True):
            config = Config(
                format=1,
                listen=endpoint * site.listens,
                advertise=(endpoint,) * site.listens,
                data=site.aliases,
                workloads=dict(site.workloads),
                consent=Consent(submitters=(founder,) * site.consents),
            )
            if name == founder:
                await found(self.homes[name], name, config)
                operator = Operator(await self.start(name))
            else:
                invitation = Invitation.from_token(await operator.invite(name, hours=1))
                await join(self.homes[name], invitation, name, config)

    @asynccontextmanager
    async def _open(self, name: str) -> AsyncIterator[Node]:
        home, adversary = self.homes[name], self._sites[name].adversary
        worker = self._cache.worker(home.worker_setup(), adversary)

        async def executor(request: Request) -> object:
            loop = asyncio.get_running_loop()
            return await loop.run_in_executor(self._thread, worker.handle, request)

        with home.locked():
            async with (
                open_node(home, executor, adversary) as node,
                serving(home, Operator(node).execute),
            ):
                yield node
