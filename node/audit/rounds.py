"""Plays a job's committed rounds again, through the same `Terms` as its witnesses did.

Two threads run through a job: the model, and the standing that each verdict leaves. The ledger's
record pins both in every round, so a round that cannot be recomputed costs only its own check: the
next starts from what that record pins. A signer is called false only on evidence that is whole.
"""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import TypeVar

from msgspec.structs import replace

from fedjury.node.audit.case import Case
from fedjury.node.audit.exhibits import Exhibits, Want
from fedjury.node.audit.findings import Artifact
from fedjury.node.store import Outcome
from fedjury.protocol.codec import decode, encode
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.evidence import Standing, Task, Verdict
from fedjury.protocol.job import Job
from fedjury.protocol.messages import Assignment, Close, Letter, Message, Record, Update
from fedjury.protocol.registry import Listing, Settlement
from fedjury.protocol.round.terms import Judgement, Opening, Terms
from fedjury.protocol.sealing import Place, unseal
from fedjury.protocol.submission import check_job, open_job

T = TypeVar("T")


@dataclass
class Round:
    """What is established of a committed round. What could not be is None or left out."""

    terms: Terms
    closed: Settlement
    committed: Settlement
    base: bytes | None
    close: Close | None = None
    record: Record | None = None
    claimed: Record | None = None
    """The store's word for a record that does not open: good only for finding files to check."""
    letters: dict[bytes, Letter[Message]] = field(default_factory=dict)
    updates: dict[str, Update] = field(default_factory=dict)
    """Those assigned, as their trainers signed them."""
    tasks: tuple[Task, ...] = ()
    verdict: Verdict | None = None
    recomputed: bool = False

    @property
    def number(self) -> int:
        return self.terms.round


def blame(exhibits: Exhibits, by: Settlement, artifact: Artifact, detail: str) -> None:
    """Name an aggregator, and the witnesses who signed for it."""
    want = Want(artifact, by.entry.transaction, by.settle.round, by.entry.author)
    exhibits.find("false", want, (by.entry.author, *by.signers), detail)


async def open_settlement(
    case: Case, exhibits: Exhibits, settled: Settlement, kind: type[T]
) -> T | None:
    settle, author = settled.settle, settled.entry.author
    key = await exhibits.key(settle.sealed, settle.round, author)
    if key is None:
        return None
    place = Place(case.registry.domain, settle.job, settle.round, author, settle.stage)
    try:
        return unseal(key, place, kind, settle.sealed)
    except InvalidError as error:
        blame(exhibits, settled, settle.stage, str(error))
        return None


async def read_records(case: Case, listing: Listing, exhibits: Exhibits) -> dict[int, Record]:
    """Those that open, by round, as their witnesses signed them."""
    records = {}
    for (round, stage), settled in listing.settlements.items():
        if stage == "record" and (record := await open_settlement(case, exhibits, settled, Record)):
            records[round] = record
    return records


async def read_job(case: Case, listing: Listing, exhibits: Exhibits) -> Job | None:
    want = Want("job", listing.id, 0, listing.submitter)
    key = await exhibits.key(listing.submit.sealed, 0, listing.submitter)
    job = None
    if key and listing.entry.block not in case.chain.unsealed:
        try:
            job = open_job(case.registry.domain, listing, key)
        except InvalidError as error:
            exhibits.find("false", want, (listing.submitter,), str(error))
    if (stored := case.archive.job(listing.id)) is not None:
        kept = _decoded(Job, stored)
        if kept and kept.id == listing.id:
            job = job or kept  # Its id, which the ledger shows, is its hash.
        else:
            exhibits.find("altered", want, (case.holder,), "the stored copy has another hash")
    if job is None:
        case.findings.skip(listing.id, None, "the whole job, which does not open")
        return None
    if case.bundle:
        case.bundle.store.save_job(job)
    return job


