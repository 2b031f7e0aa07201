"""What a site may take back alone: its part in a job, its membership, an invitation, a grant."""

import hashlib
from collections.abc import Callable
from contextlib import suppress

from fedjury.node.admin.commands import Departed
from fedjury.node.admin.job_selection import jobs_of, matching, select_job, short
from fedjury.node.admin.ledger_calls import LedgerCalls
from fedjury.node.admin.motions import invitation_id, open_invitations
from fedjury.node.driver.departure import EVERY_JOB, has_withdrawn
from fedjury.node.driver.node import Node
from fedjury.node.runtime.text import listed
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.ledger import Dismiss, Grant, Revoke

RECORDING_SECONDS = 5
"""How long a command waits for the ledger to hear of what already holds."""


class Leaving:
    """Every method raises FedjuryError."""

    def __init__(self, node: Node) -> None:
        self._node = node
        self._ledger = LedgerCalls(node)

    async def withdraw(self, selector: str) -> Departed:
        """It needs no ledger. It cannot be undone, so the latest job is not guessed."""
        node = self._node
        latest = select_job(node.registry, node.store, node.name, selector)
        fitting = matching(jobs_of(node.registry, node.name), node.store.job, selector)
        unfinished = [x for x in fitting if not x.has_ended]
        joined = [
            x for x in unfinished if not has_withdrawn(node.name, node.registry, node.store, x)
        ]
        chosen = joined or unfinished[-1:]
        if not chosen:
            raise FedjuryError(f"job {short(latest.id)} is {latest.state} already")
        if len(chosen) > 1:
            jobs = listed(short(job_entry.id) for job_entry in chosen)
            raise FedjuryError(f"the jobs {jobs} are unfinished; choose one with --job ID")
        (job_entry,) = chosen
        await node.withdraw(job_entry.id)
        recorded = await self._shows(lambda: not job_entry.takes_part(node.name))
        return Departed(job=job_entry.id, recorded=recorded, hosts_ledger=False)

    async def leave(self) -> Departed:
        node = self._node
        await node.withdraw(EVERY_JOB)
        recorded = not node.hosts and await self._shows(lambda: node.registry.is_removed(node.name))
        return Departed(job=None, recorded=recorded, hosts_ledger=node.hosts)

    async def _shows(self, condition: Callable[[], bool]) -> bool:
        with suppress(TimeoutError):
            async with self._node.clock.timeout(RECORDING_SECONDS):
                await self._node.changed.until(condition)
        return condition()

    async def revoke(self, selector: str) -> str:
        """Return the invitation's id."""
        await self._ledger.catch_up()
        invitations = open_invitations(self._node.registry, self._ledger.now())
        wanted = selector.strip()
        chosen = {i.address for i in invitations if wanted.lower() == invitation_id(i.address)}
        chosen = chosen or {i.address for i in invitations if wanted and wanted == i.name}
        if len(chosen) != 1:
            which = "several open invitations are" if chosen else "no open invitation is"
            raise FedjuryError(
                f"{which} known as {selector[:64]!r}; `fedjury members` lists their ids, "
                "and whoever has joined"
            )
        (address,) = chosen
        await self._ledger.send(Revoke(address))
        return invitation_id(address)

    async def dismiss(self, auditor: str, selector: str) -> bytes:
        """Return the job."""
        node = self._node
        await self._ledger.catch_up()
        job_entry = select_job(node.registry, node.store, node.name, selector)
        asked = (m for m in node.registry.motions if isinstance(m, Grant) and m.job == job_entry.id)
        grants = [g for g in (*job_entry.grants, *asked) if not job_entry.is_dismissed(g)]
        certificates = {grant.certificate for grant in grants if grant.auditor == auditor}
        if not certificates:
            auditors = listed(sorted({grant.auditor for grant in grants})) or "nobody"
            raise FedjuryError(
                f"{auditor[:64]!r} has no grant for job {short(job_entry.id)}; {auditors} has one"
            )
        for certificate in certificates:
            await self._ledger.send(Dismiss(job_entry.id, hashlib.sha256(certificate).digest()))
        return job_entry.id
