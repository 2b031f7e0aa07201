"""Checks a round's updates against their hashes and inspections, and rebuilds its global model."""

import asyncio
from functools import partial

from fedjury.node.audit.case import Case
from fedjury.node.audit.exhibits import Exhibits, Want
from fedjury.node.audit.rounds import Round, blame
from fedjury.protocol.codec import encode
from fedjury.protocol.messages import Offer, Record
from fedjury.protocol.work import Inspection
from fedjury.roles import aggregator


class Models:
    def __init__(self, case: Case, exhibits: Exhibits) -> None:
        self.updates = 0
        self.rebuilt = 0
        self._case = case
        self._exhibits = exhibits

    async def check(self, round: Round) -> None:
        """The round's base is on the shelf if it could be had; afterwards only its model is."""
        record = round.record or round.claimed
        if round.record:
            await self._rebuild(round, round.record, await self._inspect(round, round.record))
        else:
            self._skip(round, "the updates and the global model")
            if round.claimed:
                await self._hash_claimed(round, round.claimed)
        self._exhibits.clear_shelf(but=[record.model] if record else [])

    async def _inspect(self, round: Round, record: Record) -> set[str]:
        """Return the trainers whose updates are on the shelf and well formed."""
        shelf, base, sound = self._case.shelf, round.base, set()
        offers = {o.trainer: o for o in round.close.assignment.offers} if round.close else {}
        for trainer, source in record.sources.items():
            offer, update = offers.get(trainer), round.updates.get(trainer)
            if update and base and (refusal := round.terms.refusal(update)):
                self._compare(round, offer, Inspection(refusal))
                continue
            # Nobody fetches, and so nobody keeps, an update that is refused on its letter alone.
            maybe_unfetched = not (update and base) and (not offer or offer.inspection.refusal)
            stored = self._case.archive.model(source.model).exists()
            if maybe_unfetched and not (source.weight or stored):
                continue
            want = Want("update", source.model, round.number, trainer, record.keepers_of(trainer))
            here = await self._exhibits.model(want, update.model_bytes if update else None)
            self.updates += here
            if here and base and shelf.has(base):
                found = await asyncio.to_thread(aggregator.inspect, shelf, base, source.model)
                self._compare(round, offer, found)
                if not found.refusal:
                    sound.add(trainer)
            elif here and not source.weight:
                self._skip(round, f"the inspection of {trainer}'s update")
        return sound

    def _compare(self, round: Round, offer: Offer | None, found: Inspection) -> None:
        if offer and encode(offer.inspection) != encode(found):
            detail = f"it misreports {offer.trainer}'s update"
            blame(self._exhibits, round.closed, "close", detail)

    async def _rebuild(self, round: Round, record: Record, sound: set[str]) -> None:
        shelf, job, base = self._case.shelf, round.terms.job, round.base
        sources = [(t, record.sources[t]) for t in job.members("trainer") if t in record.sources]
        parts = {trainer: (s.model, s.weight) for trainer, s in sources if s.weight}
        rebuild = None
        if base and shelf.has(base) and parts.keys() <= sound:
            recipe = (shelf, job.rules.average, base, list(parts.values()))
            built = await asyncio.to_thread(aggregator.aggregate_digest, *recipe)
            if built == record.model:
                rebuild = partial(aggregator.aggregate, *recipe)
                self.rebuilt += 1
            else:
                detail = f"the updates give {built.hex()[:12]}, not {record.model.hex()[:12]}"
                blame(self._exhibits, round.committed, "global model", detail)
        else:
            self._skip(round, "whether the updates give the global model")
        want = Want("global model", record.model, round.number, round.committed.entry.author)
        here = await self._exhibits.model(want, record.model_bytes, rebuild)
        if here and shelf.path(record.model).stat().st_size != record.model_bytes:
            blame(self._exhibits, round.committed, "record", "it misstates the model's size")

    async def _hash_claimed(self, round: Round, claimed: Record) -> None:
        """A lost key must not hide a damaged file. The claim can accuse only this store."""
        for trainer, source in claimed.sources.items():
            if self._case.archive.model(source.model).exists():
                want = Want("update", source.model, round.number, trainer, ())
                await self._exhibits.model(want, None, needed=False)
        if self._case.archive.model(claimed.model).exists():
            want = Want("global model", claimed.model, round.number, round.committed.entry.author)
            await self._exhibits.model(want, None, needed=False)

    def _skip(self, round: Round, what: str) -> None:
        self._case.findings.skip(round.terms.listing.id, round.number, what)
