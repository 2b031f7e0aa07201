"""Real homes, sockets and ledgers in the test's own process, driven as the commands drive them."""

import asyncio
import itertools
from functools import partial

import msgspec

from fedjury.node.admin.commands import MakeInvitation, SubmitJob
from fedjury.node.admin.control import serving
from fedjury.node.admin.draft import Draft
from fedjury.node.admin.founding import found, join
from fedjury.node.admin.tokens import Invitation
from fedjury.node.config.endpoints import free_loopback_endpoints
from fedjury.node.config.home import Home
from fedjury.node.config.settings import ANY_JOB, Config, Consent
from fedjury.node.daemon import open_operator
from fedjury.node.dispatch import execute_in
from fedjury.node.succession.mover import across_moves
from fedjury.protocol.job import Job
from fedjury.roles.adversary import Adversary
from fedjury.roles.worker import Worker
from fedjury.scripts.drills.sites import SMALL


async def eventually(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not (result := condition()):
            await asyncio.sleep(0.02)
    return result


class Homes:
    def __init__(self, folder, data, thread):
        self.folder = folder
        self.operators = {}
        self._data = itertools.cycle(data)
        self._thread = thread
        self._tasks = {}

    def __getitem__(self, name):
        return Home(self.folder / name)

    def config(self, listens=True, consents=True, policy=ANY_JOB, **settings):
        endpoints = tuple(free_loopback_endpoints(listens))
        return Config(
            format=1,
            listen="".join(endpoints),
            advertise=endpoints,
            data={"main": str(next(self._data))},
            consent=Consent(submitters=("a",) * consents),
            policy=policy,
            **settings,
        )

    def edit(self, name, **settings):
        self[name].save_config(msgspec.structs.replace(self[name].config(), **settings))

    async def federate(self, *others, **settings):
        """Found a federation as "a", and start it with these others."""
        await found(self["a"], "a", self.config())
        await self.start("a")
        for name in others:
            await self.join(name, await self.invite(), **settings)
            await self.start(name)

    async def invite(self, by="a", **options):
        return Invitation.from_token(await self.ask(by, MakeInvitation(**options), str))

    async def join(self, name, invitation, **settings):
        await join(self[name], invitation, name, self.config(**settings))

    async def ask(self, name, request, kind):
        return await execute_in(self[name], request, kind)

    async def start(self, *names, adversary=None):
        for name in names:
            started = asyncio.get_running_loop().create_future()
            task = asyncio.create_task(
                across_moves(partial(self._live, name, started, adversary or Adversary()))
            )
            await asyncio.wait([task, started], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                task.result()
            self._tasks[name] = task

    async def _live(self, name, started, adversary):
        home, loop = self[name], asyncio.get_running_loop()
        worker = Worker(home.worker_setup(), adversary)

        async def executor(request):
            return await loop.run_in_executor(self._thread, worker.handle, request)

        with home.locked():
            async with (
                open_operator(home, executor, adversary) as operator,
                serving(home, operator.execute),
            ):
                self.operators[name] = operator
                if not started.done():
                    started.set_result(None)
                await asyncio.Event().wait()

    async def stop(self, *names):
        tasks = [self._tasks.pop(name) for name in names]
        bugs = [bug for name in names for bug in self.node(name).diagnostics.bugs]
        for name, task in zip(names, tasks, strict=True):
            del self.operators[name]
            task.cancel()
        for ending in await asyncio.gather(*tasks, return_exceptions=True):
            assert isinstance(ending, asyncio.CancelledError), repr(ending)
        assert not bugs

    def node(self, name):
        return self.operators[name].node

    def status(self, name):
        return self.operators[name].status()

    def job_status(self, name, job):
        return next((status for status in self.status(name).jobs if status.id == job.id), None)

    async def linked(self, name, *peers):
        await eventually(lambda: set(peers) <= set(self.status(name).linked))

    async def submit(self, by="a", **draft):
        draft = msgspec.convert({"rounds": 1, "privacy": "open", "settings": SMALL} | draft, Draft)
        return await self.ask(by, SubmitJob(draft), Job)

    async def finish(self, job):
        """Return the final model, on which all that run agree."""
        names = [
            participant.member for participant in job.roster if participant.member in self.operators
        ]

        def has_finished(name):
            status = self.job_status(name, job)
            return status and status.state == "finished" and not status.phase

        await eventually(lambda: all(map(has_finished, names)))
        (model,) = {self.job_status(name, job).model for name in names}
        return model

    async def run(self, **draft):
        job = await self.submit(**draft)
        await self.finish(job)
        return job

    def trainers(self, job, round):
        return set(self.node("a").store.outcome(job.id, round).record.sources)
