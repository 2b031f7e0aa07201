"""Carries out an operator's commands on a running node."""

import os
import time

from fedjury.node.config import Host
from fedjury.node.driver.job import JobDriver
from fedjury.node.identity import Identity
from fedjury.node.node import Node
from fedjury.node.operator import commands
from fedjury.node.operator.commands import JobStatus, Status
from fedjury.node.operator.draft import Draft
from fedjury.node.operator.invitation import Invitation
from fedjury.node.operator.line import Line
from fedjury.node.operator.motions import Ballot, ballot, is_carried
from fedjury.protocol.codec import decode, encode
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.protocol.ledger import Invite, Motion, Vote
from fedjury.protocol.sealing import job_key
from fedjury.protocol.submission import check_job, submission
from fedjury.protocol.work import Prepare, Prepared, Survey, Surveyed


class Operator:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._context = node.context
        self._line = Line(node)

    async def execute(self, command: commands.Command) -> object:
        """Raises FedjuryError."""
        match command:
            case commands.GetStatus():
                return self.status()
            case commands.MakeInvitation(name, hours):
                return await self.invite(name, hours)
            case commands.SubmitJob(draft, nonce):
                return await self.submit(draft, nonce)
            case commands.ApproveJob(job):
                await self._node.jobs[job].approve()
                return self._node.jobs[job].job
            case commands.CastVote(motion):
                return await self.vote(motion)

    async def vote(self, motion: Motion) -> Ballot:
        registry, name = self._context.registry, self._context.name
        await self._line.catch_up()
        if not is_carried(registry, motion):
            await self._line.send(Vote(motion))
            await self._line.until(
                lambda: is_carried(registry, motion) or name in registry.motions.get(motion, ())
            )
        return ballot(registry, motion)

    def status(self) -> Status:
        context = self._context
        troubles = [*context.journal.troubles.values()]
        if context.ledger.trouble:
            troubles.insert(0, f"cannot reach the ledger: {context.ledger.trouble}")
        return Status(
            member=context.name,
            jobs=tuple(map(_job_status, self._node.jobs.values())),
            offline={
                name: context.peers.reasons.get(name, "it has not called")
                for name in context.peers.offline
            },
            troubles=tuple(dict.fromkeys(troubles)),
            halted=self._node.halted,
        )

    async def invite(self, name: str, hours: float) -> str:
        context, seed = self._context, os.urandom(32)
        guest, registry = Identity.from_seed(seed), context.registry
        expires = int(time.time() + hours * 3600)
        await context.ledger.send(
            Vote(Invite(guest.signer.address, guest.certificate, expires, name))
        )
        await context.changed.until(lambda: guest.signer.address in registry.invitations)
        host = self._node.host
        if host:
            host = Host(host.name, registry.members[host.name].profile, registry.position)
        return Invitation(1, registry.domain, host, seed, name).token()

    async def submit(self, draft: Draft, nonce: bytes = b"") -> Job:
        context, registry = self._context, self._context.registry
        members = {n: m.profile for n, m in registry.members.items() if m.removed_at is None}
        roster = draft.roster(members)
        mine = next((seat for seat in roster if seat.member == context.name), None)
        if mine is None:
            raise FedjuryError(f"a job's submitter must take part; add {context.name} to its sites")
        prepared = await context.workshop.ask(Prepare(draft.spec, draft.seed), Prepared)
        job = decode(Job, encode(draft.job(roster, prepared, nonce or os.urandom(32))))
        check_job(job)
        if {"trainer", "tester"} & set(mine.roles):
            await context.workshop.ask(Survey(job.id, job.workload), Surveyed)
        key = job_key(context.identity.sealing, registry.domain, job.id, registry.removals)
        context.store.save_key(job.id, key)
        context.store.hold(job.id, job.model, "global", 0)
        context.store.save_job(job)
        context.store.consent(job.id)
        await context.flush()
        await context.ledger.send(submission(registry.domain, job, context.name, key))
        await context.changed.until(lambda: job.id in self._node.jobs)
        return job


def _job_status(driver: JobDriver) -> JobStatus:
    listing = driver.listing
    phase, aggregator, waiting_for = "", "", tuple[str, ...]()
    if driver.round:
        progress = driver.round.board.progress
        phase, aggregator, waiting_for = progress.phase, progress.aggregator, progress.waiting_for
    elif listing.state == "proposed":
        phase = "approval"
        waiting_for = tuple(name for name in listing.roles if name not in listing.approvals)
    return JobStatus(
        id=listing.id,
        job=driver.job,
        submitter=listing.submitter,
        state=listing.state if driver.is_over or listing.state == "proposed" else "running",
        rounds_done=driver.rounds_done,
        phase=phase,
        aggregator=aggregator,
        waiting_for=waiting_for,
        halted=driver.halted,
    )
