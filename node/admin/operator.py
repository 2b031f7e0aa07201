"""Carries out an operator's commands on a running node."""

from msgspec.structs import replace

from fedjury.node.admin import commands
from fedjury.node.admin.commands import JobStatus, Status
from fedjury.node.admin.jobs import Jobs
from fedjury.node.admin.leaving import Leaving
from fedjury.node.admin.members import Members
from fedjury.node.admin.moving import agree
from fedjury.node.admin.profile_sync import ProfileSync
from fedjury.node.admin.purge import purge
from fedjury.node.admin.status import job_status, stored_status, with_faults, with_progress
from fedjury.node.driver.job import JobDriver
from fedjury.node.driver.node import Node
from fedjury.node.succession.mover import Mover
from fedjury.node.succession.stances import if_host_is_lost
from fedjury.protocol.ledger import Cancel
from fedjury.protocol.round.progress import Progress


class Operator:
    def __init__(
        self, node: Node, profile_sync: ProfileSync | None = None, mover: Mover | None = None
    ) -> None:
        """A node with no home on the disk has no `profile_sync`."""
        self.node = node
        self.dashboard = ""
        """Its address, for the status."""
        self.jobs = Jobs(node)
        self.members = Members(node, profile_sync)
        self.leaving = Leaving(node)
        self._mover = mover
        self._home = profile_sync.home if profile_sync else None

    async def execute(self, command: commands.Command) -> object:
        """Raises FedjuryError."""
        match command:
            case commands.GetStatus():
                status = self.status()
                return replace(status, jobs=with_faults(status.jobs, self.node.store))
            case commands.MakeInvitation(name, hours):
                return await self.members.invite(name, hours)
            case commands.SubmitJob(draft, nonce, beyond_policy):
                return await self.jobs.submit(draft, nonce, beyond_policy)
            case commands.Retrain(job, reason, added):
                return await self.jobs.retrain(job, reason, added)
            case commands.ReviewJob(selector, only_show):
                return await self.jobs.review(selector, only_show)
            case commands.ApproveJob(job, beyond_policy):
                return await self.jobs.approve(job, beyond_policy)
            case commands.CancelJob(selector):
                return await self.members.vote(Cancel(await self.jobs.unfinished(selector)))
            case commands.PurgeJob():
                return await purge(self.node, command)
            case commands.Refetch():
                return sum([await job.keeper.refetch() for job in list(self.node.jobs.values())])
            case commands.CastVote(motion):
                return await self.members.vote(motion)
            case commands.SupportMotion(name):
                return await self.members.support(name)
            case commands.ReplaceKeys():
                return await self.members.replace_keys()
            case commands.MeetMember(card):
                return await self.members.meet(card)
            case commands.WithdrawFromJob(selector):
                return await self.leaving.withdraw(selector)
            case commands.LeaveFederation():
                return await self.leaving.leave()
            case commands.RevokeInvitation(selector):
                return await self.leaving.revoke(selector)
            case commands.DismissAuditor(auditor, selector):
                return await self.leaving.dismiss(auditor, selector)
            case commands.MoveFederation():
                assert self._mover
                return await agree(self.node, self._mover, self._home, command)
            case commands.Relay(peer, request):
                await self.node.peers.await_link(peer)
                return await self.node.peers.ask(peer, request, 30)

    def status(self) -> Status:
        node, peers = self.node, self.node.peers
        offline = {name: peers.why_offline(name) for name in peers.offline}
        troubles = [node.ledger.trouble, *node.diagnostics.troubles.values()]
        if node.host and node.host.name in offline and node.ledger.trouble:
            troubles[0] += f"; {if_host_is_lost(node.host.name)}"
        if self.node.host and not node.registry.position:
            troubles.append(
                "this site has no copy of the ledger; if none comes, get a card from another "
                "member with `fedjury members --card`, and give it to `fedjury members --meet`"
            )
        jobs = (self._job_status(driver, offline) for driver in node.jobs.values())
        return replace(
            stored_status(node.name, node.registry, node.store, jobs),
            running=True,
            linked=tuple(filter(peers.is_linked, node.registry.members)),
            offline=offline,
            troubles=tuple(dict.fromkeys(filter(None, troubles))),
            dashboard=self.dashboard,
            halted=self.node.halted,
            moving=self._mover.progress() if self._mover else "",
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
