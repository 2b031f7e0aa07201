"""A model's origins: the round that made it, and what each member did on the way there."""

import statistics
from collections.abc import Iterator
from pathlib import Path

from msgspec import field

from fedjury.node.audit.findings import Finding, Unchecked
from fedjury.node.audit.identify import Origin, identify
from fedjury.node.audit.provenance import ProvenanceCheck
from fedjury.node.audit.rounds import Round, Rounds
from fedjury.node.audit.session import AuditSession, Options, open_session
from fedjury.node.audit.verified_store import VerifiedStore
from fedjury.node.runtime.text import listed
from fedjury.protocol.codec import Value
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Estimate, Tally, Verdict
from fedjury.protocol.job import Job
from fedjury.protocol.judging.panel_tasks import tasks_of
from fedjury.protocol.ledger import Entry, Provenance
from fedjury.protocol.messages import Report
from fedjury.protocol.work import DataVersion

Metrics = dict[str, float]


class Transaction(Value, frozen=True):
    author: str
    block: int
    time: int
    hash: bytes
    witnesses: tuple[str, ...] = ()


class EpochTrace(Value, frozen=True):
    model: bytes
    metrics: Metrics
    """As the trainer measured them on its own test examples."""


class TesterResult(Value, frozen=True):
    """What one tester signed about an update on its own."""

    tester: str
    report: bytes
    examples: int
    metrics: Metrics
    excluded: bool


class UpdateTrace(Value, frozen=True, kw_only=True, omit_defaults=False):
    round: int
    trainer: str
    model: bytes
    message_id: bytes | None = field(name="letter")
    weight: int
    share: float
    held_out: str | None
    unused: str | None
    examples: int | None
    data: DataVersion
    epochs: tuple[EpochTrace, ...]
    contribution: Estimate | None
    alone: Metrics
    """The update by itself, pooled over the testers."""
    others_alone: Metrics
    """The median of the same for the round's other updates."""
    tester_results: tuple[TesterResult, ...] = field(name="testimony")
    keepers: tuple[str, ...]
    provenance: Transaction | None


class TesterTrace(Value, frozen=True, omit_defaults=False):
    round: int
    tester: str
    report: bytes | None
    agreement: float | None
    excluded: str | None


class RegistryItem(Value, frozen=True, omit_defaults=False):
    """Its data version and model are None if it is another job's, or its key is not here."""

    index: int
    job: bytes
    round: int
    transaction: Transaction
    data: DataVersion | None
    model: bytes | None


class MemberTrace(Value, frozen=True, kw_only=True, omit_defaults=False):
    member: str
    count: int
    registry: tuple[RegistryItem, ...]
    used: tuple[int, ...]
    """The rounds whose update of this member's is in the traced model."""
    held_out: tuple[int, ...]
    """In any of the job's rounds, like the next: a poisoner may be caught after the fact."""
    excluded: tuple[int, ...]
    contribution: float | None
    """The mean over the rounds."""


class MemberEvidence(Value, frozen=True):
    member: str
    updates: tuple[UpdateTrace, ...]
    reports: tuple[TesterTrace, ...]


class Trace(Value, frozen=True, kw_only=True, omit_defaults=False):
    model: bytes
    job: bytes
    name: str
    round: int
    trainer: str | None
    """Set if the model is an update."""
    unverifiable: tuple[str, ...]
    start: bytes
    base: bytes | None
    quality: dict[str, Estimate]
    """Of the round's global model, as the next round measured it."""
    transactions: dict[str, Transaction]
    updates: tuple[UpdateTrace, ...]
    testers: tuple[TesterTrace, ...]
    members: tuple[MemberTrace, ...]
    evidence: MemberEvidence | None = field(name="dossier")
    findings: tuple[Finding, ...]
    unchecked: tuple[Unchecked, ...]
    exit_code: int


async def trace(
    folder: Path, options: Options, model: str = "", job: str = "", member: str = ""
) -> Trace:
    """Verdicts are recomputed; the updates' files are left to the audit. Raises FedjuryError."""
    async with open_session(folder, options) as session:
        origin = await identify(session, job, model)
        job_entry, member = origin.job_entry, member or origin.trainer
        if member and member not in job_entry.roles:
            raise FedjuryError(
                f"{member} is not in this job; its sites are {listed(job_entry.roles)}"
            )
        verified = VerifiedStore(session, job_entry)
        provenance = ProvenanceCheck(verified)
        await provenance.open_all(needed=False)
        updates, testers = list[UpdateTrace](), list[TesterTrace]()
        base, quality = None, dict[str, Estimate]()
        async for round in Rounds(verified, origin.job):
            provenance.check(round)
            updates += _updates(round, member)
            testers += _testers(round)
            if round.number == origin.round:
                base = round.base
            elif round.number == origin.round + 1 and round.verdict:
                quality = round.verdict.quality
    transactions = {"submit": _transaction(job_entry.entry)}
    for (number, stage), certificate in job_entry.quorum_certificates.items():
        if number == origin.round:
            transactions[stage] = _transaction(certificate.entry, certificate.signers)
    evidence = MemberEvidence(
        member,
        tuple(update for update in updates if update.trainer == member),
        tuple(tester for tester in testers if tester.tester == member),
    )
    return Trace(
        model=origin.model,
        job=job_entry.id,
        name=origin.job.name,
        round=origin.round,
        trainer=origin.trainer or None,
        unverifiable=origin.unverifiable,
        start=origin.job.model,
        base=base,
        quality=quality,
        transactions=transactions,
        updates=tuple(update for update in updates if update.round == origin.round),
        testers=tuple(tester for tester in testers if tester.round == origin.round),
        members=_members(session, origin, provenance, updates, testers),
        evidence=evidence if member else None,
        findings=tuple(session.findings.found),
        unchecked=tuple(session.findings.unchecked),
        exit_code=session.findings.exit_code,
    )


