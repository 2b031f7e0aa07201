"""The sizes of a benchmark, and the runs that its measures share."""

import asyncio
import sys
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory

from fedjury.protocol.errors import FedjuryError
from fedjury.scripts.benchmarks.fashion import partition_fashion
from fedjury.scripts.benchmarks.federation import run_fedjury
from fedjury.scripts.benchmarks.flare import start_flare
from fedjury.scripts.benchmarks.flower import start_flower
from fedjury.scripts.benchmarks.peers import Peer, Start, find_peer, run_peer
from fedjury.scripts.benchmarks.results import AbsentError
from fedjury.scripts.benchmarks.runs import Case, Run, Side


@dataclass(frozen=True)
class Sizes:
    rounds: int
    """Where a round takes seconds. As in all runs, the first is not timed."""
    slow_rounds: int
    """With the most sites, and in Flower's current mode."""
    small_rounds: int
    examples: int
    most_sites: int
    repeats: int
    tries: int
    anvils: int


FULL = Sizes(6, 4, 31, 60_000, 20, 5, 100, 20)
QUICK = Sizes(3, 2, 11, 12_000, 6, 3, 10, 10)
PEERS: dict[str, tuple[str, Start]] = {
    "Flower": ("flwr", start_flower),
    "FLARE": ("nvflare", start_flare),
}


@dataclass
class BenchContext:
    quick: bool
    pythons: dict[str, str]
    """For "Flower", "FLARE" and an "earlier" fedjury."""
    fashion: Path
    anvil: str
    scratch: Path | None = None
    runs: dict[tuple[Side, Case], Run] = field(default_factory=dict)
    peers: dict[str, Peer] = field(default_factory=dict)
    _failures: dict[tuple[Side, Case], FedjuryError] = field(default_factory=dict)

    @property
    def sizes(self) -> Sizes:
        return QUICK if self.quick else FULL

    def peer(self, name: str) -> Peer:
        if name not in self.peers:
            self.peers[name] = find_peer(name, PEERS[name][0], self.pythons[name])
        return self.peers[name]

    def folder(self) -> TemporaryDirectory[str]:
        return TemporaryDirectory(
            prefix="fedjury-bench-", dir=self.scratch and self.scratch.absolute()
        )

    def run(self, case: Case, side: Side = "fedjury") -> Run:
        """Each is made once. Raises FedjuryError."""
        if (side, case) in self._failures:
            raise self._failures[side, case]
        if (side, case) not in self.runs:
            try:
                self.runs[side, case] = self._run(case, side)
            except FedjuryError as error:
                self._failures[side, case] = error
                raise
        return self.runs[side, case]

    def _run(self, case: Case, side: Side) -> Run:
        if not Path("/proc/self/status").exists():
            raise AbsentError("nodes are metered through Linux's /proc, which is absent here")
        system = side.partition(",")[0]
        peer = self.peer(system) if system in PEERS else None
        print(f"  running {side}: {case}, {case.rounds} rounds", file=sys.stderr, flush=True)
        with self.folder() as name:
            folder = Path(name)
            data = (
                []
                if case.dummy_bytes
                else partition_fashion(self.fashion, folder, case.sites, case.examples)
            )
            if peer:
                return asyncio.run(run_peer(PEERS[system][1], peer, side, case, folder, data))
            return asyncio.run(run_fedjury(case, folder, data))
