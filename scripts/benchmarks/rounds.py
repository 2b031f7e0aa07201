"""Rounds, against those of Flower and FLARE."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import get_args

from fedjury.protocol.job import Privacy
from fedjury.scripts.benchmarks.context import BenchContext
from fedjury.scripts.benchmarks.links import Line
from fedjury.scripts.benchmarks.results import Figure, Measure, Target, short
from fedjury.scripts.benchmarks.runs import MB, Case, Side

HUGE = 2_200 * MB
LENET_ROUNDS = 6
"""In a quick run too, as the median of fewer swings by more than testing costs."""


def large_case(bench: BenchContext) -> Case:
    return Case(3, bench.sizes.rounds, dummy_bytes=100 * MB)


def small_case(bench: BenchContext) -> Case:
    return Case(3, bench.sizes.small_rounds, dummy_bytes=MB // 4)


def jury_case(bench: BenchContext) -> Case:
    return Case(3, LENET_ROUNDS, examples=bench.sizes.examples, jury=True)


def large(bench: BenchContext) -> Iterator[Measure]:
    case = large_case(bench)
    yield _time(bench, case)
    yield _against(bench, case, "Flower, fastest", 0.5)
    yield _against(bench, case, "FLARE, simulator", 0.5)
    if not bench.quick:
        yield _against(bench, case, "FLARE", 0.5)
        yield _against(bench, case, "Flower, current")
    yield _memory(bench, case)


def crowd(bench: BenchContext) -> Iterator[Measure]:
    sites, rounds = (bench.sizes.most_sites, 1) if bench.quick else (10, 2)
    yield _memory(bench, replace(large_case(bench), sites=sites, rounds=rounds))


def small(bench: BenchContext) -> Iterator[Measure]:
    case = small_case(bench)
    yield _time(bench, case, Target("at most", 150))
    yield _against(bench, case, "Flower, fastest", 4)
    if not bench.quick:
        yield _against(bench, case, "FLARE")
        yield _against(bench, case, "Flower, current", 0.03)


def lenet(bench: BenchContext) -> Iterator[Measure]:
    jury = jury_case(bench)
    plain, private = replace(jury, jury=False), replace(jury, privacy="private")
    yield _time(bench, plain)
    yield _against(bench, plain, "Flower, fastest", 1.0)
    yield _time(bench, jury)
    yield _against(bench, jury, "Flower, fastest", 1.5)
    yield _against(bench, private, "Flower, fastest, tuned", 2.5)
    if not bench.quick:
        yield _against(bench, jury, "Flower, current", 0.25)
        yield _against(bench, plain, "Flower, fastest, tuned")
        yield _against(bench, jury, "Flower, fastest, tuned")


def modes(bench: BenchContext) -> Iterator[Measure]:
    for privacy in ("private",) if bench.quick else get_args(Privacy):
        yield _memory(bench, replace(large_case(bench), rounds=1, jury=True, privacy=privacy))


def summed(bench: BenchContext) -> Iterator[Measure]:
    case = Case(5, bench.sizes.slow_rounds, dummy_bytes=100 * MB, privacy="summed")
    yield _against(bench, case, "fedjury", 2)
    yield _memory(bench, case)
    # At 100 MB, SecAgg+ runs out of 24 GiB of memory.
    yield _against(bench, replace(case, dummy_bytes=25 * MB), "Flower, SecAgg+", 0.5)


def slow_links(bench: BenchContext) -> Iterator[Measure]:
    return _links(bench, Line(100, 0.04), 0.5)


def fast_links(bench: BenchContext) -> Iterator[Measure]:
    return _links(bench, Line(1000))


def _links(bench: BenchContext, line: Line, most: float | None = None) -> Iterator[Measure]:
    case = Case(10, bench.sizes.slow_rounds, dummy_bytes=25 * MB, jury=True, line=line)
    yield _against(bench, case, "Flower, fastest", most)
    yield _against(bench, case, "FLARE", most)


def huge(bench: BenchContext) -> Iterator[Measure]:
    def take() -> Figure:
        run = bench.run(Case(2, 1, dummy_bytes=HUGE))
        note = f"a node's peak is {short(run.peak_above_idle / MB)} MB above idle"
        return Figure(run.model_bytes / 2**30, note)

    yield Measure(
        "a model that goes through a round at 2 sites", "GiB", Target("at least", 2), take
    )


def _time(bench: BenchContext, case: Case, target: Target | None = None) -> Measure:
    def take() -> Figure:
        run = bench.run(case)
        note = f"{short(run.cpu_seconds)} CPU s; largest node {short(run.peak / MB)} MB"
        return Figure(1000 * run.seconds, note)

    return Measure(f"a round: {case}", "ms", target, take)


def _against(bench: BenchContext, case: Case, side: Side, most: float | None = None) -> Measure:
    target = Target("at most", most) if most else None
    other = "an open one" if side == "fedjury" else side
    return Measure(
        f"a round: {case}; against {other}", "×", target, partial(_ratio, bench, case, side)
    )


def _ratio(bench: BenchContext, case: Case, side: Side) -> Figure:
    rounds = case.rounds
    if side == "Flower, current":
        rounds = bench.sizes.slow_rounds
    elif case == small_case(bench) and side == "Flower, fastest":
        rounds *= 10  # Its rounds are too short for a few of them to show in the CPU's count.
    theirs = bench.run(replace(case, rounds=rounds, jury=False, privacy="open"), side)
    ours = bench.run(case)
    note = (
        f"{short(ours.seconds)} against {short(theirs.seconds)} s; "
        f"{short(ours.cpu_seconds)} against {short(theirs.cpu_seconds)} CPU s; "
        f"{short(ours.peak / MB)} against {short(theirs.peak / MB)} MB"
    )
    return Figure(ours.seconds / theirs.seconds, note)


def _memory(bench: BenchContext, case: Case) -> Measure:
    def take() -> Figure:
        run = bench.run(case)
        idle = max(run.idle.values())
        note = (
            f"{short(run.peak_above_idle / MB)} MB above an idle node of up to {short(idle / MB)}"
        )
        return Figure(run.peak_above_idle / run.model_bytes, note)

    return Measure(
        f"a node's peak memory above idle: {case}", "× the model", Target("at most", 3), take
    )
