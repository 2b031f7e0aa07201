"""What follows from a round's messages: its tasks, its verdict, its record and the next start.

Witnesses, members that only follow, and auditors all reach a round's result through this module.
Given messages that `validate` refuses, each function raises InvalidError.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from fedjury.protocol.codec import digest
from fedjury.protocol.evidence import Candidate, Evidence, Standing, Task, Verdict
from fedjury.protocol.job import Job
from fedjury.protocol.judging.bound import tolerated
from fedjury.protocol.judging.panel_tasks import shared_out, widened
from fedjury.protocol.messages import Assignment, Close, Messages, Record, Report, Source, Update
from fedjury.protocol.registry import JobEntry
from fedjury.protocol.round import validate
from fedjury.protocol.round.context import RoundContext, RoundStart
from fedjury.protocol.rules import Judge, Planner, resolve
from fedjury.protocol.work import Inspection

MAX_WEIGHT = 2**32


@dataclass(frozen=True)
class Judgement:
    """A verdict, and the standing that the judge carries into the next round."""

    standing: Standing
    verdict: Verdict

    @property
    def id(self) -> bytes:
        return digest("verdict", self.verdict, self.standing)


@dataclass(frozen=True)
class Offer:
    """What is tested and averaged as one: a trainer's update or, in a summed job, a group's sum."""

    model: bytes
    model_bytes: int
    examples: int
    inspection: Inspection
    is_evidence: bool
    """Whether an audit needs its file, as it does even to see why that was refused."""
    members: tuple[str, ...] = ()


def weight_in_sum(job: Job, trainer: str, update: Update) -> int:
    """The judge cannot cap a weight within a sum, so an approved size applies here."""
    approved = next(p.train_size for p in job.roster if p.member == trainer)
    return min(update.examples, approved or MAX_WEIGHT)


def offers(context: RoundContext, assignment: Assignment, messages: Messages) -> dict[str, Offer]:
    """By trainer or group, in member order."""
    updates, found = validate.check_assignment(context, assignment, messages), {}
    for assigned in () if context.groups else assignment.updates:
        update = updates[assigned.trainer]
        fetched = not validate.screen_update(context, assigned.trainer, update)
        found[assigned.trainer] = Offer(
            update.model, update.model_bytes, update.examples, assigned.inspection, fetched
        )
    contributors = validate.contributors(context, updates)
    for total in assignment.sums:
        members = tuple(m for m in contributors if context.group_of[m].name == total.group)
        weight = sum(weight_in_sum(context.job, member, updates[member]) for member in members)
        found[total.group] = Offer(
            total.model,
            total.model_bytes,
            weight,
            total.inspection,
            bool(total.model_bytes),
            members,
        )
    return found


def candidates(
    context: RoundContext, assignment: Assignment, messages: Messages
) -> tuple[Candidate, ...]:
    """The offers that were not refused."""
    return tuple(
        Candidate(name, offer.examples, offer.inspection.step, offer.members)
        for name, offer in offers(context, assignment, messages).items()
        if not offer.inspection.refusal
    )


def candidate_models(
    context: RoundContext, assignment: Assignment, messages: Messages
) -> dict[str, bytes]:
    """The hash of each candidate's model, by trainer or group."""
    offered = offers(context, assignment, messages).items()
    return {name: offer.model for name, offer in offered if not offer.inspection.refusal}


def tasks(context: RoundContext, assignment: Assignment, messages: Messages) -> tuple[Task, ...]:
    """The models to test."""
    job = context.job
    if not job.testing:
        return ()
    planner: Planner = resolve("plan", job.rules.plan)
    sound = candidates(context, assignment, messages)
    planned = planner.plan(context.start.standing, sound, job.roster, context.seed(assignment))
    panels = context.panels(assignment)
    return shared_out(planned, panels, context.round == 1) if panels else planned


