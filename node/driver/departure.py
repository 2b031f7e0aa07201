"""Withdrawing from a job, or leaving. It holds once it is in the store; the ledger hears later."""

from dataclasses import dataclass
from functools import partial

from fedjury.node.runtime.clock import Notifier
from fedjury.node.runtime.diagnostics import Diagnostics
from fedjury.node.runtime.tasks import running
from fedjury.node.store.database import Store
from fedjury.protocol.errors import PermanentError
from fedjury.protocol.ledger import Call, Leave, Ledger, RefusedError, Remove, Vote, Withdraw
from fedjury.protocol.registry import JobEntry, Registry

EVERY_JOB = b""
WITHDRAWN = "this site has withdrawn from it"


def has_left(store: Store) -> bool:
    return bool(store.item(EVERY_JOB, "withdrawn", bool))


def has_withdrawn(name: str, registry: Registry, store: Store, job_entry: JobEntry) -> bool:
    """A restored home learns it from the ledger."""
    on_ledger = registry.is_member(name) and not job_entry.takes_part(name)
    return on_ledger or has_left(store) or bool(store.item(job_entry.id, "withdrawn", bool))


@dataclass(eq=False)
class Departure:
    name: str
    registry: Registry
    ledger: Ledger
    diagnostics: Diagnostics
    changed: Notifier

    async def withdraw(self, job_entry: JobEntry) -> None:
        """Tell the others, so that no round waits for this site."""

        def is_moot() -> bool:
            return job_entry.has_ended or not job_entry.takes_part(self.name)

        attempt = partial(self._send, Withdraw(job_entry.id))
        doing = f"record that this site has withdrawn from job {job_entry.id.hex()[:12]}"
        async with running(self.diagnostics.retry(doing, attempt)):
            await self.changed.until(is_moot)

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
