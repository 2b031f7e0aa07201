"""What follows from a round's messages: its tasks, its verdict, its record and the next start.

Witnesses, members that only follow, and auditors all reach a round's result through this module.
Given messages that `validate` refuses, each function raises InvalidError.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from fedjury.protocol.codec import digest
from fedjury.protocol.evidence import Candidate, Evidence, Standing, Task, Verdict
from fedjury.protocol.messages import Assignment, Close, Messages, Record, Report, Source
from fedjury.protocol.round import validate
from fedjury.protocol.round.context import RoundContext, RoundStart
from fedjury.protocol.rules import Judge, Planner, resolve


@dataclass(frozen=True)
class Judgement:
    """A verdict, and the standing that the judge carries into the next round."""

    standing: Standing
    verdict: Verdict
    parts: tuple[tuple[bytes, int], ...]
    """The updates to average and their weights, in member order."""

    @property
    def id(self) -> bytes:
        return digest("verdict", self.verdict, self.standing)


def candidates(
    context: RoundContext, assignment: Assignment, messages: Messages
) -> tuple[Candidate, ...]:
    """The assigned updates that were not refused."""
    updates = validate.check_assignment(context, assignment, messages)
    return tuple(
        Candidate(assigned.trainer, updates[assigned.trainer].examples, assigned.inspection.step)
        for assigned in assignment.updates
        if not assigned.inspection.refusal
    )


def candidate_models(
    context: RoundContext, assignment: Assignment, messages: Messages
) -> dict[str, bytes]:
    """The hash of each candidate's model, by trainer."""
    updates = validate.check_assignment(context, assignment, messages)
    return {c.trainer: updates[c.trainer].model for c in candidates(context, assignment, messages)}


def tasks(context: RoundContext, assignment: Assignment, messages: Messages) -> tuple[Task, ...]:
    """The models that every tester must test."""
    job = context.job
    if not job.testing:
        return ()
    planner: Planner = resolve("plan", job.rules.plan)
    sound = candidates(context, assignment, messages)
    return planner.plan(context.start.standing, sound, job.roster, context.seed(assignment))


def evidence(
    context: RoundContext, close: Close, reports: Mapping[str, bytes], messages: Messages
) -> Evidence:
    """What the judge weighs. `reports` has the id of each revealed report, by tester."""
    committed = validate.check_close(context, close, messages)
    planned = tasks(context, close.assignment, messages)
    validate.check_authors(reports, messages, Report)
    revealed = {
        tester: validate.check_report(context, messages[name], committed.get(tester), len(planned))
        for tester, name in reports.items()
    }
    job, workload, assigned = context.job, context.job.workload, close.assignment.updates
    retested = job.rules.average.name == "mean" and not workload.settings.get("local")
    private = job.privacy == "private"
    in_order = [(tester, revealed[tester]) for tester in committed if tester in revealed]
    return Evidence(
        round=context.round,
        seed=context.seed(close.assignment),
        roster=job.roster,
        metrics=workload.metrics,
        classes=len(workload.classes),
        cross_entropy=workload.name == "classifier" and not workload.settings.get("balance"),
        data={t: r.data for t, r in revealed.items()} if retested and not context.last else {},
        candidates=candidates(context, close.assignment, messages),
        refused={a.trainer: a.inspection.refusal for a in assigned if a.inspection.refusal},
        tasks=planned,
        reports={} if private else {tester: report.tallies for tester, report in in_order},
        noisy={tester: report.noisy for tester, report in in_order if private and report.noisy},
        report_cost=context.report_cost,
        last=context.last,
        withheld=tuple(tester for tester in committed if tester not in revealed),
    )


def judge(
    context: RoundContext, close: Close, reports: Mapping[str, bytes], messages: Messages
) -> Judgement:
    rule: Judge = resolve("judge", context.job.rules.judge)
    standing, verdict = rule.judge(
        context.start.standing, evidence(context, close, reports, messages)
    )
    models = candidate_models(context, close.assignment, messages)
    weights = verdict.weights
    parts = tuple((models[trainer], weights[trainer]) for trainer in models if weights.get(trainer))
    return Judgement(standing, verdict, parts)


def record(
    context: RoundContext,
    close: Close,
    reports: Mapping[str, bytes],
    messages: Messages,
    judgement: Judgement,
    model: bytes,
    model_bytes: int,
) -> Record:
    """`model` is the average of the judgement's parts."""
    updates = validate.check_assignment(context, close.assignment, messages)
    sources = {
        trainer: Source(update.model, update.data, judgement.verdict.weights.get(trainer, 0))
        for trainer, update in updates.items()
    }
    # Those who signed the close have inspected every update, so they hold it.
    signers = context.job_entry.quorum_certificates[context.round, "close"].signers
    seed = context.seed(close.assignment)
    order = sorted(signers, key=lambda witness: digest("keep", seed, witness))
    copies = (len(context.job_entry.witnesses) - 1) // 3 + 1
    keepers = tuple(order[: copies + 1])
    carried = b"" if context.job.is_retired else seed
    return Record(
        model, model_bytes, sources, dict(reports), judgement.id, keepers, copies, carried
    )


def next_start(
    context: RoundContext, close: Close, record: Record, judgement: Judgement
) -> RoundStart:
    absent = {trainer for trainer in context.trainers if trainer not in record.sources}
    absent |= set(context.testers(close.assignment)) - close.commitments.keys()
    best, stale = context.start.best_loss, context.start.stale_rounds
    if loss := judgement.verdict.quality.get("loss"):
        best, stale = (loss.value, 0) if best is None or loss.value < best else (best, stale + 1)
    return RoundStart(
        context.round + 1,
        record.model,
        record.model_bytes,
        judgement.standing,
        tuple(sorted(absent)),
        best,
        stale,
        record.seed,
    )
