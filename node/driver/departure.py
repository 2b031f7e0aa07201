"""Withdrawing from a job, or leaving. It holds once it is in the store; the ledger hears later."""

from dataclasses import dataclass
from functools import partial
from typing import get_args

from fedjury.node.config.identity import Keyring
from fedjury.node.runtime.clock import Notifier
from fedjury.node.runtime.diagnostics import Diagnostics
from fedjury.node.runtime.tasks import running, task_group
from fedjury.node.store.database import Store
from fedjury.node.transport.peers import Peers
from fedjury.node.transport.wire import Deliver
from fedjury.protocol.errors import PermanentError
from fedjury.protocol.ledger import Call, Leave, Ledger, RefusedError, Remove, Vote, Withdraw
from fedjury.protocol.messages import MAX_NOTICES, Absence, Duty, sign
from fedjury.protocol.registry import JobEntry, Registry

EVERY_JOB = b""
WITHDRAWN = "this site has withdrawn from it"
FOR_GOOD = (MAX_NOTICES - 1) | 1
"""The last odd number, so that this Absence outranks any earlier one."""


def has_left(store: Store) -> bool:
    return bool(store.item(EVERY_JOB, "withdrawn", bool))


def has_withdrawn(name: str, registry: Registry, store: Store, job_entry: JobEntry) -> bool:
    """A restored home learns it from the ledger."""
    on_ledger = registry.is_member(name) and not job_entry.takes_part(name)
    return on_ledger or has_left(store) or bool(store.item(job_entry.id, "withdrawn", bool))


def _is_past(job_entry: JobEntry, round: int) -> bool:
    return job_entry.current_round > round


@dataclass(eq=False)
class Departure:
    keyring: Keyring
    registry: Registry
    ledger: Ledger
    peers: Peers
    diagnostics: Diagnostics
    changed: Notifier

    @property
    def name(self) -> str:
        return self.keyring.name

    async def withdraw(self, job_entry: JobEntry) -> None:
        """Tell the others, so that no round waits for this site."""

        def is_moot() -> bool:
            return job_entry.has_ended or not job_entry.takes_part(self.name)

        attempt = partial(self._send, Withdraw(job_entry.id))
        doing = f"record that this site has withdrawn from job {job_entry.id.hex()[:12]}"
        async with (
            running(self.diagnostics.retry(doing, attempt)),
            running(self._excuse(job_entry)),
        ):
            await self.changed.until(is_moot)

    async def _excuse(self, job_entry: JobEntry) -> None:
        """Say it in each round until the ledger shows it, which one from 0.1.0 never does."""
        duties = [duty for duty in get_args(Duty) if duty in job_entry.roles[self.name]]
        round = 0
        while True:
            await self.changed.until(partial(_is_past, job_entry, round))
            round = job_entry.current_round
            async with task_group() as owner:
                telling = [
                    owner.create_task(self._tell(witness, job_entry.id, round, duty))
                    for witness in job_entry.witnesses
                    for duty in duties
                    if witness != self.name
                ]
                await self.changed.until(partial(_is_past, job_entry, round))
                for task in telling:
                    task.cancel()

    async def _tell(self, witness: str, job: bytes, round: int, duty: Duty) -> None:
        signer = self.keyring.identity.signer
        signed = sign(self.registry.domain, signer, self.name, job, round, Absence(duty, FOR_GOOD))
        await self.peers.changed.until(partial(self.peers.is_linked, witness))
        deliver = partial(self.peers.ask, witness, Deliver(signed.envelope))
        await self.diagnostics.retry(f"tell {witness} not to wait for this site", deliver)

    async def leave(self) -> None:
        """Where the registry does not let a member leave alone, this votes for its removal."""
        name, registry = self.name, self.registry

        async def attempt() -> None:
            try:
                await self._send(Leave())
            except PermanentError:
                if name not in registry.motions.get(Remove(name), ()):
                    await self._send(Vote(Remove(name)))
                raise

        async with running(self.diagnostics.retry("record that this site has left", attempt)):
            await self.changed.until(partial(registry.is_removed, name))

    async def _send(self, call: Call) -> None:
        try:
            await self.ledger.send(call)
        except RefusedError as error:
            raise PermanentError(str(error)) from None