def _transaction(entry: Entry, witnesses: tuple[str, ...] = ()) -> Transaction:
    return Transaction(entry.author, entry.block, entry.time, entry.transaction, witnesses)


def _metrics(job: Job, tally: Tally | None) -> Metrics:
    if not (tally and tally.examples):
        return {}
    # Not strict: nobody has checked the length of an epoch's sums.
    pairs = zip(job.workload.metrics, tally.sums, strict=False)
    return {metric.name: total / metric.scale / tally.examples for metric, total in pairs}


def _verdict(round: Round) -> Verdict:
    return round.verdict or Verdict(round=round.number, weights={})


def _updates(round: Round, member: str) -> Iterator[UpdateTrace]:
    """Only `member`'s comes with each tester's result."""
    job, record, verdict = round.context.job, round.record, _verdict(round)
    if record is None:
        return
    solos = {task.subject: n for n, task in enumerate(round.tasks) if task.kind == "solo"}
    pooled = {m: x for m, x in verdict.task_quality.items() if len(x) >= len(round.tasks)}
    alone = {t: {m: values[n] for m, values in pooled.items()} for t, n in solos.items()}
    total = sum(source.weight for source in record.candidates.values())
    by_trainer = round.assigned
    for trainer in job.members("trainer"):
        if (source := record.sources.get(trainer)) is None:
            continue
        assigned, update = by_trainer.get(trainer), round.updates.get(trainer)
        epochs = update.epochs if update else ()
        others = [metrics for other, metrics in alone.items() if other != trainer]
        medians = {m: statistics.median(x[m] for x in others) for m in pooled} if others else {}
        solo = solos.get(trainer) if trainer == member and pooled else None
        entry = round.context.job_entry.provenance.get((trainer, round.number))
        yield UpdateTrace(
            round=round.number,
            trainer=trainer,
            model=source.model,
            message_id=assigned.message_id if assigned else None,
            weight=source.weight,
            share=source.weight / total if total else 0.0,
            held_out=verdict.held_out_trainers.get(trainer),
            unused=verdict.unused_updates.get(trainer),
            examples=update.examples if update else None,
            data=source.data,
            epochs=tuple(EpochTrace(e.model, _metrics(job, e.tally)) for e in epochs),
            contribution=verdict.contributions.get(trainer),
            alone=alone.get(trainer, {}),
            others_alone=medians,
            tester_results=() if solo is None else _tester_results(round, solo),
            keepers=record.keepers_of(source.group or trainer),
            provenance=_transaction(entry) if entry else None,
        )


def _tester_results(round: Round, task: int) -> tuple[TesterResult, ...]:
    if not (round.verdict and round.record):
        return ()
    results, excluded = [], _verdict(round).excluded_testers
    for tester, name in round.record.reports.items():
        report = round.messages[name].message
        assert isinstance(report, Report)
        if round.tasks[task].is_for(tester):
            tally = report.tallies[len(tasks_of(tester, round.tasks[:task]))]
            metrics = _metrics(round.context.job, tally)
            results.append(TesterResult(tester, name, tally.examples, metrics, tester in excluded))
    return tuple(results)


def _testers(round: Round) -> list[TesterTrace]:
    verdict, reports = _verdict(round), round.record.reports if round.record else {}
    committed = round.close.commitments if round.close else ()
    involved = {*reports, *verdict.excluded_testers, *committed}
    return [
        TesterTrace(
            round.number,
            tester,
            reports.get(tester),
            verdict.agreement.get(tester),
            verdict.excluded_testers.get(tester),
        )
        for tester in round.context.job.members("tester")
        if tester in involved
    ]


def _members(
    session: AuditSession,
    origin: Origin,
    provenance: ProvenanceCheck,
    updates: list[UpdateTrace],
    testers: list[TesterTrace],
) -> tuple[MemberTrace, ...]:
    lists: dict[str, list[RegistryItem]] = {member: [] for member in origin.job_entry.roles}
    for entry in session.chain.entries:
        if isinstance(call := entry.event, Provenance) and entry.author in lists:
            ours = call.job == origin.job_entry.id
            opened = provenance.opened.get((entry.author, call.round)) if ours else None
            data = opened.data if opened else None
            model = provenance.models.get((entry.author, call.round)) if ours else None
            items = lists[entry.author]
            items.append(
                RegistryItem(len(items), call.job, call.round, _transaction(entry), data, model)
            )
    last = origin.round - bool(origin.trainer)  # An update builds on the round before its own.
    members = []
    for member, items in lists.items():
        own = [update for update in updates if update.trainer == member]
        gains = [update.contribution.value for update in own if update.contribution]
        members.append(
            MemberTrace(
                member=member,
                count=len(items),
                registry=tuple(items),
                used=tuple(u.round for u in own if u.weight and u.round <= last),
                held_out=tuple(u.round for u in own if u.held_out is not None),
                excluded=tuple(t.round for t in testers if t.tester == member and t.excluded),
                contribution=statistics.fmean(gains) if gains else None,
            )
        )
    return tuple(members)
