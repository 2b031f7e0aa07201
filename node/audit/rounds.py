"""Plays a job's committed rounds again, with the checks and steps that its witnesses used.

Two threads run through a job: the model, and the standing that each verdict leaves. The ledger's
record pins both in every round, so a round that cannot be recomputed costs only its own check: the
next starts from what that record pins. A signer is called false only on evidence that is whole.
"""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import TypeVar, cast

from msgspec.structs import replace

from fedjury.node.audit.findings import Artifact
from fedjury.node.audit.untrusted_database import decoded
from fedjury.node.audit.verified_store import Reference, VerifiedStore
from fedjury.node.store.database import Outcome
from fedjury.protocol.codec import encode
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.evidence import Standing, Task, TaskKind, Verdict
from fedjury.protocol.job import Job
from fedjury.protocol.messages import (
    AssignedUpdate,
    Assignment,
    Close,
    Message,
    Messages,
    Record,
    Report,
    SignedMessage,
    Update,
)
from fedjury.protocol.registry import QuorumCertificate
from fedjury.protocol.round import results, validate
from fedjury.protocol.round.context import RoundContext, RoundStart
from fedjury.protocol.round.results import Judgement
from fedjury.protocol.submission import check_job, open_job

T = TypeVar("T")


@dataclass
class Round:
    """What is established of a committed round. What could not be is None or left out."""

    context: RoundContext
    closed: QuorumCertificate
    committed: QuorumCertificate
    base: bytes | None
    close: Close | None = None
    record: Record | None = None
    claimed: Record | None = None
    """The store's word for a record that does not open: good only for finding files to check."""
    messages: dict[bytes, SignedMessage[Message]] = field(default_factory=dict)
    updates: dict[str, Update] = field(default_factory=dict)
    """Those assigned, as their trainers signed them."""
    tasks: tuple[Task, ...] = ()
    verdict: Verdict | None = None
    recomputed: bool = False

    @property
    def number(self) -> int:
        return self.context.round

    @property
    def aggregator(self) -> str:
        return self.committed.entry.author

    @property
    def assigned(self) -> dict[str, AssignedUpdate]:
        """By trainer."""
        return {a.trainer: a for a in self.close.assignment.updates} if self.close else {}


def blame(verified: VerifiedStore, by: QuorumCertificate, artifact: Artifact, detail: str) -> None:
    """Name an aggregator, and the witnesses who signed for it."""
    reference = Reference(artifact, by.entry.transaction, by.settle.round, by.entry.author)
    verified.flag("false", reference, detail, (by.entry.author, *by.signers))


async def unseal_certified(
    verified: VerifiedStore, settled: QuorumCertificate, kind: type[T]
) -> T | None:
    settle, author = settled.settle, settled.entry.author
    try:
        return await verified.unseal(kind, settle.sealed, settle.round, author, settle.stage)
    except InvalidError as error:
        blame(verified, settled, settle.stage, str(error))
        return None


async def read_records(verified: VerifiedStore) -> dict[int, Record]:
    """Those that open, by round, as their witnesses signed them."""
    records = {}
    for (round, stage), settled in verified.job_entry.quorum_certificates.items():
        if stage == "record" and (record := await unseal_certified(verified, settled, Record)):
            records[round] = record
    return records


async def read_job(verified: VerifiedStore) -> Job | None:
    session, job_entry = verified.session, verified.job_entry
    reference = Reference("job", job_entry.id, 0, job_entry.submitter)
    key = await verified.key(job_entry.submit.sealed, 0, job_entry.submitter)
    job = None
    if key and job_entry.entry.block not in session.chain.damaged:
        try:
            job = open_job(session.registry.domain, job_entry, key)
        except InvalidError as error:
            verified.flag("false", reference, str(error), [job_entry.submitter])
    kept = session.untrusted.true_job(job_entry.id)
    if kept is None and session.untrusted.job(job_entry.id) is not None:
        verified.flag("altered", reference, "the stored copy has another hash")
    job = job or kept
    if job is None:
        verified.skip(None, "the whole job, which does not open")
        return None
    if session.bundle:
        session.bundle.store.save_job(job)
    return job


