"""A trace in sum: which attacks were detected, and how far the pooled figures were out."""

from collections.abc import Collection, Iterable

import msgspec

from fedjury.node.simulation.similarity import Similarity, similarity
from fedjury.node.simulation.trace import Header, InjectedAttack, Trace, TracedRound
from fedjury.protocol.codec import Value
from fedjury.protocol.evidence import Estimate, Tally
from fedjury.protocol.job import Metric, Rule
from fedjury.roles.attacks.catalogue import AttackRole

SIDES: tuple[AttackRole, ...] = ("tester", "trainer")


class RoundSummary(Value, frozen=True, kw_only=True):
    """One round. Its figures are the first metric's, for the model of its first task."""

    round: int
    testers: int
    examples: int
    """That the honest testers tested on."""
    pooled: Estimate | None
    honest: float | None
    """The size-weighted mean of the testers who did not lie."""
    holdout: float | None
    excluded_testers: dict[str, str]
    """Of those who reported, with the reasons."""
    held_out_trainers: dict[str, str]
    unused_updates: dict[str, str]
    liars: tuple[str, ...]
    """The planted ones that took part in the round, while their attack was on."""
    harmful_trainers: tuple[str, ...]
    similarity: dict[str, Similarity] = msgspec.field(name="likeness")
    model: bytes


class Detection(Value, frozen=True):
    """How often sites were accused. A turn is one site's report or update in one round."""

    attack: str
    """Empty for the honest sites."""
    side: AttackRole
    sites: tuple[str, ...]
    """Those that had a turn."""
    first_out: dict[str, int]
    """For each that ever was, the first such round."""
    turns: int
    turns_out: int
    turns_capped: int
    turns_unused: int


class Summary(Value, frozen=True, kw_only=True):
    judge: Rule
    metric: str
    catches: tuple[Detection, ...]
    rounds: tuple[RoundSummary, ...]
    largest_error: float | None
    """Of the pooled figure against the honest testers' own, in any round that has one."""
    rounds_without_figure: int
    """Those in which testers reported, and yet nothing was pooled."""
    final_holdout: float | None
    """For the last committed model."""

    @property
    def judge_name(self) -> str:
        params = ", ".join(f"{key}={value}" for key, value in self.judge.params.items())
        return f"{self.judge.name} ({params})" if params else self.judge.name


def summarise(trace: Trace) -> Summary:
    header, metrics = trace.header, trace.header.job.workload.metrics
    rounds = tuple(summarise_round(header, traced) for traced in trace.rounds)
    catches = [
        _detection(trace, side, injected) for injected in header.planted for side in injected.sides
    ]
    catches += [_detection(trace, side, None) for side in SIDES]
    errors = [abs(r.pooled.value - r.honest) for r in rounds if r.pooled and r.honest is not None]
    return Summary(
        judge=header.job.rules.judge,
        metric=metrics[0].name,
        catches=tuple(catches),
        rounds=rounds,
        largest_error=max(errors, default=None),
        rounds_without_figure=sum(bool(r.testers) and not r.pooled for r in rounds),
        final_holdout=_mean([trace.rounds[-1].committed], metrics[0]),
    )


def summarise_round(header: Header, traced: TracedRound) -> RoundSummary:
    evidence, verdict, metric = traced.evidence, traced.verdict, traced.evidence.metrics[0]
    liars = dishonest_sites(header, "tester", evidence.round)
    harmful = dishonest_sites(header, "trainer", evidence.round)
    honest = [report[0] for name, report in evidence.reports.items() if name not in liars]
    similar = {m.name: similarity(traced, number) for number, m in enumerate(evidence.metrics)}
    testers = submitters(traced, "tester")
    return RoundSummary(
        round=evidence.round,
        testers=len(evidence.reports),
        examples=sum(tally.examples for tally in honest),
        pooled=verdict.quality.get(metric.name),
        honest=_mean(honest, metric),
        holdout=_mean(traced.holdout[:1], metric),
        excluded_testers={n: why for n, why in verdict.excluded_testers.items() if n in testers},
        held_out_trainers=verdict.held_out_trainers,
        unused_updates=verdict.unused_updates,
        liars=tuple(name for name in testers if name in liars),
        harmful_trainers=tuple(name for name in submitters(traced, "trainer") if name in harmful),
        similarity={name: figures for name, figures in similar.items() if figures},
        model=traced.model,
    )


def turns_out(summaries: Iterable[Summary], side: str, planted: bool) -> tuple[int, int]:
    """How many of the attackers' turns, or else the honest sites', were left out; of how many."""
    every = (catch for summary in summaries for catch in summary.catches)
    catches = [c for c in every if c.side == side and bool(c.attack) == planted]
    return sum(c.turns_out + c.turns_unused for c in catches), sum(c.turns for c in catches)


def progress_line(header: Header, traced: TracedRound) -> str:
    round, job = summarise_round(header, traced), header.job
    figure = f"{traced.evidence.metrics[0].name} {round.pooled.value:.3f}, " if round.pooled else ""
    return (
        f"round {round.round} of {job.rounds + 1}: {figure}"
        f"{len(round.excluded_testers)} of {round.testers} reports excluded, "
        f"{len(round.held_out_trainers)} updates held out, {len(round.unused_updates)} unused"
    )


def dishonest_sites(header: Header, side: AttackRole, round: int) -> set[str]:
    active = (
        injected
        for injected in header.planted
        if side in injected.sides and round in injected.rounds
    )
    return {name for injected in active for name in injected.sites}


def submitters(traced: TracedRound, side: AttackRole) -> tuple[str, ...]:
    evidence = traced.evidence
    if side == "tester":
        return (*evidence.reports, *evidence.withheld)
    return (*(candidate.trainer for candidate in evidence.candidates), *evidence.refused)


def accused(traced: TracedRound, side: AttackRole) -> Collection[str]:
    verdict = traced.verdict
    return verdict.excluded_testers if side == "tester" else verdict.held_out_trainers


def _detection(trace: Trace, side: AttackRole, injected: InjectedAttack | None) -> Detection:
    """With no attack, of the sites that never cheat in that role."""
    dishonest = {name for p in trace.header.planted if side in p.sides for name in p.sites}
    turns = [
        (name, traced)
        for traced in trace.rounds
        if injected is None or traced.evidence.round in injected.rounds
        for name in submitters(traced, side)
        if (name in injected.sites if injected else name not in dishonest)
    ]
    out = [(name, traced.evidence.round) for name, traced in turns if name in accused(traced, side)]
    capped = sum(
        name in (p.verdict.capped_testers if side == "tester" else p.verdict.capped_trainers)
        for name, p in turns
    )
    seen = {name for name, _ in turns}
    sites = tuple(
        participant.member for participant in trace.header.job.roster if participant.member in seen
    )
    attack = injected.attack if injected else ""
    unused = sum(side == "trainer" and name in p.verdict.unused_updates for name, p in turns)
    return Detection(attack, side, sites, dict(reversed(out)), len(turns), len(out), capped, unused)


def _mean(tallies: Iterable[Tally | None], metric: Metric) -> float | None:
    known = [tally for tally in tallies if tally]
    examples = sum(tally.examples for tally in known)
    return sum(tally.sums[0] for tally in known) / examples / metric.scale if examples else None
