"""One member's node: it follows the ledger, keeps its links, and drives its jobs."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from fedjury.contracts.wire import Transport
from fedjury.node.config.identity import Keyring
from fedjury.node.config.settings import Consent, Host, Policy
from fedjury.node.driver.fetcher import Fetcher
from fedjury.node.driver.job import JobDriver
from fedjury.node.driver.provenance import ProvenanceLog
from fedjury.node.driver.request_handler import RequestHandler
from fedjury.node.driver.round import RoundDriver
from fedjury.node.driver.secure_sums import SecureSums
from fedjury.node.executors.compute import Compute
from fedjury.node.runtime.clock import Clock, Notifier
from fedjury.node.runtime.diagnostics import Diagnostics
from fedjury.node.runtime.tasks import first
from fedjury.node.store.account import Account
from fedjury.node.store.database import Store
from fedjury.node.store.retention import Retention
from fedjury.node.transport.peers import Caller, Peers
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Carried, Change, Entry, Join, Ledger, Submit
from fedjury.protocol.registry import JobEntry, Registry
from fedjury.roles.adversary import Adversary

MAX_OPEN_PROPOSALS = 32


@dataclass(eq=False)
class Node:
    keyring: Keyring
    consent: Consent
    policy: Policy
    registry: Registry
    ledger: Ledger
    store: Store
    retention: Retention
    compute: Compute
    peers: Peers
    clock: Clock
    diagnostics: Diagnostics
    adversary: Adversary
    host: Host | None = None
    """Who has the embedded chain."""
    chain: Transport | None = None
    """That chain, if this node is its host."""
    works: bool = True
    """A node that stands in for a stopped daemon during one command does not work on jobs."""
    round_driver: Callable[..., RoundDriver] = RoundDriver

    def __post_init__(self) -> None:
        self.name = self.keyring.name
        self.account = Account(self.name, self.policy, self.registry, self.store)
        self.jobs: dict[bytes, JobDriver] = {}
        self.changed = Notifier()
        """Notifies when the registry, a consent or a job's round has changed."""
        self.halted = ""
        """Why the ledger can no longer be followed."""
        self.following = asyncio.Event()
        """Set once all that is mirrored of the ledger has been read."""

    async def run(self) -> None:
        """Run until cancelled."""
        handler = RequestHandler(
            self.jobs, self.registry, self.store, self.compute.models, self.clock, self.chain
        )
        async with asyncio.TaskGroup() as owner:
            owner.create_task(self.peers.run(handler.answer))
            owner.create_task(self._watch_links())
            try:
                await self._follow()
            except* FedjuryError as errors:
                self.halted = str(first(errors))
                self.diagnostics.log.error("halted: %s", self.halted)
                self.following.set()
                self.changed.notify()

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for the registry to show something. Raises FedjuryError if the node halts."""
        await self.changed.until(lambda: self.halted or condition())
        if self.halted:
            raise FedjuryError(self.halted)

    def wake_rounds(self) -> None:
        for driver in self.jobs.values():
            if driver.round:
                driver.round.wake()

    async def _follow(self) -> None:
        async with asyncio.TaskGroup() as owner:
            async for entries in self.ledger.follow():
                for entry in entries:
                    self.registry.apply(entry)
                for job_entry in self.registry.jobs.values():
                    if job_entry.id not in self.jobs and self._should_drive(job_entry):
                        driver = self.jobs[job_entry.id] = self._new_job(job_entry)
                        if self.works:
                            owner.create_task(self._drive(driver))
                if not self.following.is_set() or _changes_links(entries):
                    self._configure_links()
                self.following.set()
                self.changed.notify()
                self.wake_rounds()

    def _should_drive(self, job_entry: JobEntry) -> bool:
        """A member's further proposals wait until earlier ones have started or been cancelled."""
        if self.name not in job_entry.roles:
            return False
        earlier = (driver.job_entry for driver in self.jobs.values())
        waiting = sum(x.state == "proposed" and x.submitter == job_entry.submitter for x in earlier)
        return job_entry.state != "proposed" or waiting < MAX_OPEN_PROPOSALS

    def _new_job(self, job_entry: JobEntry) -> JobDriver:
        name, registry, ledger = self.name, self.registry, self.ledger
        store, compute = self.store, self.compute
        clock, diagnostics, changed = self.clock, self.diagnostics, self.changed
        fetcher = Fetcher(
            job_entry, registry, self.keyring, store, compute.models, self.peers, clock, diagnostics
        )
        provenance = ProvenanceLog(
            name, job_entry, registry, ledger, fetcher, store, clock, diagnostics, changed
        )
        secure_sums = SecureSums(
            self.keyring,
            job_entry,
            registry,
            ledger,
            fetcher,
            store,
            compute,
            clock,
            diagnostics,
            changed,
        )
        new_round = partial(
            self.round_driver,
            keyring=self.keyring,
            ledger=ledger,
            store=store,
            compute=compute,
            fetcher=fetcher,
            peers=self.peers,
            clock=clock,
            diagnostics=diagnostics,
            adversary=self.adversary,
            provenance=provenance,
        )
        return JobDriver(
            name,
            job_entry,
            self.consent,
            self.account,
            registry,
            ledger,
            store,
            compute,
            clock,
            diagnostics,
            changed,
            fetcher,
            provenance,
            secure_sums,
            partial(self.retention.prune, job_entry),
            new_round,
        )

    async def _drive(self, driver: JobDriver) -> None:
        """What goes wrong in one job stops that job alone."""
        short = driver.job_entry.id.hex()[:12]
        try:
            await driver.run()
        except* FedjuryError as errors:
            driver.halted = str(first(errors))
            self.diagnostics.log.error("job %s is halted: %s", short, driver.halted)
        except* Exception as errors:
            driver.halted = f"{first(errors)!r}; the log has the traceback"
            self.diagnostics.bug(f"running job {short}", errors)
        self.changed.notify()

    async def _watch_links(self) -> None:
        while True:
            await self.peers.changed.next.wait()
            self.wake_rounds()

    def _configure_links(self) -> None:
        """Witnesses link to all of a job's sites; the others only to its witnesses."""
        me, registry, profiles = self.name, self.registry, self.registry.profiles()
        wanted: set[str] = set()
        if self.host:
            wanted.add(self.host.name)
            if registry.position < self.host.position:
                profiles[self.host.name] = self.host.profile
        callers: list[Caller] = []
        for job_entry in (driver.job_entry for driver in self.jobs.values()):
            wanted.update(job_entry.roles if me in job_entry.witnesses else job_entry.witnesses)
        for job_entry in registry.jobs.values():
            if self.chain or me in job_entry.roles:
                callers += (Caller("auditor", g.auditor, g.certificate) for g in job_entry.grants)
        if self.chain:
            wanted.update(profiles)  # So that a host that has moved is found again.
            invitations = registry.invitations.values()
            callers += (Caller("invitee", i.name, i.certificate) for i in invitations)
        callers += (Caller("member", name, p.certificate) for name, p in profiles.items())
        self.peers.configure(
            {caller.certificate: caller for caller in callers if caller.name != me},
            {name: profiles[name] for name in sorted(wanted - {me}) if name in profiles},
        )


def _changes_links(entries: Sequence[Entry]) -> bool:
    return any(isinstance(entry.event, Join | Change | Carried | Submit) for entry in entries)