class Rounds:
    def __init__(self, case: Case, listing: Listing, job: Job, exhibits: Exhibits) -> None:
        """Raises FedjuryError if the job's rules are not installed."""
        check_job(job)
        self._case = case
        self._listing = listing
        self._job = job
        self._exhibits = exhibits
        self._opening = Opening.first(job)
        self._base: bytes | None = job.model
        self._standing_known = True
        self._unbroken = True
        """Whether every close and verdict so far is known, and so all of the opening."""

    async def __aiter__(self) -> AsyncIterator[Round]:
        for number in range(1, self._listing.committed_rounds + 1):
            yield await self._play(number)

    async def _play(self, number: int) -> Round:
        case, listing = self._case, self._listing
        closed, committed = (listing.settlements[number, stage] for stage in ("close", "record"))
        if not self._unbroken:
            # Rounds without a better loss can no longer be counted, so take the ledger's word.
            stale = self._job.patience * committed.settle.last
            self._opening = replace(self._opening, stale_rounds=stale)
        terms = Terms(case.registry, listing, self._job, self._opening)
        round = Round(terms, closed, committed, self._base)
        round.close = await open_settlement(case, self._exhibits, closed, Close)
        round.record = await open_settlement(case, self._exhibits, committed, Record)
        await self._gather(round)
        if committed.settle.last != terms.last:
            when = "before" if committed.settle.last else "after"
            blame(self._exhibits, committed, "record", f"it ends the job {when} the rules do")

        stored = case.archive.outcome(listing.id, number)
        outcome = _decoded(Outcome, stored) if stored is not None else None
        judgement = await asyncio.to_thread(self._judge, round)
        round.recomputed = judgement is not None
        if judgement is None and outcome and round.record:
            kept = Judgement(outcome.following.standing, outcome.verdict, ())
            judgement = kept if kept.id == round.record.verdict else None
        if round.record is None and outcome:
            round.claimed = outcome.record
        self._advance(round, judgement)
        self._check_outcome(round, stored, outcome)
        return round

    async def _gather(self, round: Round) -> None:
        close, record = round.close, round.record
        offers = {o.trainer: o.letter for o in close.assignment.offers} if close else {}
        named: dict[Artifact, dict[str, bytes]] = {
            "update letter": offers,
            "commitment": close.commitments if close else {},
            "report": record.reports if record else {},
        }
        wants = {
            name: Want(artifact, name, round.number, author)
            for artifact, names in named.items()
            for author, name in names.items()
        }
        round.letters = await self._exhibits.letters(round.number, wants)
        for name in wants.keys() & round.letters.keys():
            try:
                round.terms.check(round.letters[name])
            except InvalidError as error:
                by = round.committed if wants[name].artifact == "report" else round.closed
                blame(self._exhibits, by, by.settle.stage, f"it names a false letter: {error}")
                del round.letters[name]
        for trainer, name in offers.items():
            letter = round.letters.get(name)
            if letter and letter.author == trainer and isinstance(letter.message, Update):
                round.updates[trainer] = letter.message

    def _judge(self, round: Round) -> Judgement | None:
        """The round's own verdict, if it can be recomputed and is the one that was recorded."""
        terms, close, record, letters = round.terms, round.close, round.record, round.letters
        skip, job = self._case.findings.skip, self._listing.id
        if not (self._standing_known and close and letters.keys() >= set(close.letters)):
            skip(job, round.number, "the recruitment and the verdict")
            return None
        try:
            terms.promises(close, letters)
            round.tasks = terms.tasks(close.assignment, letters)
            terms.updates(close.assignment, letters)
        except InvalidError as error:
            blame(self._exhibits, round.closed, "close", str(error))
            return None
        if not (record and letters.keys() >= set(record.reports.values())):
            skip(job, round.number, "the verdict")
            return None
        try:
            judgement = terms.judge(close, record.reports, letters)
        except InvalidError as error:
            blame(self._exhibits, round.committed, "record", str(error))
            return None
        if judgement.id != record.verdict:
            blame(self._exhibits, round.committed, "verdict", "the reports give another verdict")
            return None
        due = terms.record(
            close, record.reports, letters, judgement, record.model, record.model_bytes
        )
        for trainer in sorted({*due.sources, *record.sources}):
            if due.sources.get(trainer) != record.sources.get(trainer):
                detail = f"it misstates {trainer}'s update, data version or weight"
                blame(self._exhibits, round.committed, "record", detail)
        if due.keepers != record.keepers:
            blame(self._exhibits, round.committed, "record", "it names the wrong keepers")
        return judgement

    def _advance(self, round: Round, judgement: Judgement | None) -> None:
        record = round.record
        self._base = record.model if record else None
        self._standing_known = judgement is not None
        self._unbroken &= bool(judgement and round.close)
        if record and judgement:
            round.verdict = judgement.verdict
            close = round.close or Close(Assignment(()), {})
            self._opening = round.terms.following(close, record, judgement)
        else:
            self._opening = Opening(round.number + 1, self._base or bytes(32), 0, Standing())

    def _check_outcome(self, round: Round, stored: bytes | None, outcome: Outcome | None) -> None:
        """The dashboard and the export believe the store's own account of a round."""
        case, record, author = self._case, round.record, round.committed.entry.author
        want = Want("record", round.committed.entry.transaction, round.number, author)
        if record and round.verdict and case.bundle:
            true = Outcome(record, round.verdict, self._opening)
            case.bundle.store.save_outcome(self._listing.id, true, ())
        if stored is None:
            if case.member and case.owes(self._listing.id, round.number):
                detail = "this site has not saved the round; its daemon would catch up"
                self._exhibits.find("missing", want, (case.holder,), detail)
        elif outcome is None or (record and outcome.record != record):
            detail = "the stored copy is not the one that the ledger seals"
            self._exhibits.find("altered", want, (case.holder,), detail)
        elif record:
            kept = Judgement(outcome.following.standing, outcome.verdict, ())
            drifted = self._unbroken and encode(outcome.following) != encode(self._opening)
            if kept.id != record.verdict or drifted:
                detail = "the stored copy is not the one that the round's record pins"
                want = Want("verdict", record.verdict, round.number, author)
                self._exhibits.find("altered", want, (case.holder,), detail)


def _decoded(kind: type[T], stored: bytes) -> T | None:
    try:
        return decode(kind, stored)
    except InvalidError:
        return None
