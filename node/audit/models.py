"""Checks a round's updates against their hashes and inspections, and rebuilds its global model."""

import asyncio
from functools import partial

from msgspec.structs import replace

from fedjury.node.audit.rounds import Round, blame
from fedjury.node.audit.verified_store import Reference, VerifiedStore
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.messages import AssignedUpdate, Record
from fedjury.protocol.round import validate
from fedjury.protocol.work import Inspection
from fedjury.roles import aggregator


class Models:
    def __init__(self, verified: VerifiedStore) -> None:
        self.updates = 0
        self.rebuilt = 0
        self._session = verified.session
        self._verified = verified

    async def check(self, round: Round) -> None:
        """The base is in the scratch folder if it could be had; afterwards only the model is."""
        record = round.record or round.claimed
        if round.record:
            inspect = self._inspect_sums if round.context.groups else self._inspect
            await self._rebuild(round, round.record, await inspect(round, round.record))
        else:
            self._verified.skip(round.number, "the updates and the global model")
            if round.claimed:
                await self._hash_claimed(round, round.claimed)
        self._verified.clear_scratch(but=[record.model] if record else [])

    async def _inspect(self, round: Round, record: Record) -> set[str]:
        """Return the trainers whose updates are in the scratch folder and well formed."""
        scratch, base, sound = self._session.scratch, round.base, set()
        by_trainer = round.assigned
        for trainer, source in record.sources.items():
            assigned, update = by_trainer.get(trainer), round.updates.get(trainer)
            if (
                update
                and base
                and (refused := validate.screen_update(round.context, trainer, update))
            ):
                self._compare(round, assigned, refused)
                continue
            # Nobody fetches, and so nobody keeps, an update that is refused on its message alone.
            maybe_unfetched = not (update and base) and (
                not assigned or assigned.inspection.refusal
            )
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
                self._compare(round, assigned, found)
                if not found.refusal:
                    sound.add(trainer)
            elif here and not source.weight:
                self._verified.skip(round.number, f"the inspection of {trainer}'s update")
        return sound

    async def _inspect_sums(self, round: Round, record: Record) -> set[str]:
        """Likewise for groups. Masked updates are not kept, so each sum is the witnesses' word."""
        scratch, base, sound = self._session.scratch, round.base, set()
        sums = {total.group: total for total in round.close.assignment.sums} if round.close else {}
        for group, source in record.candidates.items():
            claimed = sums.get(group)
            if not (claimed.model_bytes if claimed else source.weight):
                continue
            reference = Reference(
                "update", source.model, round.number, group, record.keepers_of(group)
            )
            here = await self._verified.model(reference, claimed.model_bytes if claimed else None)
            self.updates += here
            if here and base and scratch.has(base):
                found = await asyncio.to_thread(aggregator.inspect, scratch, base, source.model)
                if not found.refusal:
                    sound.add(group)
                try:
                    if claimed:
                        validate.check_sum(claimed, replace(claimed, inspection=found))
                except InvalidError as error:
                    blame(self._verified, round.closed, "close", str(error))
        return sound

    def _compare(self, round: Round, assigned: AssignedUpdate | None, found: Inspection) -> None:
        try:
            if assigned:
                validate.check_inspection(assigned, found)
        except InvalidError as error:
            blame(self._verified, round.closed, "close", str(error))

    async def _rebuild(self, round: Round, record: Record, sound: set[str]) -> None:
        scratch, job, base = self._session.scratch, round.context.job, round.base
        sources = [(t, record.sources[t]) for t in job.members("trainer") if t in record.sources]
        parts = {s.group or trainer: s for trainer, s in sources if s.weight}
        rebuild = None
        if base and scratch.has(base) and parts.keys() <= sound:
            panels = [
                [(s.model, s.weight) for s in parts.values() if s.panel == panel]
                for panel in sorted({source.panel for _, source in sources})
            ]
            recipe = (scratch, job.rules.average, base)
            built = await asyncio.to_thread(aggregator.aggregate_digest, *recipe, *panels)
            if built == record.model:
                rebuild = partial(aggregator.aggregate, *recipe, *panels)
                self.rebuilt += 1
            else:
                self._blame(round, record, replace(record, model=built))
        else:
            self._verified.skip(round.number, "whether the updates give the global model")
        reference = Reference("global model", record.model, round.number, round.aggregator)
        here = await self._verified.model(reference, record.model_bytes, rebuild)
        if here:
            size = scratch.path(record.model).stat().st_size
            self._blame(round, record, replace(record, model_bytes=size))

    def _blame(self, round: Round, record: Record, rebuilt: Record) -> None:
        for artifact, detail in validate.record_faults(record, rebuilt):
            blame(self._verified, round.committed, artifact, detail)

    async def _hash_claimed(self, round: Round, claimed: Record) -> None:
        """A lost key must not hide a damaged file. The claim can accuse only this store."""
        for trainer, source in claimed.sources.items():
            if self._session.untrusted.model(source.model).exists():
                reference = Reference("update", source.model, round.number, trainer, ())
                await self._verified.model(reference, None, needed=False)
        if self._session.untrusted.model(claimed.model).exists():
            reference = Reference("global model", claimed.model, round.number, round.aggregator)
            await self._verified.model(reference, None, needed=False)
