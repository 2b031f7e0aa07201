"""One member's node: it follows the ledger, keeps its links, and drives its jobs."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from functools import partial

from fedjury.contracts.wire import Transport
from fedjury.node.config.identity import Keyring
from fedjury.node.config.settings import Consent, Host, Policy
from fedjury.node.driver.departure import EVERY_JOB, WITHDRAWN, Departure, has_left, has_withdrawn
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
from fedjury.protocol.ledger import Entry, Join, Ledger, Post, Provenance, Settle
from fedjury.protocol.registry import JobEntry, Registry
from fedjury.protocol.registry.state import EVERY_ROUND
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
    sheds: bool = True
    """Whether it lets go of sealed values that it is done with. Simulated nodes share them."""

    def __post_init__(self) -> None:
        self.name = self.keyring.name
        self.registry.sheds = self._rounds_done_with if self.sheds else None
        self.account = Account(self.name, self.policy, self.registry, self.store)
        self.jobs: dict[bytes, JobDriver] = {}
        self.changed = Notifier()
        """Notifies when the registry, a consent or a job's round has changed."""
        self.halted = ""
        """Why the ledger can no longer be followed."""
        self.following = asyncio.Event()
        """Set once all that is mirrored of the ledger has been read."""
        self.paused = ""
        """Why this node signs and sends nothing for now."""
        self.links_to_all = False
        self.answer_move: Callable[[Caller, bytes], Awaitable[bytes]] | None = None
        self._departure = Departure(
            self.keyring, self.registry, self.ledger, self.peers, self.diagnostics, self.changed
        )
        self._owner: asyncio.TaskGroup | None = None
        self._driving: dict[bytes, asyncio.Task[None]] = {}
        self._telling: dict[bytes, asyncio.Task[None]] = {}
        """By job, the tasks that put a withdrawal on the ledger."""

    @property
    def hosts(self) -> bool:
        return self.host is not None and self.host.name == self.name

    async def run(self) -> None:
        """Run until cancelled."""
        handler = RequestHandler(
            self.jobs,
            self.registry,
            self.store,
            self.compute.models,
            self.clock,
            self.chain,
            self.answer_move,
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

    def pause(self, reason: str) -> None:
        """Stop all work on jobs, as a crash would. With no reason, take it up again."""
        if reason == self.paused:
            return
        self.paused = reason
        self.diagnostics.log.info("%s", reason or "this site's jobs go on")
        for tasks in (self._driving, self._telling):
            while tasks:
                tasks.popitem()[1].cancel()
        if not reason:
            self.jobs.update({job: self._new_job(x.job_entry) for job, x in self.jobs.items()})
        self._assign_tasks()
        self.changed.notify()

    def link_to_all(self, wanted: bool) -> None:
        self.links_to_all = wanted
        self._configure_links()

    async def withdraw(self, job: bytes) -> None:
        """Stop working on a job, or on `EVERY_JOB`, for good."""
        await self.clock.offload(self.store.save_item, job, "withdrawn", True)
        self._assign_tasks()
        self.changed.notify()
        await self.clock.offload(self.store.flush)

    async def _follow(self) -> None:
        try:
            async with asyncio.TaskGroup() as self._owner:
                async for entries in self.ledger.follow():
                    self._take(entries)
        finally:
            self._owner = None

    def _take(self, entries: Iterable[Entry]) -> None:
        only_rounds = self.following.is_set()
        for entry in entries:
            self.registry.apply(entry)
            only_rounds &= isinstance(entry.event, Provenance | Settle | Post)
            if self.sheds and isinstance(entry.event, Settle) and entry.event.job in self.jobs:
                driver = self.jobs[entry.event.job]
                has_stopped = driver.halted == WITHDRAWN
                driver.job_entry.shed(EVERY_ROUND if has_stopped else driver.rounds_done)
            if isinstance(entry.event, Join) and self.following.is_set():
                self._announce(entry.event)
        if not only_rounds:
            void = [job.id for job in self.registry.jobs.values() if self._is_void(job)]
            forgotten = set(void[:-MAX_OPEN_PROPOSALS])
            for job in forgotten & self.jobs.keys():
                del self.jobs[job]
                for tasks in (self._driving, self._telling):
                    if job in tasks:
                        tasks.pop(job).cancel()
            for job_entry in self.registry.jobs.values():
                is_new = job_entry.id not in self.jobs and job_entry.id not in forgotten
                if is_new and self._should_drive(job_entry):
                    self.jobs[job_entry.id] = self._new_job(job_entry)
            self._assign_tasks()
            self._configure_links()
        self.following.set()
        self.changed.notify()
        self.wake_rounds()

    def _rounds_done_with(self, job_entry: JobEntry) -> int:
        if self.name not in job_entry.roles:
            return EVERY_ROUND
        last = self.store.last_outcome(job_entry.id)
        return last.round if last else 0

    def _is_void(self, job_entry: JobEntry) -> bool:
        """A proposal that ended before this site approved it. Any member can make many."""
        is_asked = self.name in job_entry.roles and self.name not in job_entry.approvals
        return is_asked and job_entry.has_ended

    def _announce(self, join: Join) -> None:
        if self.name in self.registry.members and join.name != self.name:
            self.diagnostics.log.info(
                "%s has joined, with the fingerprint %s; ask its operator whether that is theirs",
                join.name,
                join.profile.fingerprint,
            )

    def _assign_tasks(self) -> None:
        """Each job is worked on, or else this site's withdrawal from it is made known."""
        owner, registry = None if self.paused else self._owner, self.registry
        for job, driver in self.jobs.items():
            if has_withdrawn(self.name, registry, self.store, driver.job_entry):
                driver.halted = WITHDRAWN * (not driver.is_over)
                if job in self._driving:
                    self._driving.pop(job).cancel()
                if owner and job not in self._telling:
                    self._telling[job] = owner.create_task(self._withdraw(driver))
            elif owner and self.works and job not in self._driving:
                self._driving[job] = owner.create_task(self._drive(driver))
        # A host stays a member until the others have moved, or its ledger would go with it.
        is_leaving = has_left(self.store) and registry.is_member(self.name) and not self.hosts
        if owner and is_leaving and EVERY_JOB not in self._telling:
            self._telling[EVERY_JOB] = owner.create_task(self._departure.leave())

    async def _withdraw(self, driver: JobDriver) -> None:
        """An update that has already gone out still gets its provenance entry."""
        async with asyncio.TaskGroup() as owner:
            if self.registry.is_member(self.name):
                owner.create_task(driver.provenance.write_entries(driver.rounds_done))
                owner.create_task(driver.read_for_account())
                await self._departure.withdraw(driver.job_entry)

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
        if self.chain or self.links_to_all:
            wanted.update(profiles)  # So that a host that has moved is found again.
        if self.chain:
            invitations = registry.invitations.values()
            callers += (Caller("invitee", i.name, i.certificate) for i in invitations)
        callers += (Caller("member", name, p.certificate) for name, p in profiles.items())
        self.peers.configure(
            {caller.certificate: caller for caller in callers if caller.name != me},
            {name: profiles[name] for name in sorted(wanted - {me}) if name in profiles},
        )
