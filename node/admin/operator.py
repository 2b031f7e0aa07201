"""Carries out an operator's commands on a running node."""

from msgspec.structs import replace

from fedjury.node.admin import commands
from fedjury.node.admin.commands import JobStatus, Status
from fedjury.node.admin.draft import Draft
from fedjury.node.admin.jobs import Jobs
from fedjury.node.admin.members import Members
from fedjury.node.admin.motions import Ballot
from fedjury.node.admin.profile_sync import ProfileSync
from fedjury.node.admin.status import (
    awaiting_vote,
    deployed,
    is_removed,
    job_status,
    with_faults,
    with_progress,
)
from fedjury.node.driver.job import JobDriver
from fedjury.node.driver.node import Node
from fedjury.protocol.job import Job
from fedjury.protocol.ledger import Cancel, Motion
from fedjury.protocol.round.state import Progress


class Operator:
    def __init__(self, node: Node, profile_sync: ProfileSync | None = None) -> None:
        """A node with no home on the disk has no `profile_sync`."""
        self.node = node
        self.dashboard = ""
        """Its address, for the status."""
        self._jobs = Jobs(node)
        self._members = Members(node, profile_sync)

    async def execute(self, command: commands.Command) -> object:
        """Raises FedjuryError."""
        match command:
            case commands.GetStatus():
                status = self.status()
                return replace(status, jobs=with_faults(status.jobs, self.node.store))
            case commands.MakeInvitation(name, hours):
                return await self.invite(name, hours)
            case commands.SubmitJob(draft, nonce):
                return await self.submit(draft, nonce)
            case commands.Retrain(job, reason):
                return await self._jobs.retrain(job, reason)
            case commands.ReviewJob(selector):
                return await self._jobs.review(selector)
            case commands.ApproveJob(job):
                return await self._jobs.approve(job)
            case commands.CancelJob(selector):
                return await self.vote(Cancel(await self._jobs.unfinished(selector)))
            case commands.CastVote(motion):
                return await self.vote(motion)
            case commands.SupportMotion(name):
                return await self._members.support(name)
            case commands.ReplaceKeys():
                return await self._members.replace_keys()
            case commands.MeetMember(card):
                return await self._members.meet(card)
            case commands.Relay(peer, request):
                await self.node.peers.await_link(peer)
                return await self.node.peers.ask(peer, request, 30)

    async def invite(self, name: str, hours: float) -> str:
        return await self._members.invite(name, hours)

    async def submit(self, draft: Draft, nonce: bytes = b"") -> Job:
        return await self._jobs.submit(draft, nonce)

    async def vote(self, motion: Motion) -> Ballot:
        return await self._members.vote(motion)

    def status(self) -> Status:
        node, peers = self.node, self.node.peers
        offline = {name: peers.why_offline(name) for name in peers.offline}
        troubles = [node.ledger.trouble, *node.diagnostics.troubles.values()]
        if self.node.host and not node.registry.position:
            troubles.append(
                "this site has no copy of the ledger; if none comes, get a card from another "
                "member with `fedjury members --card`, and give it to `fedjury members --meet`"
            )
        return Status(
            member=node.name,
            removed=is_removed(node.registry, node.name),
            jobs=tuple(self._job_status(driver, offline) for driver in self.node.jobs.values()),
            linked=tuple(filter(peers.is_linked, node.registry.members)),
            offline=offline,
            troubles=tuple(dict.fromkeys(filter(None, troubles))),
            motions=awaiting_vote(node.registry, node.name),
            deployed=deployed(node.store),
            dashboard=self.dashboard,
            halted=self.node.halted,
        )

    def _job_status(self, driver: JobDriver, offline: dict[str, str]) -> JobStatus:
        node = self.node
        status = job_status(
            node.name, node.registry, node.store, driver.job_entry, driver.job, driver.last
        )
        progress = Progress(status.phase, "", status.waiting_for)
        if driver.round:
            progress = driver.round.state.progress
        elif status.state == "running" and not (status.phase or driver.halted):
            progress.phase = "preparing"
        elif status.state == "finished" and not (driver.concluded or driver.halted):
            progress.phase = "deploying"
        status = with_progress(status, node.name, progress, offline)
        return replace(status, halted=driver.halted or status.halted)
