"""What in-process federations have in common, whatever network they run on."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any

import msgspec

from fedjury.node.admin.commands import MoveFederation, Status
from fedjury.node.admin.draft import Draft
from fedjury.node.admin.jobs import Jobs
from fedjury.node.admin.operator import Operator
from fedjury.node.driver.departure import EVERY_JOB, WITHDRAWN
from fedjury.node.driver.node import Node
from fedjury.node.runtime.clock import Clock
from fedjury.node.store.history import JobHistory, job_history
from fedjury.node.succession.mover import across_moves
from fedjury.protocol.codec import digest
from fedjury.protocol.job import Job
from fedjury.protocol.registry import Registry

POLL_SECONDS = 0.05


class Federation(ABC):
    """Sites named site-0, site-1 and so on. The first is the founder and hosts the ledger."""

    def __init__(self, names: list[str], clock: Clock, owner: asyncio.TaskGroup, seed: int) -> None:
        self.names = names
        self.clock = clock
        self.nodes: dict[str, Node] = {}
        """Those that are running. A site gets a new one when it moves to another ledger."""
        self.operators: dict[str, Operator] = {}
        self._owner = owner
        self._seed = seed
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._bugs: list[BaseException] = []

    @abstractmethod
    def _open(self, name: str) -> AbstractAsyncContextManager[Operator]: ...

    async def start(self, name: str) -> Node:
        """Start a site, or start it again from what it had saved."""
        started = asyncio.Event()

        async def live() -> None:
            async with self._open(name) as operator:
                self.operators[name], self.nodes[name] = operator, operator.node
                started.set()
                try:
                    await asyncio.Event().wait()
                finally:
                    del self.operators[name], self.nodes[name]
                    self._bugs += operator.node.diagnostics.bugs

        self._tasks[name] = self._owner.create_task(across_moves(live))
        await started.wait()
        return self.nodes[name]

    @property
    def started(self) -> list[str]:
        """The sites that run, with any that is between two ledgers and so has no node."""
        return list(self._tasks)

    async def start_all(self) -> None:
        for name in self.names:
            if name not in self._tasks:
                await self.start(name)

    async def stop(self, *names: str) -> None:
        """Stop sites wherever they are. They keep only what they had saved."""
        tasks = [self._tasks.pop(name) for name in names]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)

    async def close(self) -> None:
        await self.stop(*self._tasks)
        self._raise_bugs()

    async def submit(self, **draft: Any) -> Job:
        """Submit a job from the founder. The keywords are those of a job file."""
        founder = self.nodes[self.names[0]]
        registry = founder.registry
        await self.until(lambda: len(registry.members) >= len(self.names))
        nonce = digest("harness", self._seed, len(registry.jobs))
        return await Jobs(founder).submit(msgspec.convert(draft, Draft), nonce)

    async def withdraw(self, site: str, job: Job) -> None:
        """As `fedjury withdraw`, but it does not wait for the ledger."""
        await self.nodes[site].withdraw(job.id)

    async def leave(self, site: str) -> None:
        """Likewise, as `fedjury leave`."""
        await self.nodes[site].withdraw(EVERY_JOB)

    async def move(self, to: str, *agreeing: str) -> None:
        """Run `fedjury move --to` at these sites. The federation moves as it runs on."""
        for site in agreeing:
            await self.operators[site].execute(MoveFederation(to))

    async def until(self, condition: Callable[[], object], seconds: float = 600) -> None:
        """Let the federation run until the condition holds. Raises TimeoutError, saying why."""
        end = self.clock.now() + seconds
        while not condition():
            self._raise_bugs()
            if self.clock.now() > end:
                states = "\n".join(_describe(self.status(name)) for name in list(self.nodes)[:10])
                raise TimeoutError(f"still waiting after {seconds} s:\n{states}")
            await self.clock.sleep(POLL_SECONDS)

    async def finish(
        self, job: Job, sites: Iterable[str] | None = None, seconds: float = 600
    ) -> JobHistory:
        """Wait until these sites, or all that run, have the whole job. Return the first's view."""
        on_roster, name = {participant.member for participant in job.roster}, job.id
        working = {s for s in on_roster & self._tasks.keys() if not self._has_withdrawn(s, job)}
        waited = list(sites or (site for site in self.names if site in working))

        def is_over(site: str) -> bool:
            driver = self.nodes[site].jobs.get(name) if site in self.nodes else None
            return driver is not None and driver.is_over

        await self.until(lambda: all(map(is_over, waited)), seconds)
        return self.history(waited[0], job)

    def _has_withdrawn(self, site: str, job: Job) -> bool:
        driver = self.nodes[site].jobs.get(job.id) if site in self.nodes else None
        return driver is not None and driver.halted == WITHDRAWN

    async def conclude(self, job: Job) -> JobHistory:
        """Also wait until every site has deployed the model and holds the pooled figures."""
        await self.finish(job)
        drivers = [node.jobs[job.id] for node in self.nodes.values() if job.id in node.jobs]
        await self.until(lambda: all(d.concluded or d.halted == WITHDRAWN for d in drivers))
        return await self.finish(job)

    async def run(self, **draft: Any) -> JobHistory:
        """Submit a job and wait for its end."""
        return await self.finish(await self.submit(**draft))

    def history(self, site: str, job: Job) -> JobHistory:
        node = self.nodes[site]
        registry = node.registry
        if node.sheds:  # Its own has let go of the sealed values.
            registry = Registry(registry.domain)
            for entry in node.ledger.entries():
                registry.apply(entry)
        return job_history(node.store, registry.jobs[job.id])

    def status(self, site: str) -> Status:
        return self.operators[site].status()

    def _raise_bugs(self) -> None:
        for node in self.nodes.values():
            self._bugs += node.diagnostics.bugs
            node.diagnostics.bugs.clear()
        if self._bugs:
            bug, self._bugs = self._bugs[0], []
            raise bug


def _describe(status: Status) -> str:
    jobs = [
        f"round {job.rounds_done + 1} {job.phase or job.state} for {list(job.waiting_for)}"
        f" {job.halted}"
        for job in status.jobs
    ]
    return f"{status.member}: {'; '.join((*jobs, *status.troubles, status.halted, status.moving))}"