def _retired_tasks(
    context: RoundContext, close: Close, record: Record, messages: Messages
) -> tuple[Task, ...]:
    """Check the reports, and name the tasks that come before any subsets and probes."""
    committed = validate.check_close(context, close, messages)
    validate.check_authors(record.reports, messages, Report)
    for tester, name in record.reports.items():
        count = len(cast(Report, messages[name].message).tallies)
        validate.check_report(
            context, messages[name], committed.get(tester), [Task("base")] * count
        )
    trainers = [c.trainer for c in results.candidates(context, close.assignment, messages)]
    if context.job.rules.plan.name != "jury" or not (trainers and record.reports):
        return ()
    kinds: tuple[TaskKind, ...] = ("loo", "solo")
    return Task("base"), Task("global"), *(Task(k, name) for k in kinds for name in trainers)


class Rounds:
    def __init__(self, verified: VerifiedStore, job: Job) -> None:
        """Raises FedjuryError if the job's rules are not installed."""
        check_job(job)
        if job.is_retired:
            verified.session.findings.notes.append(
                f"The verdicts of job {job.name} rest on its witnesses' signatures, since its "
                "rules are retired. fedjury 0.1.0 recomputes them."
            )
        self._job_entry = verified.job_entry
        self._job = job
        self._verified = verified
        self._start = RoundStart.first(job)
        self._base: bytes | None = job.model
        self._standing_known = True
        self._unbroken = not job.is_retired
        """Whether every close and verdict so far is known, and so all of the round's start."""

    async def __aiter__(self) -> AsyncIterator[Round]:
        for number in range(1, self._job_entry.committed_rounds + 1):
            yield await self._replay(number)

    async def _replay(self, number: int) -> Round:
        session, job_entry = self._verified.session, self._job_entry
        closed = job_entry.quorum_certificates[number, "close"]
        committed = job_entry.quorum_certificates[number, "record"]
        if not self._unbroken:
            # Rounds without a better loss can no longer be counted, so take the ledger's word.
            stale = self._job.patience * committed.settle.last
            self._start = replace(self._start, stale_rounds=stale)
        context = RoundContext(session.registry, job_entry, self._job, self._start)
        round = Round(context, closed, committed, self._base)
        round.close = await unseal_certified(self._verified, closed, Close)
        round.record = await unseal_certified(self._verified, committed, Record)
        await self._gather(round)
        try:
            validate.check_last(context, committed.settle.last)
        except InvalidError as error:
            blame(self._verified, committed, "record", str(error))

        stored = session.untrusted.outcome(job_entry.id, number)
        outcome = decoded(Outcome, stored)
        kept = Judgement(outcome.next_start.standing, outcome.verdict) if outcome else None
        kept = kept if kept and round.record and kept.id == round.record.verdict else None
        judgement = await asyncio.to_thread(self._judge, round)
        round.recomputed = judgement is not None
        judgement = judgement or kept
        if round.record is None and outcome:
            round.claimed = outcome.record
        self._advance(round, judgement)
        self._check_outcome(round, stored, outcome)
        return round

    async def _gather(self, round: Round) -> None:
        close, record = round.close, round.record
        assigned = {trainer: update.message_id for trainer, update in round.assigned.items()}
        named: dict[Artifact, dict[str, bytes]] = {
            "update letter": assigned,
            "commitment": close.commitments if close else {},
            "report": record.reports if record else {},
        }
        references = {
            name: Reference(artifact, name, round.number, author)
            for artifact, names in named.items()
            for author, name in names.items()
        }
        round.messages = await self._verified.messages(round.number, references)
        for name in references.keys() & round.messages.keys():
            try:
                validate.check_message(round.context, round.messages[name])
            except InvalidError as error:
                by = round.committed if references[name].artifact == "report" else round.closed
                blame(self._verified, by, by.settle.stage, f"it names a false message: {error}")
                del round.messages[name]
        for trainer, name in assigned.items():
            signed = round.messages.get(name)
            if signed and signed.author == trainer and isinstance(signed.message, Update):
                round.updates[trainer] = signed.message

    def _judge(self, round: Round) -> Judgement | None:
        """The round's own verdict, if it can be recomputed and is the one that was recorded.

        A retired job's rules are gone, so all but its verdict is checked, and None returned.
        """
        context, close, record, messages = round.context, round.close, round.record, round.messages
        if not (self._standing_known and close and messages.keys() >= set(close.message_ids)):
            self._verified.skip(round.number, "the recruitment and the verdict")
            return None
        try:
            validate.check_close(context, close, messages)
            if not self._job.is_retired:
                round.tasks = results.tasks(context, close.assignment, messages)
        except InvalidError as error:
            # The cut-off rests on the entries before the close.
            if any(
                block < round.closed.entry.block for block in self._verified.session.chain.damaged
            ):
                self._verified.skip(round.number, "the cut-off and the verdict")
            else:
                blame(self._verified, round.closed, "close", str(error))
            return None
        if not (record and messages.keys() >= set(record.reports.values())):
            self._verified.skip(round.number, "the verdict")
            return None
        try:
            if self._job.is_retired:
                round.tasks = _retired_tasks(context, close, record, messages)
                weights = {trainer: source.weight for trainer, source in record.sources.items()}
                judgement = Judgement(Standing(), Verdict(round=round.number, weights=weights))
            else:
                judgement = results.judge(context, close, record.reports, messages)
        except InvalidError as error:
            blame(self._verified, round.committed, "record", str(error))
            return None
        # The model is taken on trust here; `models.py` rebuilds it from the updates.
        rebuilt = results.record(
            context, close, record.reports, messages, judgement, record.model, record.model_bytes
        )
        if self._job.is_retired:
            rebuilt = replace(rebuilt, verdict=record.verdict)
        for artifact, detail in validate.record_faults(record, rebuilt):
            blame(self._verified, round.committed, artifact, detail)
        return judgement if judgement.id == record.verdict else None

    def _advance(self, round: Round, judgement: Judgement | None) -> None:
        record = round.record
        self._base = record.model if record else None
        self._standing_known = judgement is not None or self._job.is_retired
        self._unbroken &= bool(judgement and round.close)
        if record and judgement:
            round.verdict = judgement.verdict
            close = round.close or Close(Assignment(()), {})
            self._start = results.next_start(round.context, close, record, judgement)
        else:
            self._start = RoundStart(round.number + 1, self._base or bytes(32), 0, Standing())

    def _check_outcome(self, round: Round, stored: bytes | None, outcome: Outcome | None) -> None:
        """The dashboard and the export believe the store's own account of a round."""
        session, record = self._verified.session, round.record
        transaction = round.committed.entry.transaction
        reference = Reference("record", transaction, round.number, round.aggregator)
        if record and round.verdict and session.bundle:
            true = Outcome(record, round.verdict, self._start)
            session.bundle.store.save_outcome(self._job_entry.id, true, ())
        if stored is None:
            if session.member and session.must_have(self._job_entry.id, round.number):
                detail = "this site has not saved the round; its daemon would catch up"
                self._verified.flag("missing", reference, detail)
        elif outcome is None or (record and outcome.record != record):
            detail = "the stored copy is not the one that the ledger seals"
            self._verified.flag("altered", reference, detail)
        elif record:
            kept = Judgement(outcome.next_start.standing, outcome.verdict)
            drifted = self._unbroken and encode(outcome.next_start) != encode(self._start)
            if kept.id != record.verdict or drifted:
                detail = "the stored copy is not the one that the round's record pins"
                reference = Reference("verdict", record.verdict, round.number, round.aggregator)
                self._verified.flag("altered", reference, detail)
