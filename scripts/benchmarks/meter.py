"""Counting the CPU time, memory and bytes of nodes on Linux."""

import asyncio
import os
import re
import shutil
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from fedjury.node.launcher.processes import spawn
from fedjury.protocol.errors import FedjuryError

SAMPLE_SECONDS = 0.2
TIMEOUT_SECONDS = 900
QUIET_SAMPLES = 4
QUIET_CORES = 0.05
"""A node that uses no more than this has finished starting."""


@dataclass(frozen=True)
class Sample:
    time: float
    cpu: float
    """Seconds that all nodes have used so far."""
    resident: dict[str, int]
    peak: dict[str, int]
    """By node: the sum of its processes' high-water marks."""


def environment(threads: int) -> dict[str, str]:
    """The same for both sides: bytecode is cached, and loopback goes through no proxy."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name != "PYTHONDONTWRITEBYTECODE" and not name.lower().endswith("_proxy")
    }
    return kept | {"OMP_NUM_THREADS": str(threads), "CUDA_VISIBLE_DEVICES": ""}


class Meter:
    """Each node is a process and all its descendants."""

    def __init__(
        self, folder: Path, env: Mapping[str, str], prefixes: Mapping[str, Sequence[str]] = {}
    ) -> None:
        """A node's prefix puts it on its network."""
        self.samples: list[Sample] = []
        self._folder, self._env, self._prefixes = folder, env, prefixes
        self._roots: dict[str, subprocess.Popen[bytes]] = {}
        self._cpu: dict[str, float] = {}

    def start(self, name: str, *command: str | Path) -> None:
        if name in self._roots:
            self._roots[name].communicate()
        line = (*self._prefixes.get(name, ()), *command)
        self._roots[name] = spawn(line, self.log(name), self._env, self._folder)

    def has_ended(self, name: str) -> bool:
        return self._roots[name].poll() == 0

    def listens(self, name: str, port: int) -> bool:
        tables = Path(f"/proc/{self._roots[name].pid}/net").glob("tcp*")
        return any(re.search(rf":{port:04X} \S+ 0A ", table.read_text()) for table in tables)

    def log(self, name: str) -> Path:
        return self._folder / f"{name}.log"

    async def until(self, condition: Callable[[], object]) -> None:
        """Take samples meanwhile. Raises FedjuryError if a node fails or time runs out."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while True:
            self._sample()
            if condition():
                return
            for name, root in self._roots.items():
                if root.poll():
                    raise FedjuryError(f"{name} has stopped: {self._log_tail(name)}")
            if time.monotonic() > deadline:
                first = next(iter(self._roots))
                raise FedjuryError(f"the run is stuck; {first} says: {self._log_tail(first)}")
            await asyncio.sleep(SAMPLE_SECONDS)

    async def until_idle(self) -> Sample:
        """Wait until the nodes have nothing left to do."""
        first = len(self.samples)

        def is_quiet() -> bool:
            if len(self.samples) - first < QUIET_SAMPLES:
                return False
            then, now = self.samples[-QUIET_SAMPLES], self.samples[-1]
            return now.cpu - then.cpu < QUIET_CORES * (now.time - then.time) * len(self._roots)

        await self.until(lambda: is_quiet() and not self._has_work())
        return self.samples[-1]

    def traffic(self, ports: Collection[int]) -> dict[str, tuple[int, int]] | None:
        """Each node's bytes sent and received on open links, as the kernel has counted them."""
        if not (ss := shutil.which("ss")):
            return None
        ends = " or ".join(f"sport = :{port} or dport = :{port}" for port in ports)
        command = [ss, "--tcp", "--info", "--numeric", "--processes", "--oneline", f"( {ends} )"]
        ss_output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
        counts = bytes_by_process(ss_output)
        return {name: counts.get(root.pid, (0, 0)) for name, root in self._roots.items()}

    def close(self) -> None:
        """Flower and anvil do not end with their standard input, so whole trees are killed."""
        processes = [process for tree in self._trees().values() for process in tree]
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for root in self._roots.values():
            root.communicate()

    def _log_tail(self, name: str) -> str:
        return self.log(name).read_text(errors="replace")[-600:]

    def _has_work(self) -> bool:
        """On a busy machine, a process may use no CPU only because it gets none."""
        busy = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
        return any(process.status() in busy for tree in self._trees().values() for process in tree)

    def _trees(self) -> dict[str, list[psutil.Process]]:
        children = defaultdict(list)
        for process in psutil.process_iter(["ppid"]):
            children[process.info["ppid"]].append(process)
        trees = {}
        for name, root in self._roots.items():
            tree = trees[name] = [p for p in children[os.getpid()] if p.pid == root.pid]
            for process in tree:
                tree.extend(children[process.pid])
        return trees

    def _sample(self) -> None:
        resident, peak = Counter[str](), Counter[str]()
        for name, tree in self._trees().items():
            cpu = 0.0
            for process in tree:
                # One that has just ended is in its parent's time for children.
                with suppress(psutil.NoSuchProcess, FileNotFoundError, ProcessLookupError):
                    cpu += sum(process.cpu_times()[:4])
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    resident[name] += 1024 * _number(r"VmRSS:\s*", status)
                    peak[name] += 1024 * _number(r"VmHWM:\s*", status)
            self._cpu[name] = max(cpu, self._cpu.get(name, 0.0))  # A node may have ended.
        self.samples.append(Sample(time.time(), sum(self._cpu.values()), resident, peak))


def peaks(samples: Sequence[Sample]) -> dict[str, int]:
    names = {name for sample in samples for name in sample.peak}
    return {name: max(sample.peak.get(name, 0) for sample in samples) for name in sorted(names)}


def bytes_by_process(ss_output: str) -> dict[int, tuple[int, int]]:
    """Sum the lines of `ss`, which leaves out a counter that is zero."""
    sent, received = Counter[int](), Counter[int]()
    for line in ss_output.splitlines():
        if pid := _number("pid=", line):
            sent[pid] += _number("bytes_acked:", line)
            received[pid] += _number("bytes_received:", line)
    return {pid: (sent[pid], received[pid]) for pid in sent}


def _number(label: str, text: str) -> int:
    found = re.search(rf"{label}(\d+)", text)
    return int(found[1]) if found else 0
