"""What a trace comes to: planted against caught, and the pooled figures against the truth."""

from collections.abc import Collection, Iterable

from fedjury.node.simulation.similarity import Similarity, likeness
from fedjury.node.simulation.trace import Header, Planted, Played, Trace
from fedjury.protocol.codec import Value
from fedjury.protocol.evidence import Estimate, Tally
from fedjury.protocol.job import Metric, Rule
from fedjury.roles.attacks.catalogue import Side

SIDES: tuple[Side, ...] = ("tester", "trainer")


class Tested(Value, frozen=True, kw_only=True):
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
    liars: tuple[str, ...]
    """The planted ones that took part in the round, while their attack was on."""
    harmful_trainers: tuple[str, ...]
    likeness: dict[str, Similarity]
    model: bytes


class Catch(Value, frozen=True):
    """How some sites fared in one role. A turn is one site's report or update in one round."""

    attack: str
    """Empty for the honest sites."""
    side: Side
    sites: tuple[str, ...]
    """Those that had a turn."""
    first_out: dict[str, int]
    """For each that was ever left out, the first such round."""
    turns: int
    turns_out: int
    turns_capped: int


class Summary(Value, frozen=True, kw_only=True):
    judge: Rule
    metric: str
    catches: tuple[Catch, ...]
    rounds: tuple[Tested, ...]
    largest_error: float | None
    """Of the pooled figure against the honest testers' own, in any round that has one."""
    rounds_without_figure: int
    """Those in which testers reported, and yet nothing was pooled."""
    final_holdout: float | None
    """For the last committed model."""


def summarise(trace: Trace) -> Summary:
    header, metrics = trace.header, trace.header.job.workload.metrics
    rounds = tuple(tested(header, played) for played in trace.rounds)
    catches = [_catch(trace, side, plant) for plant in header.planted for side in plant.sides]
    catches += [_catch(trace, side, None) for side in SIDES]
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


def tested(header: Header, played: Played) -> Tested:
    evidence, verdict, metric = played.evidence, played.verdict, played.evidence.metrics[0]
    liars = cheats(header, "tester", evidence.round)
    harmful = cheats(header, "trainer", evidence.round)
    honest = [report[0] for name, report in evidence.reports.items() if name not in liars]
    alike = {m.name: likeness(played, number) for number, m in enumerate(evidence.metrics)}
    testers = present(played, "tester")
    return Tested(
        round=evidence.round,
        testers=len(evidence.reports),
        examples=sum(tally.examples for tally in honest),
        pooled=verdict.quality.get(metric.name),
        honest=_mean(honest, metric),
        holdout=_mean(played.holdout[:1], metric),
        excluded_testers={n: why for n, why in verdict.excluded_testers.items() if n in testers},
        held_out_trainers=verdict.held_out_trainers,
        liars=tuple(name for name in testers if name in liars),
        harmful_trainers=tuple(name for name in present(played, "trainer") if name in harmful),
        likeness={name: figures for name, figures in alike.items() if figures},
        model=played.model,
    )


def progress_line(header: Header, played: Played) -> str:
    round, job = tested(header, played), header.job
    figure = f"{played.evidence.metrics[0].name} {round.pooled.value:.3f}, " if round.pooled else ""
    return (
        f"round {round.round} of {job.rounds + 1}: {figure}"
        f"{len(round.excluded_testers)} of {round.testers} reports excluded, "
        f"{len(round.held_out_trainers)} updates held out"
    )


def cheats(header: Header, side: Side, round: int) -> set[str]:
    active = (plant for plant in header.planted if side in plant.sides and round in plant.rounds)
    return {name for plant in active for name in plant.sites}


def present(played: Played, side: Side) -> tuple[str, ...]:
    evidence = played.evidence
    if side == "tester":
        return (*evidence.reports, *evidence.withheld)
    return (*(candidate.trainer for candidate in evidence.candidates), *evidence.refused)


def left_out(played: Played, side: Side) -> Collection[str]:
    verdict = played.verdict
    return verdict.excluded_testers if side == "tester" else verdict.held_out_trainers


def _catch(trace: Trace, side: Side, plant: Planted | None) -> Catch:
    """With no attack, of the sites that never cheat in that role."""
    dishonest = {name for p in trace.header.planted if side in p.sides for name in p.sites}
    turns = [
        (name, played)
        for played in trace.rounds
        if plant is None or played.evidence.round in plant.rounds
        for name in present(played, side)
        if (name in plant.sites if plant else name not in dishonest)
    ]
    out = [
        (name, played.evidence.round) for name, played in turns if name in left_out(played, side)
    ]
    capped = sum(
        name in (p.verdict.capped_testers if side == "tester" else p.verdict.capped_trainers)
        for name, p in turns
    )
    seen = {name for name, _ in turns}
    sites = tuple(
        participant.member for participant in trace.header.job.roster if participant.member in seen
    )
    attack = plant.attack if plant else ""
    return Catch(attack, side, sites, dict(reversed(out)), len(turns), len(out), capped)


def _mean(tallies: Iterable[Tally | None], metric: Metric) -> float | None:
    known = [tally for tally in tallies if tally]
    examples = sum(tally.examples for tally in known)
    return sum(tally.sums[0] for tally in known) / examples / metric.scale if examples else None
