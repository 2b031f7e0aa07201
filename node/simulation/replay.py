"""Judging a trace's evidence again, by another rule and without training."""

from collections.abc import Collection

from msgspec.structs import replace

from fedjury.node.admin.draft import Draft
from fedjury.node.simulation.scenario import RuleChoice
from fedjury.node.simulation.trace import Header, Trace, TracedRound
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Standing, Tally, TaskKind
from fedjury.protocol.job import Rule
from fedjury.protocol.judging.sheet import Sheet
from fedjury.protocol.rules import Judge, newest, resolve


def judge_named(choice: RuleChoice) -> Rule:
    """Raises FedjuryError."""
    rule = Draft(rounds=1, rules={"judge": choice}).rule("judge")
    resolve("judge", rule)
    return rule


def replay(trace: Trace, rule: Rule) -> Trace:
    """The same testers, tasks and models, with that judge's verdicts. Raises FedjuryError.

    If it is a retired job's own judge, today's version of it stands in.
    """
    if trace.header.job.is_retired and rule == trace.header.job.rules.judge:
        rule = newest("judge", rule.name, rule.params)
    if rule.name != "jury" and any(Sheet.of(r.evidence).panel_size for r in trace.rounds):
        raise FedjuryError(
            f"the judge {rule.name!r} knows nothing of this run's panels; "
            "simulate it again with `panels = false`"
        )
    judge: Judge = resolve("judge", rule)
    standing, rounds = Standing(), []
    for traced in trace.rounds:
        standing, verdict = judge.judge(standing, traced.evidence)
        rounds.append(replace(traced, verdict=verdict))
    job = trace.header.job
    job = replace(job, rules=replace(job.rules, judge=rule))
    return Trace(replace(trace.header, job=job), tuple(rounds))


def first_divergence(recorded: Trace, replayed: Trace) -> int | None:
    """The first round in which the replayed judge would have averaged other updates.

    From the next round on, it judges models that would not have been trained under it.
    """
    for old, new in zip(recorded.rounds, replayed.rounds, strict=True):
        if old.verdict.weights != new.verdict.weights:
            return old.evidence.round
    return None


def without_lies(trace: Trace) -> Trace:
    """Each liar reports what it measured. The verdicts are stale until this is replayed."""
    rounds = []
    for traced in trace.rounds:
        evidence = replace(traced.evidence, reports=traced.evidence.reports | traced.measured)
        rounds.append(replace(traced, evidence=evidence, measured={}))
    planted = (
        replace(injected, sides=("trainer",))
        for injected in trace.header.planted
        if "trainer" in injected.sides
    )
    return Trace(Header(trace.header.job, tuple(planted)), tuple(rounds))


def only_tasks(trace: Trace, kinds: Collection[TaskKind]) -> Trace:
    """As if no other tasks had been planned; a round with none of them keeps its first.

    The verdicts are stale until this is replayed.
    """
    return Trace(trace.header, tuple(_narrowed(traced, kinds) for traced in trace.rounds))


def _narrowed(traced: TracedRound, kinds: Collection[TaskKind]) -> TracedRound:
    tasks = traced.evidence.tasks
    kept = [place for place, task in enumerate(tasks) if task.kind in kinds] or [0][: len(tasks)]

    def narrow(reports: dict[str, tuple[Tally, ...]]) -> dict[str, tuple[Tally, ...]]:
        return {name: tuple(report[place] for place in kept) for name, report in reports.items()}

    return replace(
        traced,
        evidence=replace(
            traced.evidence,
            tasks=tuple(tasks[place] for place in kept),
            reports=narrow(traced.evidence.reports),
        ),
        measured=narrow(traced.measured),
        holdout=tuple(traced.holdout[place] for place in kept),
    )
