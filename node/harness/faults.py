"""The faults that a schedule draws from."""

import os
import random
from collections import Counter
from dataclasses import dataclass

from fedjury.node.harness.memory import MemoryFederation
from fedjury.protocol.job import Job

FAULTS = (
    *("noise", "partition", "heal", "restart", "stop", "restart all", "back up", "restore"),
    *("damage", "withdraw", "move"),
)


@dataclass(eq=False)
class Faults:
    """They stay within what four sites with one cheat can bear.

    So one site's disk is unlucky, one site withdraws, and the federation moves once.
    """

    federation: MemoryFederation
    job: Job
    chance: random.Random
    leaders: list[str]
    """The sites that could take the ledger over."""

    def __post_init__(self) -> None:
        self.struck: Counter[str] = Counter()
        """Those that came before the job had ended."""
        self.withdrawn = self.leader = ""
        self._backup = self.federation.back_up(self.chance.choice(self.federation.names))
        self._lost: set[str] = set()

    async def run(self, patience: float) -> None:
        """Afterwards all is mended. Raises TimeoutError if a move needs the host that is lost."""
        federation, chance = self.federation, self.chance
        for _ in range(chance.randint(4, 12)):
            drivers = [node.jobs.get(self.job.id) for node in federation.nodes.values()]
            is_running = not any(driver and driver.is_over for driver in drivers)
            if await self._strike(fault := chance.choice(FAULTS)) and is_running:
                self.struck[fault] += 1
            await federation.clock.sleep(chance.expovariate(1 / 3))
        federation.network.heal()
        await self._start_all()
        if self.leader:
            await federation.until(self._has_moved, patience)
            self._lost.clear()
            await self._start_all()
            await federation.until(self._has_moved, patience)

    def _has_moved(self) -> bool:
        federation = self.federation
        return all(
            name in federation.nodes and federation.ledgers[name].shared.host == self.leader
            for name in federation.names
            if name not in self._lost
        )

    async def _start_all(self) -> None:
        for name in self.federation.names:
            if name not in self._lost and name not in self.federation.started:
                await self.federation.start(name)

    async def _strike(self, fault: str) -> bool:
        """Return whether it could happen just now."""
        federation, chance, unlucky = self.federation, self.chance, self._backup.site
        network, names = federation.network, federation.names
        name = chance.choice(names)
        match fault:
            case "back up":
                self._backup = federation.back_up(unlucky)
            case "restore" if unlucky not in self._lost:
                await federation.restore(self._backup)
            case "damage":
                return await self._damage(unlucky)
            case "withdraw" if not self.withdrawn and name in federation.nodes:
                await federation.withdraw(name, self.job)
                self.withdrawn = name
                if name == unlucky:  # An older backup would not know of it.
                    self._backup = federation.back_up(unlucky)
            case "move" if not self.leader:
                await self._move()
            case "noise":
                network.loss = chance.choice([0, 0.02, 0.1, 0.3])
                network.duplication = chance.choice([0, 0.3])
                network.delay = (0, chance.choice([0.01, 0.3, 2]))
            case "partition":
                network.partition(chance.sample(names, chance.randint(1, len(names) // 2)))
            case "heal":
                network.partition()
                await self._start_all()
            case "restart all":
                await federation.stop(*federation.started)
                await self._start_all()
            case "stop" | "restart" if name not in self._lost:
                await federation.stop(*{name}.intersection(federation.started))
                if fault == "restart":
                    await federation.start(name)
            case _:
                return False
        return True

    async def _damage(self, name: str) -> bool:
        """Flip a bit in some of a site's files, while it runs or while it is stopped."""
        federation, chance = self.federation, self.chance
        restarts = name in federation.started and chance.random() < 0.5
        if restarts:
            await federation.stop(name)
        paths = sorted(path for path in federation.models(name).parent.rglob("*") if path.is_file())
        paths = [path for path in paths if path.stat().st_size]
        for path in chance.sample(paths, chance.randint(1, len(paths))) if paths else ():
            data = bytearray(path.read_bytes())
            data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
            path.write_bytes(data)
            os.utime(
                path, ns=(0, chance.getrandbits(60))
            )  # Else the real clock's tick would count.
        if name not in federation.started:
            federation.stores[name].damage(chance)
        if restarts:
            await federation.start(name)
        return bool(paths)

    async def _move(self) -> None:
        """The others agree on a new host. The old one is well, or lost until they have moved."""
        federation, chance = self.federation, self.chance
        host, *others = federation.names
        self.leader = chance.choice(self.leaders)
        if chance.random() < 0.5:
            self._lost.add(host)
            await federation.stop(*{host}.intersection(federation.started))
        await self._start_all()
        await federation.move(self.leader, *chance.sample(others, len(others)))
