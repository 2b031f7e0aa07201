"""Rounds, against Flower's."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from fedjury.scripts.benchmarks.results import Figure, Measure, Target, short
from fedjury.scripts.benchmarks.rig import Rig
from fedjury.scripts.benchmarks.runs import MB, Case, Side

HUGE = 2_200 * MB
LENET_ROUNDS = 6
"""In a quick run too, as the median of fewer swings by more than testing costs."""


def large_case(rig: Rig) -> Case:
    return Case(3, rig.sizes.rounds, ballast=100 * MB)


def small_case(rig: Rig) -> Case:
    return Case(3, rig.sizes.small_rounds, ballast=MB // 4)


def jury_case(rig: Rig) -> Case:
    return Case(3, LENET_ROUNDS, examples=rig.sizes.examples, jury=True)


def large(rig: Rig) -> Iterator[Measure]:
    case = large_case(rig)
    yield _time(rig, case)
    yield _against(rig, case, "Flower, fastest", 0.5)
    if not rig.quick:
        yield _against(rig, case, "Flower, current")
    yield _memory(rig, case)


def crowd(rig: Rig) -> Iterator[Measure]:
    sites, rounds = (rig.sizes.most_sites, 1) if rig.quick else (10, 2)
    yield _memory(rig, replace(large_case(rig), sites=sites, rounds=rounds))


def small(rig: Rig) -> Iterator[Measure]:
    case = small_case(rig)
    yield _time(rig, case, Target("at most", 150))
    if not rig.quick:
        yield _against(rig, case, "Flower, fastest")
    yield _against(rig, case, "Flower, current", 0.03)


def lenet(rig: Rig) -> Iterator[Measure]:
    jury = jury_case(rig)
    plain = replace(jury, jury=False)
    yield _time(rig, plain)
    yield _against(rig, plain, "Flower, fastest", 1.0)
    yield _time(rig, jury)
    yield _against(rig, jury, "Flower, fastest", 1.5)
    if not rig.quick:
        yield _against(rig, jury, "Flower, current", 0.25)
        yield _against(rig, plain, "Flower, fastest, tuned")
        yield _against(rig, jury, "Flower, fastest, tuned")


def huge(rig: Rig) -> Iterator[Measure]:
    def take() -> Figure:
        run = rig.run(Case(2, 1, ballast=HUGE))
        note = f"a node's peak is {short(run.peak_above_idle / MB)} MB above idle"
        return Figure(run.model_bytes / 2**30, note)

    yield Measure(
        "a model that goes through a round at 2 sites", "GiB", Target("at least", 2), take
    )


def _time(rig: Rig, case: Case, target: Target | None = None) -> Measure:
    def take() -> Figure:
        run = rig.run(case)
        note = f"{short(run.cpu_seconds)} CPU s; largest node {short(run.peak / MB)} MB"
        return Figure(1000 * run.seconds, note)

    return Measure(f"a round: {case}", "ms", target, take)


def _against(rig: Rig, case: Case, side: Side, most: float | None = None) -> Measure:
    target = Target("at most", most) if most else None
    return Measure(
        f"a round: {case}; against {side}", "×", target, partial(_ratio, rig, case, side)
    )


def _ratio(rig: Rig, case: Case, side: Side) -> Figure:
    rounds = case.rounds
    if side == "Flower, current":
        rounds = rig.sizes.slow_rounds
    elif case == small_case(rig):
        rounds *= 10  # Its rounds are too short for a few of them to show in the CPU's count.
    theirs, ours = rig.run(replace(case, rounds=rounds, jury=False), side), rig.run(case)
    note = (
        f"{short(ours.seconds)} against {short(theirs.seconds)} s; "
        f"{short(ours.cpu_seconds)} against {short(theirs.cpu_seconds)} CPU s; "
        f"{short(ours.peak / MB)} against {short(theirs.peak / MB)} MB"
    )
    return Figure(ours.seconds / theirs.seconds, note)


def _memory(rig: Rig, case: Case) -> Measure:
    def take() -> Figure:
        run = rig.run(case)
        idle = max(run.idle.values())
        note = (
            f"{short(run.peak_above_idle / MB)} MB above an idle node of up to {short(idle / MB)}"
        )
        return Figure(run.peak_above_idle / run.model_bytes, note)

    return Measure(
        f"a node's peak memory above idle: {case}", "× the model", Target("at most", 4), take
    )
