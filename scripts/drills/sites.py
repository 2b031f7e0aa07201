"""Sites whose daemons are processes of their own, and what the drills ask of them."""

import asyncio
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from fedjury.node.admin.commands import Command, GetStatus, Status, SubmitJob
from fedjury.node.admin.draft import Draft
from fedjury.node.config.home import Home
from fedjury.node.demo.digits import DIGITS, partition_digits
from fedjury.node.launcher.homes import make_homes
from fedjury.node.launcher.processes import FEDJURY, Daemon, read_history, running
from fedjury.node.store.database import Store
from fedjury.protocol.codec import digest
from fedjury.protocol.job import Job
from fedjury.roles.storage.models import ModelStore, hash_file

T = TypeVar("T")

SMALL = DIGITS | {"hidden": [16], "epochs": 1}
TIMEOUT_SECONDS = 240


class DrillError(AssertionError):
    """The daemons did not do what they should."""


def expect(condition: object, complaint: str) -> None:
    if not condition:
        raise DrillError(complaint)


def until(condition: Callable[[], T | None], what: str, seconds: float = TIMEOUT_SECONDS) -> T:
    """Other processes' files give no signal, so this looks again and again."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        expect(time.monotonic() < deadline, f"waited {seconds} s in vain for {what}")
        time.sleep(0.2)
    return result


class DrillSite(Daemon):
    """A daemon, and the commands that its operator would run on its machine."""

    def __init__(self, folder: Path) -> None:
        super().__init__(Home(folder))
        self.name = folder.name
        self.log = folder.with_suffix(".log")  # Outside the home, whose disk may be full.
        self.environment["OMP_NUM_THREADS"] = "1"

    @property
    def pid(self) -> int:
        assert self.process
        return self.process.pid

    def run(self, *line: object, check: bool = True) -> subprocess.CompletedProcess[str]:
        done = subprocess.run(
            [*self.prefix, *map(str, line)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            env=self.environment,
            timeout=TIMEOUT_SECONDS,
        )
        expect(not (check and done.returncode), f"at {self.name}, {line} said: {done.stderr}")
        return done

    def fedjury(self, verb: str, *arguments: object) -> str:
        return self.run(*FEDJURY, verb, self.home.folder, *arguments).stdout

    def ask(self, request: Command, kind: type[T]) -> T:
        """The daemon must share this process's loopback."""
        return asyncio.run(self.request(request, kind))

    def status(self) -> Status:
        return self.ask(GetStatus(), Status)

    def submit(self, nonce: int = 0, **draft: Any) -> Job:
        request = msgspec.convert({"privacy": "open", "settings": SMALL} | draft, Draft)
        return self.ask(SubmitJob(request, digest("drill", nonce)), Job)

    def rounds_done(self, job: bytes) -> int:
        if not self.home.store.exists():
            return 0
        with closing(Store(self.home.store)) as store:
            last = store.last_outcome(job)
        return last.round if last else 0

    def await_round(self, job: bytes, round: int) -> None:
        """Wait for as long as rounds keep being committed."""
        while (done := self.rounds_done(job)) < round:
            until(lambda: self.rounds_done(job) > done, f"round {done + 1} at {self.name}")

    def models(self, job: bytes) -> list[bytes]:
        """Those of the committed rounds, each checked against its file."""
        models = [round.record.model for round in read_history(self.home, job).rounds]
        for model in models:
            file = ModelStore(self.home.models).path(model)
            is_whole = file.exists() and hash_file(file).digest() == model
            expect(is_whole, f"{self.name} has lost the committed model {model.hex()}")
        return models


def make_sites(
    folder: Path, names: Sequence[str], without_data: Sequence[str] = ()
) -> list[DrillSite]:
    """A federation on loopback that approves its founder's jobs. No daemon runs yet."""
    sites = [DrillSite(folder / name) for name in names]
    shares = partition_digits(folder / "data", len(sites), 0).sites
    homes = {}
    for site, share in zip(sites, shares, strict=True):
        data = {} if site.name in without_data else {"main": str(share)}
        homes[site.name] = (site.home, {"dashboard": "off", "threads": 1, "data": data})
    asyncio.run(make_homes(homes))
    return sites


@contextmanager
def supervised(sites: Sequence[DrillSite], start: bool = True) -> Iterator[None]:
    """At the end of the block every daemon must stop cleanly, and have logged no traceback."""
    with running(sites, start):
        yield
        for site in sites:
            site.ask_to_stop()
        for site in sites:
            expect(site.stop() in (0, None), f"{site.name} did not stop cleanly; see {site.log}")
            expect("Traceback" not in site.log.read_text(), f"{site.log} has a traceback")


def finish(sites: Sequence[DrillSite], job: bytes, rounds: int) -> list[bytes]:
    """Wait until every site has the whole job, and return the models that all agree on."""
    for site in sites:
        site.await_round(job, rounds + 1)
    models = [site.models(job) for site in sites]
    expect(all(m == models[0] for m in models), "the sites disagree")
    expect(len(models[0]) == rounds, f"there are {len(models[0])} models for {rounds} rounds")
    return models[0]