def evidence(
    context: RoundContext, close: Close, reports: Mapping[str, bytes], messages: Messages
) -> Evidence:
    """What the judge weighs. `reports` has the id of each revealed report, by tester."""
    committed = validate.check_close(context, close, messages)
    planned = tasks(context, close.assignment, messages)
    validate.check_authors(reports, messages, Report)
    revealed = {
        tester: validate.check_report(context, messages[name], committed.get(tester), planned)
        for tester, name in reports.items()
    }
    job, workload = context.job, context.job.workload
    offered = offers(context, close.assignment, messages).items()
    return Evidence(
        round=context.round,
        seed=context.seed(close.assignment),
        roster=job.roster,
        metrics=workload.metrics,
        candidates=candidates(context, close.assignment, messages),
        refused={name: x.inspection.refusal for name, x in offered if x.inspection.refusal},
        tasks=planned,
        reports={t: widened(t, planned, revealed[t].tallies) for t in committed if t in revealed},
        rounds=max(1, job.rounds),
        costs=context.report_costs,
        has_panels=job.panels,
        withheld=tuple(tester for tester in committed if tester not in revealed),
    )


def judge(
    context: RoundContext, close: Close, reports: Mapping[str, bytes], messages: Messages
) -> Judgement:
    rule: Judge = resolve("judge", context.job.rules.judge)
    return Judgement(
        *rule.judge(context.start.standing, evidence(context, close, reports, messages))
    )


def keepers_needed(job_entry: JobEntry) -> int:
    """One more than may be dishonest."""
    return (len(job_entry.witnesses) - 1) // 3 + 1


def record(
    context: RoundContext,
    close: Close,
    reports: Mapping[str, bytes],
    messages: Messages,
    judgement: Judgement,
    model: bytes,
    model_bytes: int,
) -> Record:
    """`model` is the average that the judgement gives."""
    updates = validate.check_assignment(context, close.assignment, messages)
    panels = context.panels(close.assignment)
    numbers = {member: number for number, panel in enumerate(panels, 1) for member in panel}
    sources = {
        trainer: Source(
            offer.model,
            updates[trainer].data,
            judgement.verdict.weights.get(name, 0),
            name if offer.members else "",
            numbers.get(trainer, 0),
        )
        for name, offer in offers(context, close.assignment, messages).items()
        for trainer in offer.members or (name,)
    }
    # Without panels, those who signed the close have inspected every update, so they hold it.
    signers = context.job_entry.quorum_certificates[context.round, "close"].signers
    seed = context.seed(close.assignment)
    order = sorted(signers, key=lambda witness: digest("keep", seed, witness))
    copies = keepers_needed(context.job_entry)
    keepers = () if panels else tuple(order[: copies + 1])
    carried = b"" if context.job.is_retired else seed
    return Record(
        model, model_bytes, sources, dict(reports), judgement.id, keepers, copies, carried
    )


def next_start(
    context: RoundContext, close: Close, record: Record, judgement: Judgement
) -> RoundStart:
    # A member is not to blame if its group sits the round out.
    present = context.cutoff.commitments if context.groups and context.cutoff else record.sources
    absent = {trainer for trainer in context.trainers if trainer not in present}
    absent |= set(context.testers(close.assignment)) - close.commitments.keys()
    # More sites must reach a new low than may be dishonest, so those alone cannot decide.
    verdict, best = judgement.verdict, context.start.best_losses
    own = {t: q["loss"] for t, q in verdict.site_quality.items() if "loss" in q}
    own = {t: loss for t, loss in own.items() if t not in verdict.excluded_testers}
    lows = {t: loss for t, loss in own.items() if loss < best.get(t, math.inf)}
    stale = context.start.stale_rounds + bool(own)
    if len(lows) > tolerated(context.job.roster, "tester", len(own)):
        stale = 0
    return RoundStart(
        context.round + 1,
        record.model,
        record.model_bytes,
        judgement.standing,
        tuple(sorted(absent)),
        stale_rounds=stale,
        seed=record.seed,
        best_losses=best | lows if context.job.patience else {},
    )
