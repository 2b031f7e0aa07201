"""One member's node: it follows the ledger, keeps its links, and drives its jobs."""

import asyncio
from collections.abc import Sequence

from fedjury.node.config.settings import Consent, Host
from fedjury.node.driver.context import Context
from fedjury.node.driver.job import JobDriver
from fedjury.node.driver.request_handler import Chain, RequestHandler
from fedjury.node.runtime.tasks import first
from fedjury.node.transport.peers import Caller
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Carried, Change, Entry, HistoryError, Join, Profile, Submit
from fedjury.protocol.registry import JobEntry

MAX_OPEN_PROPOSALS = 32


class Node:
    def __init__(
        self,
        context: Context,
        consent: Consent,
        host: Host | None = None,
        chain: Chain | None = None,
        works: bool = True,
    ) -> None:
        """`host` has the embedded chain; that is this node if it is given `chain`.

        A node that stands in for a stopped daemon during one command does not work on jobs.
        """
        self.context = context
        self.jobs: dict[bytes, JobDriver] = {}
        self.halted = ""
        """Why the ledger can no longer be trusted."""
        self.following = asyncio.Event()
        """Set once all that is mirrored of the ledger has been read."""
        self.host = host
        self._consent = consent
        self._chain = chain
        self._works = works

    async def run(self) -> None:
        """Run until cancelled."""
        context = self.context
        async with asyncio.TaskGroup() as owner:
            owner.create_task(
                context.peers.run(RequestHandler(context, self.jobs, self._chain).answer)
            )
            owner.create_task(self._watch_links())
            try:
                await self._follow()
            except* HistoryError as errors:
                self.halted = str(first(errors))
                context.diagnostics.log.error("halted: %s", self.halted)
                self.following.set()
                context.changed.notify()

    async def _follow(self) -> None:
        context = self.context
        async with asyncio.TaskGroup() as owner:
            async for entries in context.ledger.follow():
                for entry in entries:
                    context.registry.apply(entry)
                for job_entry in context.registry.jobs.values():
                    if job_entry.id not in self.jobs and self._takes_up(job_entry):
                        driver = self.jobs[job_entry.id] = JobDriver(
                            context, job_entry, self._consent
                        )
                        if self._works:
                            owner.create_task(self._drive(driver))
                if not self.following.is_set() or _changes_links(entries):
                    self._arrange_links()
                self.following.set()
                context.changed.notify()
                self._nudge()

    def _takes_up(self, job_entry: JobEntry) -> bool:
        """A member's further proposals wait until earlier ones have started or been cancelled."""
        if self.context.name not in job_entry.roles:
            return False
        earlier = (driver.job_entry for driver in self.jobs.values())
        waiting = sum(x.state == "proposed" and x.submitter == job_entry.submitter for x in earlier)
        return job_entry.state != "proposed" or waiting < MAX_OPEN_PROPOSALS

    async def _drive(self, driver: JobDriver) -> None:
        """What goes wrong in one job stops that job alone."""
        diagnostics = self.context.diagnostics
        try:
            await driver.run()
        except* FedjuryError as errors:
            driver.halted = str(first(errors))
            diagnostics.log.error(
                "job %s is halted: %s", driver.job_entry.id.hex()[:12], driver.halted
            )
        except* Exception as errors:
            driver.halted = f"{first(errors)!r}; the log has the traceback"
            diagnostics.bug(f"running job {driver.job_entry.id.hex()[:12]}", errors)
        self.context.changed.notify()

    async def _watch_links(self) -> None:
        while True:
            await self.context.peers.changed.next.wait()
            self._nudge()

    def _nudge(self) -> None:
        for driver in self.jobs.values():
            if driver.round:
                driver.round.nudge()

    def _arrange_links(self) -> None:
        """Witnesses link to all of a job's sites; the others only to its witnesses."""
        me, registry = self.context.name, self.context.registry
        profiles: dict[str, Profile] = {
            name: member.profile
            for name, member in registry.members.items()
            if member.removed_at is None
        }
        wanted: set[str] = set()
        if self.host:
            wanted.add(self.host.name)
            if registry.position < self.host.position:
                profiles[self.host.name] = self.host.profile
        callers: list[Caller] = []
        for job_entry in (driver.job_entry for driver in self.jobs.values()):
            wanted.update(job_entry.roles if me in job_entry.witnesses else job_entry.witnesses)
        for job_entry in registry.jobs.values():
            if self._chain or me in job_entry.roles:
                callers += (Caller("auditor", g.auditor, g.certificate) for g in job_entry.grants)
        if self._chain:
            wanted.update(profiles)  # So that a host that has moved is found again.
            invitations = registry.invitations.values()
            callers += (Caller("invitee", i.name, i.certificate) for i in invitations)
        callers += (Caller("member", name, p.certificate) for name, p in profiles.items())
        self.context.peers.arrange(
            {caller.certificate: caller for caller in callers if caller.name != me},
            {name: profiles[name] for name in sorted(wanted - {me}) if name in profiles},
        )


def _changes_links(entries: Sequence[Entry]) -> bool:
    return any(isinstance(entry.event, Join | Change | Carried | Submit) for entry in entries)
