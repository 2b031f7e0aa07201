"""Daemon processes. None outlives the process that started it, however that ends."""

import asyncio
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from fedjury.node.admin.commands import Command, GetStatus, JobStatus, Status
from fedjury.node.admin.control import NotRunningError, command
from fedjury.node.config.home import Home
from fedjury.node.store.history import JobHistory, job_history, open_records
from fedjury.protocol.errors import FedjuryError

T = TypeVar("T")

FEDJURY = (sys.executable, "-P", "-m", "fedjury.node")
POLL_SECONDS = 0.1
START_SECONDS = 240
STOP_SECONDS = 30


def spawn(
    line: Sequence[str | Path], log: Path, env: Mapping[str, str], cwd: Path | None = None
) -> subprocess.Popen[bytes]:
    """Its standard input ends when this process does. Ctrl-C does not reach it."""
    with log.open("ab") as out:
        return subprocess.Popen(
            line, stdin=subprocess.PIPE, stdout=out, stderr=out, env=env, cwd=cwd, process_group=0
        )


def daemon_command(home: Home, *options: str) -> list[str]:
    """With `--tied`, a daemon stops at the end of its standard input."""
    return [*FEDJURY, "run", str(home.folder), "--tied", *options]


class Daemon:
    """`fedjury run` in one home. It can be stopped and started again."""

    def __init__(self, home: Home, *options: str) -> None:
        self.home = home
        self.control_home = home
        """The same folder as this process reaches it, if only the daemon has it mounted."""
        self.log = home.folder / "daemon.log"
        self.prefix: Sequence[str] = ()
        """A command that runs the rest of its line, such as `nsenter`."""
        self.options: Sequence[str] = options
        self.environment = dict(os.environ)
        self.process: subprocess.Popen[bytes] | None = None

    def start(self) -> None:
        line = [*self.prefix, *daemon_command(self.home, *self.options)]
        self.process = spawn(line, self.log, self.environment)

    @property
    def is_alive(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def ask_to_stop(self) -> None:
        if self.process and self.process.stdin:
            self.process.stdin.close()

    def stop(self, kill: bool = False) -> int | None:
        """Return the daemon's exit status, or None if it was not started."""
        if (process := self.process) is None:
            return None
        with process:
            if not kill:
                self.ask_to_stop()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(STOP_SECONDS)
            process.kill()
        self.process = None
        return process.returncode

    def check(self) -> None:
        """Raises FedjuryError unless the daemon runs."""
        if not self.is_alive:
            raise FedjuryError(f"a daemon has stopped; see {self.log}")

    async def request(self, request: Command, kind: type[T]) -> T:
        """Waits for a daemon that is still starting. Raises FedjuryError."""
        deadline = time.monotonic() + START_SECONDS
        while time.monotonic() < deadline:
            self.check()
            with suppress(NotRunningError):
                return await command(self.control_home, request, kind)
            await asyncio.sleep(POLL_SECONDS)
        raise FedjuryError(f"a daemon does not start; see {self.log}")


@contextmanager
def running(daemons: Sequence[Daemon], start: bool = True) -> Iterator[None]:
    """However the block ends, the daemons are stopped, all at once."""
    with ExitStack() as stack:
        for daemon in daemons:
            stack.callback(daemon.stop)
        for daemon in daemons:
            stack.callback(daemon.ask_to_stop)
            if start:
                daemon.start()
        yield


async def await_job(
    daemons: Sequence[Daemon], job: bytes, on_status: Callable[[JobStatus], object] = id
) -> None:
    """Return when every site has the whole job. Raises FedjuryError if one stops or halts."""
    waiting = list(daemons)
    while waiting:
        for daemon in daemons:
            daemon.check()
        status = await waiting[0].request(GetStatus(), Status)
        found = next((each for each in status.jobs if each.id == job), None)
        if halted := status.halted or (found and found.halted):
            raise FedjuryError(f"{status.member} has halted: {halted}")
        if found and found.state == "finished" and not found.phase:
            del waiting[0]
            continue
        if found:
            on_status(found)
        await asyncio.sleep(POLL_SECONDS)


def read_history(home: Home, job: bytes) -> JobHistory:
    with open_records(home) as (store, registry):
        return job_history(store, registry.jobs[job])
