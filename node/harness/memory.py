"""A federation on the network in memory, under the virtual clock."""

import asyncio
import random
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fedjury.contracts.embedded.inline import InlineChain
from fedjury.node.admin.operator import Operator
from fedjury.node.config.identity import Identity, Keyring
from fedjury.node.config.settings import Config, Consent
from fedjury.node.driver.node import Node
from fedjury.node.executors.compute import Compute
from fedjury.node.harness.federation import Federation
from fedjury.node.harness.ledger import Chains, MemoryLedger, SharedChain
from fedjury.node.harness.network import Network, Port
from fedjury.node.harness.sharing import KeepAll, SharedCompute
from fedjury.node.harness.sites import Site
from fedjury.node.harness.task_cache import TaskCache
from fedjury.node.harness.virtual import VirtualClock
from fedjury.node.runtime.diagnostics import Diagnostics
from fedjury.node.runtime.tasks import running
from fedjury.node.store.database import Store
from fedjury.node.store.retention import Retention
from fedjury.node.succession.mover import Mover
from fedjury.node.transport.peers import Peers
from fedjury.protocol.codec import digest
from fedjury.protocol.ledger import Domain, Invite, Join, Profile, Vote
from fedjury.protocol.registry import Registry
from fedjury.protocol.work import Request
from fedjury.roles.privacy.gate import Gate
from fedjury.roles.runtime.config import WorkerConfig
from fedjury.roles.storage.models import ModelStore
from fedjury.roles.worker import Worker

EPOCH = 1_800_000_000
"""The chain's time when the virtual clock starts."""
SPARE_BYTES = Config(format=1).spare_updates_mib << 20


class RestorableStore(Store):
    def snapshot(self) -> bytes:
        return self._writer.serialize()

    def restore(self, snapshot: bytes) -> None:
        self._writer.deserialize(snapshot)

    def damage(self, chance: random.Random) -> None:
        """Flip a bit in a job or an outcome, if there is one."""
        table = chance.choice(["jobs", "outcomes"])
        if rows := self._rows(f"rowid, body FROM {table}"):
            row, body = chance.choice(rows)
            flipped = int.from_bytes(body) ^ 1 << chance.randrange(8 * len(body))
            with self._transaction() as db:
                query = f"UPDATE {table} SET body = ? WHERE rowid = ?"
                db.execute(query, (flipped.to_bytes(len(body)), row))


class SharedStore(RestorableStore):
    def knows(self, job: bytes, model: bytes) -> bool:
        """A file in the shared folder needs no download."""
        return True


@dataclass(frozen=True)
class Backup:
    site: str
    store: bytes
    files: Path
    mirrored: dict[Domain, int]


