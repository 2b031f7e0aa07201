"""A keeper's duties: getting the files that a round leaves it, and handing them on."""

import asyncio
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from fedjury.node.driver.fetcher import Fetcher
from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.store.retention import KEPT_ROUNDS
from fedjury.node.transport.wire import Keep
from fedjury.protocol.codec import decode
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.messages import Record
from fedjury.protocol.round.results import Offer, keepers_needed
from fedjury.protocol.round.timeouts import SLOWEST_LINK

ANSWER_SECONDS = 20.0
"""An heir answers after so long even if it is still downloading, and is then asked again."""
_TOO_SLOW = "it takes too long"


def _patience(size: int) -> float:
    return 2 * ANSWER_SECONDS + size / SLOWEST_LINK


async def fetch_round(
    fetcher: Fetcher, round: int, record: Record, aggregator: str, offers: Mapping[str, Offer]
) -> None:
    """Get what this site must keep of a committed round. After a restore it may lack any of it.

    The job needs only the latest global model, and the others may have removed the rest.
    """
    job_entry, name = fetcher.job_entry, fetcher.keyring.name

    def is_old() -> bool:
        return round <= job_entry.committed_rounds - KEPT_ROUNDS

    if not await fetcher.model(
        record.model, record.model_bytes, "global", round, aggregator, is_old
    ):
        await fetcher.clock.offload(fetcher.store.note_removed, job_entry.id, round)
    for author, offer in offers.items():
        is_due = name in job_entry.witnesses and name in (author, *record.keepers_of(author))
        if is_due and offer.is_evidence and not fetcher.models.has(offer.model):
            await fetcher.model(
                offer.model, offer.model_bytes, "update", round, author, lambda: True
            )


@dataclass(frozen=True)
class Duty:
    """An update that this site keeps for the others."""

    round: int
    model: bytes
    copies: int
    author: str = ""
    keepers: tuple[str, ...] = ()


