"""The demo's daemon processes. None outlives the demo, however that ends."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

from fedjury.node.admin.commands import GetStatus, Status
from fedjury.node.admin.control import NotRunningError, command
from fedjury.node.config.home import Home
from fedjury.protocol.errors import FedjuryError

LOOK_SECONDS = 0.1
STOP_SECONDS = 10


class Daemons:
    def __init__(self) -> None:
        self._processes: dict[Home, asyncio.subprocess.Process] = {}

    async def start(self, home: Home, adversary: str = "") -> None:
        with (home.folder / "daemon.log").open("ab") as log:
            self._processes[home] = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "fedjury.node", "run", str(home.folder), "--tied"),
                *(("--adversary", adversary) if adversary else ()),
                stdin=asyncio.subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    async def status(self, home: Home) -> Status:
        """Waits for a daemon that is still starting. Raises FedjuryError if any has ended."""
        while True:
            for ended, process in self._processes.items():
                if process.returncode is not None:
                    raise FedjuryError(f"a daemon has stopped; see {ended.folder / 'daemon.log'}")
            with suppress(NotRunningError):
                return await command(home, GetStatus(), Status)
            await asyncio.sleep(LOOK_SECONDS)

    async def stop(self) -> None:
        processes = self._processes.values()
        for process in processes:
            assert process.stdin
            process.stdin.close()
        ends = [asyncio.create_task(process.wait()) for process in processes]
        if ends and (await asyncio.wait(ends, timeout=STOP_SECONDS))[1]:
            for process in processes:
                with suppress(ProcessLookupError):
                    process.kill()
            await asyncio.wait(ends)


@asynccontextmanager
async def open_daemons() -> AsyncIterator[Daemons]:
    daemons = Daemons()
    try:
        yield daemons
    finally:
        await daemons.stop()