class MemoryFederation(Federation):
    """Its keys and its privacy noise follow from the seed and the names, so that runs repeat.

    They protect nothing.
    """

    def __init__(
        self,
        sites: dict[str, Site],
        folder: Path,
        clock: VirtualClock,
        owner: asyncio.TaskGroup,
        seed: int,
        share: bool,
    ) -> None:
        super().__init__(list(sites), clock, owner, seed)
        self.network = Network(clock, seed)
        self.work_seconds: Callable[[str, Request], float] = lambda site, request: 0
        """How much virtual time a site's worker takes over a request."""
        self._sites = sites
        self._folder = folder
        self._shared: dict[bytes, Any] | None = {} if share else None
        self._worker = TaskCache().worker if share else Worker
        self._identities = {name: Identity.from_seed(digest("harness", name)) for name in sites}
        self.stores = {name: (SharedStore if share else RestorableStore)(None) for name in sites}
        self._entropy = {n: np.random.default_rng([seed, i]).bytes for i, n in enumerate(sites)}
        first = SharedChain(self._found(), self.names[0])
        self.domain = first.chain.domain
        chains = Chains(self.domain, {self.domain: first}, self._is_served)
        self.ledgers = {
            name: MemoryLedger(
                chains, self.network, clock, name, identity.signer, self.stores[name]
            )
            for name, identity in self._identities.items()
        }

    @property
    def chain(self) -> InlineChain:
        """The latest that any site has moved to."""
        return max(self.ledgers.values(), key=lambda ledger: len(ledger.moves)).shared.chain

    def _is_served(self, shared: SharedChain) -> bool:
        is_paused = shared.host in self.nodes and self.nodes[shared.host].paused
        return (
            shared.host in self._tasks
            and self.ledgers[shared.host].shared is shared
            and not is_paused
        )

    def back_up(self, name: str) -> Backup:
        """Copy a site's home as it is now."""
        files = Path(tempfile.mkdtemp(prefix="backup-", dir=self._folder))
        shutil.copytree(self._home(name), files, dirs_exist_ok=True)
        return Backup(name, self.stores[name].snapshot(), files, dict(self.ledgers[name].mirrored))

    async def restore(self, backup: Backup) -> None:
        """Start a site again from a backup. A chain that it hosts, and its part in a move, stay."""
        name, ledger = backup.site, self.ledgers[backup.site]
        await self.stop(*{name}.intersection(self.started))
        if ledger.shared.host != name and not ledger.pledge.wish:
            ledger.mirrored |= {d: n for d, n in backup.mirrored.items() if d == ledger.domain}
        shutil.rmtree(self._home(name))
        shutil.copytree(backup.files, self._home(name))
        self.stores[name].restore(backup.store)
        await self.start(name)

    def models(self, name: str) -> Path:
        return (self._home(name) if self._shared is None else self._folder) / "models"

    def _home(self, name: str) -> Path:
        return self._folder / f"site-{self.names.index(name)}"

    def _profile(self, name: str) -> Profile:
        listens = self._sites[name].listens
        return self._identities[name].profile([f"memory:{self.names.index(name) + 1}"] * listens)

    def _found(self) -> InlineChain:
        founder, *others = self.names
        signer = self._identities[founder].signer
        chain = InlineChain(
            signer, founder, self._profile(founder), clock=lambda: EPOCH + int(self.clock.now())
        )
        for name in others:
            invitee = Identity.from_seed(digest("guest", name))
            invite = Invite(invitee.signer.address, invitee.certificate, EPOCH + 3600)
            chain.apply(signer, Vote(invite))
            chain.apply(invitee.signer, Join(name, self._profile(name)))
        return chain

    @asynccontextmanager
    async def _open(self, name: str) -> AsyncIterator[Operator]:
        site, identity, clock = self._sites[name], self._identities[name], self.clock
        home = self._home(name)
        models = ModelStore(self.models(name), False)
        setup = WorkerConfig(
            member=name,
            models=str(models.folder),
            state=str(home / "worker"),
            data=site.aliases,
            salt=digest("salt", name),
            workloads=dict(site.workloads),
            durable=False,
            min_patients=site.policy.min_patients,
        )
        worker, turn = self._worker(setup, site.adversary), asyncio.Lock()
        worker.workspace.versions.now = lambda: EPOCH + clock.now()
        worker.workspace.gate = Gate(self._entropy[name])

        async def executor(request: Request) -> object:
            async with turn:
                if seconds := self.work_seconds(name, request):
                    await clock.sleep(seconds)
                return await clock.offload(partial(worker.handle, request))

        diagnostics = Diagnostics(name, clock)
        store, shared = self.stores[name], self._shared
        ledger = self.ledgers[name]
        ledger.finish_move()
        store.drop_damaged()
        node = Node(
            Keyring(name, identity),
            Consent(submitters=(self.names[0],) * site.consents),
            site.policy,
            Registry(self.domain),
            ledger,
            store,
            (Retention if shared is None else KeepAll)(store, models, name, SPARE_BYTES),
            Compute(models, clock, executor)
            if shared is None
            else SharedCompute(models, clock, executor, shared),
            Peers(Port(self.network, name, identity.certificate), clock, diagnostics),
            clock,
            diagnostics,
            site.adversary,
            sheds=shared is None,
        )
        mover = Mover(node, ledger)
        async with running(node.run()), running(mover.run()):
            await node.following.wait()
            yield Operator(node, mover=mover)

    async def close(self) -> None:
        try:
            await super().close()
        finally:
            for store in self.stores.values():
                store.close()
