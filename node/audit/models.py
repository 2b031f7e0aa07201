"""Checks a round's updates against their hashes and inspections, and rebuilds its global model."""

import asyncio
from functools import partial

from fedjury.node.audit.rounds import Round, blame
from fedjury.node.audit.session import AuditSession
from fedjury.node.audit.verified_store import Reference, VerifiedStore
from fedjury.protocol.codec import encode
from fedjury.protocol.messages import AssignedUpdate, Record
from fedjury.protocol.work import Inspection
from fedjury.roles import aggregator


class Models:
    def __init__(self, session: AuditSession, verified: VerifiedStore) -> None:
        self.updates = 0
        self.rebuilt = 0
        self._session = session
        self._verified = verified

    async def check(self, round: Round) -> None:
        """The round's base is on the shelf if it could be had; afterwards only its model is."""
        record = round.record or round.claimed
        if round.record:
            await self._rebuild(round, round.record, await self._inspect(round, round.record))
        else:
            self._skip(round, "the updates and the global model")
            if round.claimed:
                await self._hash_claimed(round, round.claimed)
        self._verified.clear_scratch(but=[record.model] if record else [])

    async def _inspect(self, round: Round, record: Record) -> set[str]:
        """Return the trainers whose updates are on the shelf and well formed."""
        scratch, base, sound = self._session.scratch, round.base, set()
        offers = {o.trainer: o for o in round.close.assignment.offers} if round.close else {}
        for trainer, source in record.sources.items():
            offer, update = offers.get(trainer), round.updates.get(trainer)
            if update and base and (refusal := round.context.refusal(update)):
                self._compare(round, offer, Inspection(refusal))
                continue
            # Nobody fetches, and so nobody keeps, an update that is refused on its message alone.
            maybe_unfetched = not (update and base) and (not offer or offer.inspection.refusal)
            stored = self._session.untrusted.model(source.model).exists()
            if maybe_unfetched and not (source.weight or stored):
                continue
            reference = Reference(
                "update", source.model, round.number, trainer, record.keepers_of(trainer)
            )
            here = await self._verified.model(reference, update.model_bytes if update else None)
            self.updates += here
            if here and base and scratch.has(base):
                found = await asyncio.to_thread(aggregator.inspect, scratch, base, source.model)
                self._compare(round, offer, found)
                if not found.refusal:
                    sound.add(trainer)
            elif here and not source.weight:
                self._skip(round, f"the inspection of {trainer}'s update")
        return sound

    def _compare(self, round: Round, offer: AssignedUpdate | None, found: Inspection) -> None:
        if offer and encode(offer.inspection) != encode(found):
            detail = f"it misreports {offer.trainer}'s update"
            blame(self._verified, round.closed, "close", detail)

    async def _rebuild(self, round: Round, record: Record, sound: set[str]) -> None:
        scratch, job, base = self._session.scratch, round.context.job, round.base
        sources = [(t, record.sources[t]) for t in job.members("trainer") if t in record.sources]
        parts = {trainer: (s.model, s.weight) for trainer, s in sources if s.weight}
        rebuild = None
        if base and scratch.has(base) and parts.keys() <= sound:
            recipe = (scratch, job.rules.average, base, list(parts.values()))
            built = await asyncio.to_thread(aggregator.aggregate_digest, *recipe)
            if built == record.model:
                rebuild = partial(aggregator.aggregate, *recipe)
                self.rebuilt += 1
            else:
                detail = f"the updates give {built.hex()[:12]}, not {record.model.hex()[:12]}"
                blame(self._verified, round.committed, "global model", detail)
        else:
            self._skip(round, "whether the updates give the global model")
        reference = Reference(
            "global model", record.model, round.number, round.committed.entry.author
        )
        here = await self._verified.model(reference, record.model_bytes, rebuild)
        if here and scratch.path(record.model).stat().st_size != record.model_bytes:
            blame(self._verified, round.committed, "record", "it misstates the model's size")

    async def _hash_claimed(self, round: Round, claimed: Record) -> None:
        """A lost key must not hide a damaged file. The claim can accuse only this store."""
        for trainer, source in claimed.sources.items():
            if self._session.untrusted.model(source.model).exists():
                reference = Reference("update", source.model, round.number, trainer, ())
                await self._verified.model(reference, None, needed=False)
        if self._session.untrusted.model(claimed.model).exists():
            reference = Reference(
                "global model", claimed.model, round.number, round.committed.entry.author
            )
            await self._verified.model(reference, None, needed=False)

    def _skip(self, round: Round, what: str) -> None:
        self._session.findings.skip(round.context.job_entry.id, round.number, what)
