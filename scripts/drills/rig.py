"""Sites whose daemons are processes of their own, and what the drills ask of them."""

import asyncio
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fedjury.node.admin.commands import Command, GetStatus, Status, SubmitJob
from fedjury.node.admin.control import NotRunningError, command
from fedjury.node.admin.draft import Draft
from fedjury.node.admin.founding import found, join
from fedjury.node.admin.invitation import Invitation
from fedjury.node.config.home import Home
from fedjury.node.config.settings import Config, Consent
from fedjury.node.daemon import open_operator, open_worker
from fedjury.node.demo.digits import DIGITS, deal_digits
from fedjury.node.store.database import Store
from fedjury.node.store.history import JobHistory, job_history, open_records
from fedjury.node.transport.endpoints import free_loopback_endpoints
from fedjury.protocol.codec import digest
from fedjury.protocol.job import Job
from fedjury.roles.adversary import Adversary
from fedjury.roles.storage.models import ModelStore, hash_file

T = TypeVar("T")

FEDJURY = (sys.executable, "-P", "-m", "fedjury.node")
SMALL = DIGITS | {"hidden": [16], "epochs": 1}
PATIENCE = 240


class DrillError(AssertionError):
    """The daemons did not do what they should."""


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise DrillError(complaint)


def until(condition: Callable[[], T | None], what: str, seconds: float = PATIENCE) -> T:
    """Other processes' files give no signal, so this looks again and again."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        expect(time.monotonic() < deadline, f"waited {seconds} s in vain for {what}")
        time.sleep(0.2)
    return result


class Site:
    def __init__(self, folder: Path) -> None:
        self.name = folder.name
        self.home = Home(folder)
        self.reachable_home = self.home
        """The same folder as this process reaches it, if only the site has it mounted."""
        self.log = folder.with_suffix(".log")
        self.prefix: Sequence[str] = ()
        """A command that runs the rest of its line on this site's machine."""
        self.options: Sequence[str] = ()
        self.environment = os.environ | {"OMP_NUM_THREADS": "1"}
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        """The daemon is tied to this process, and ends with it."""
        line = [*self.prefix, *FEDJURY, "run", str(self.home.folder), "--tied", *self.options]
        with self.log.open("ab") as log:
            self.process = subprocess.Popen(
                line, stdin=subprocess.PIPE, stdout=log, stderr=log, env=self.environment
            )

    @property
    def pid(self) -> int:
        assert self.process
        return self.process.pid

    @property
    def is_alive(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def stop(self, kill: bool = False) -> int | None:
        """Return the daemon's exit status."""
        process, self.process = self.process, None
        if process is None:
            return None
        with process:
            if not kill:
                process.terminate()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(30)
            process.kill()
        return process.returncode

    def run(self, *line: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        done = subprocess.run(
            [*self.prefix, *map(str, line)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=self.environment,
            timeout=PATIENCE,
        )
        expect(not (check and done.returncode), f"at {self.name}, {line} said: {done.stderr}")
        return done

    def fedjury(self, verb: str, *arguments: object) -> str:
        return self.run(*FEDJURY, verb, self.home.folder, *arguments).stdout

    def ask(self, request: Command, kind: type[T]) -> T:
        """Waits for a daemon that is starting. It must share this process's loopback."""

        def attempt() -> list[T]:
            expect(self.is_alive, f"{self.name} has stopped; see {self.log}")
            with suppress(NotRunningError):
                return [asyncio.run(command(self.reachable_home, request, kind))]
            return []

        return until(attempt, f"{self.name} to start")[0]

    def status(self) -> Status:
        return self.ask(GetStatus(), Status)

    def submit(self, nonce: int = 0, **draft: Any) -> Job:
        request = msgspec.convert({"settings": SMALL} | draft, Draft)
        return self.ask(SubmitJob(request, digest("drill", nonce)), Job)

    def rounds_done(self, job: bytes) -> int:
        if not self.home.store.exists():
            return 0
        store = Store(self.home.store)
        last = store.last_outcome(job)
        store.close()
        return last.following.round - 1 if last else 0

    def history(self, job: bytes) -> JobHistory:
        with open_records(self.home) as (store, registry):
            return job_history(store, registry.jobs[job])

    def models(self, job: bytes) -> list[bytes]:
        """Those of the committed rounds, each checked against its file."""
        models = [round.record.model for round in self.history(job).rounds]
        for model in models:
            file = ModelStore(self.home.models).path(model)
            is_whole = file.exists() and hash_file(file).digest() == model
            expect(is_whole, f"{self.name} has lost the committed model {model.hex()}")
        return models


def make_homes(folder: Path, names: Sequence[str], without_data: Sequence[str] = ()) -> list[Site]:
    """A federation on loopback that approves its founder's jobs. No daemon runs yet."""
    sites = [Site(folder / name) for name in names]
    shares = deal_digits(folder / "data", len(sites), 0).sites
    configs = [
        Config(
            format=1,
            listen=endpoint,
            advertise=(endpoint,),
            dashboard="off",
            threads=1,
            data={} if name in without_data else {"main": str(share)},
            consent=Consent(submitters=(names[0],)),
        )
        for name, endpoint, share in zip(
            names, free_loopback_endpoints(len(names)), shares, strict=True
        )
    ]

    async def make() -> None:
        founder = sites[0].home
        await found(founder, names[0], configs[0])
        async with (
            open_worker(founder) as worker,
            open_operator(founder, worker.ask, Adversary(), works=False) as operator,
        ):
            for site, config in zip(sites[1:], configs[1:], strict=True):
                invitation = Invitation.from_token(await operator.invite(site.name, 1))
                await join(site.home, invitation, site.name, config)

    asyncio.run(make())
    return sites


@contextmanager
def tended(sites: Sequence[Site], start: bool = True) -> Iterator[None]:
    """No daemon outlives the block, and none may have logged a traceback."""
    with ExitStack() as stack:
        for site in sites:
            stack.callback(site.stop, kill=True)
            if start:
                site.start()
        yield
        for site in sites:
            expect(site.stop() in (0, None), f"{site.name} did not stop cleanly; see {site.log}")
            expect("Traceback" not in site.log.read_text(), f"{site.log} has a traceback")


def finish(sites: Sequence[Site], job: bytes, rounds: int) -> list[bytes]:
    """Wait until every site has the whole job, and return the models that all agree on."""
    for site in sites:
        reach(site, job, rounds + 1)
    models = [site.models(job) for site in sites]
    expect(all(m == models[0] for m in models), "the sites disagree")
    expect(len(models[0]) == rounds, f"there are {len(models[0])} models for {rounds} rounds")
    return models[0]


def reach(site: Site, job: bytes, round: int) -> None:
    """Wait for as long as rounds keep being committed."""
    while (done := site.rounds_done(job)) < round:
        until(lambda: site.rounds_done(job) > done, f"round {done + 1} at {site.name}")