class Keeper:
    """For one job."""

    def __init__(self, fetcher: Fetcher) -> None:
        self._fetcher = fetcher
        self._store, self._clock, self._peers = fetcher.store, fetcher.clock, fetcher.peers
        self._job_entry, self._name = fetcher.job_entry, fetcher.keyring.name
        self._job = fetcher.job_entry.id
        self._purges = 0
        self.purged = self._store.removed(self._job).purged

    @contextmanager
    def purging(self) -> Iterator[None]:
        """It takes on nothing meanwhile, or two that purge at once could rely on each other."""
        self._purges += 1
        try:
            yield
        finally:
            self._purges -= 1
            self.purged = self._store.removed(self._job).purged

    def _is_lost(self, model: bytes) -> bool:
        return model in self._fetcher.damaged or not self._fetcher.models.has(model)

    async def repair(self) -> None:
        """For ever: replace the files that turn out to be damaged."""
        while True:
            await self._fetcher.found_damage.wait()
            self._fetcher.found_damage.clear()
            await self._fetcher.diagnostics.retry("replace a damaged file", self.refetch)

    async def refetch(self) -> int:
        """Get the lost files of finished rounds, as far as the others have them. Count those."""
        store, job, fetcher, fetched = self._store, self._job, self._fetcher, 0
        lost = [x for x in store.holdings(job) if self._is_lost(x[0])]
        if lost:
            await asyncio.gather(*map(self._peers.await_link, self._others))
        for model, kind, round in lost:
            outcome = store.outcome(job, round)
            sized = outcome.record if outcome else None if round else store.job(job)
            if sized and kind in ("global", "update") and self._is_lost(model):
                size, source = sized.model_bytes, self._job_entry.submitter
                try:
                    async with self._clock.timeout(_patience(size)):
                        fetched += await fetcher.model(
                            model, size, kind, round, source, lambda: True
                        )
                except TimeoutError:  # Too few are online, for the other files as well.
                    break
        return fetched

    @property
    def _others(self) -> list[str]:
        return [name for name in self._job_entry.witnesses if name != self._name]

    def duties(self) -> list[Duty]:
        """It waits for the disk."""
        store, job, job_entry = self._store, self._job, self._job_entry
        with store.write_lock:
            inherited = {model for model, kind, _ in store.holdings(job) if kind == "inherited"}
        outcomes = store.outcomes(job)
        duties = [
            Duty(outcome.round, source.model, outcome.record.copies, author, keepers)
            for outcome in outcomes
            for author, source in outcome.record.candidates.items()
            if self._name in (keepers := outcome.record.keepers_of(author))
            or source.model in inherited
        ]
        # A site that has stopped in mid-round never read the record, which may name it.
        round = len(outcomes) + 1
        closed = job_entry.quorum_certificates.get((round, "close"))
        is_void = job_entry.has_ended and round > job_entry.committed_rounds
        has_panels = (spec := store.job(job)) and spec.panels
        if closed and (has_panels or self._name in closed.signers) and not is_void:
            copies = keepers_needed(job_entry)
            duties += (Duty(round, model, copies) for model in store.held(job, round, "update"))
        return [
            d for d in duties if store.knows(job, d.model) and self._fetcher.models.has(d.model)
        ]

    async def hand_on(self, duty: Duty, failed: dict[str, str]) -> bool:
        """Whether as many other witnesses now keep it as it had keepers, of whom one is honest.

        `failed` collects why each witness has not. One that has timed out is not asked again.
        """
        keepers, wanted = duty.keepers, duty.copies
        size = self._fetcher.models.path(duty.model).stat().st_size
        for heir in sorted(
            self._others, key=lambda name: (name not in keepers, name == duty.author)
        ):
            if wanted and not failed.get(heir, "").endswith(_TOO_SLOW):
                try:
                    await self._ask(heir, Keep(self._job, duty.round, duty.model, size))
                    wanted -= 1
                except (PeerError, InvalidError) as error:
                    failed[heir] = str(error)
        return not wanted

    async def _ask(self, heir: str, request: Keep) -> None:
        try:
            async with self._clock.timeout(_patience(request.size)):
                while not decode(bool, await self._peers.ask(heir, request, 3 * ANSWER_SECONDS)):
                    await self._clock.sleep(0.1)
        except TimeoutError:
            raise PeerError(f"{heir}: {_TOO_SLOW}") from None

    async def inherit(self, request: Keep, caller: str) -> bool:
        """False while the update is still on its way here. Raises PeerError."""
        store, job, round, model = self._store, self._job, request.round, request.model
        if not {self._name, caller}.issubset(self._job_entry.witnesses):
            raise PeerError("only witnesses keep updates")
        if not ((outcome := store.outcome(job, round)) and (spec := store.job(job))):
            raise PeerError(f"it has not yet reached round {round}")
        if all(source.model != model for source in outcome.record.candidates.values()):
            return True  # No audit will ask for it.
        if request.size > 2 * spec.model_bytes + 2**20:
            raise InvalidError("no update is so large")
        self._check_willing(round)
        try:
            async with self._clock.timeout(ANSWER_SECONDS):
                here = await self._fetcher.model(
                    model, request.size, "update", round, caller, lambda: True
                )
        except TimeoutError:
            return False
        if not here:
            raise PeerError("it could not get a true copy")
        await self._clock.offload(self._take, round, model)
        return True

    def _check_willing(self, round: int) -> None:
        if self._purges or self._store.removed(self._job).covers(round):
            raise PeerError("it no longer keeps that round's files")

    def _take(self, round: int, model: bytes) -> None:
        store, job = self._store, self._job
        with store.write_lock:
            self._check_willing(round)
            if not self._fetcher.models.has(model):
                raise PeerError("it pruned the file just as it arrived")
            store.hold(job, model, "inherited", round)
            store.release(job, model, round, ["spare"])
            store.flush()
