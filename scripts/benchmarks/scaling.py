"""How time, memory and bytes grow with the sites, the model, the rounds and the examples."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from fedjury.scripts.benchmarks.context import BenchContext
from fedjury.scripts.benchmarks.results import AbsentError, Figure, Measure, Target, short
from fedjury.scripts.benchmarks.rounds import jury_case, large_case, small_case
from fedjury.scripts.benchmarks.runs import MB, Case, Run

NOISE = 1.2
"""Time in exact proportion to the work would miss a bound of 1 in every other run."""
MESSAGE_BYTES = 10_000
"""A round's messages and ledger entries, for each site."""


def fetched(sites: int, panels: int) -> float:
    """The models that a node receives in a round: its panel's updates, and twice the slices."""
    return sites / panels - 1 + 2 * (1 - 1 / panels)


def expected_bytes(sites: int, rounds: int, model: int, panels: int = 1) -> float:
    """What a node receives over a job, and sends too, as a mean over the nodes."""
    models = rounds * fetched(sites, panels) + (sites - 1) / sites
    return models * model + (rounds + 1) * (sites - 1) * MESSAGE_BYTES


def sites(bench: BenchContext) -> Iterator[Measure]:
    few = Case(2, 2 * bench.sizes.rounds, dummy_bytes=MB)
    many = replace(few, sites=bench.sizes.most_sites, rounds=bench.sizes.slow_rounds)
    yield from _growth(bench, f"{few.sites} to {many.sites} sites", few, many, 1)
    yield _bytes(bench, many)


def model(bench: BenchContext) -> Iterator[Measure]:
    large = large_case(bench)
    yield from _growth(bench, "10 to 100 MB", replace(large, dummy_bytes=10 * MB), large, 10)
    yield _bytes(bench, large)


def rounds(bench: BenchContext) -> Iterator[Measure]:
    few = small_case(bench)
    many = replace(few, rounds=10 * (few.rounds - 1) + 1)
    name = f"{few.rounds - 1} to {many.rounds - 1} rounds"
    yield from _growth(bench, name, few, many, 10, whole_job=True)
    yield _bytes(bench, many)


def examples(bench: BenchContext) -> Iterator[Measure]:
    many = jury_case(bench)
    few = replace(many, examples=many.examples // 10)
    yield from _growth(bench, f"{few.examples:,} to {many.examples:,} examples", few, many, 10)


def _growth(
    bench: BenchContext, name: str, less: Case, more: Case, factor: float, whole_job: bool = False
) -> Iterator[Measure]:
    def work() -> float:
        """A node's: the `factor`, times the growth in the models that it fetches and checks."""
        before, after = (fetched(case.sites, bench.run(case).panels) for case in (less, more))
        return factor * after / before

    def seconds(case: Case) -> float:
        run = bench.run(case)
        return sum(run.times) if whole_job else run.seconds

    def time() -> Figure:
        before, after = seconds(less), seconds(more)
        # The sites share this machine's cores, so its work is one node's times their number.
        total = work() * more.sites / less.sites
        cpu = " to ".join(short(bench.run(case).cpu_seconds / case.sites) for case in (less, more))
        note = f"{short(before)} to {short(after)} s, for {short(total)} × the work; "
        return Figure(after / before / total, f"{note}{cpu} CPU s a node and round")

    def memory() -> Figure:
        before, after = (bench.run(case).peak_above_idle / MB for case in (less, more))
        note = (
            f"{short(before)} to {short(after)} MB above idle, for {short(work())} × a node's work"
        )
        return Figure(after / before / work(), note)

    yield Measure(f"growth of time: {name}", "× the work's", Target("at most", NOISE), time)
    yield Measure(f"growth of memory: {name}", "× the work's", Target("at most", 1), memory)


def _bytes(bench: BenchContext, case: Case) -> Measure:
    name = f"a node's bytes, off the formula: {case}, {case.rounds} rounds"
    return Measure(name, "%", Target("at most", 10), partial(_counted, bench, case))


def _traffic(run: Run) -> tuple[tuple[int, ...], ...]:
    """What each node sent, and what each received."""
    if run.traffic is None:
        raise AbsentError("bytes are counted by `ss`, which is absent; install iproute2")
    return tuple(zip(*run.traffic.values(), strict=True))


def _counted(bench: BenchContext, case: Case) -> Figure:
    sent, received = _traffic(run := bench.run(case))
    mean = sum(received) / case.sites
    expected = expected_bytes(case.sites, case.rounds, run.model_bytes, run.panels)
    note = (
        f"a node received {mean / MB:.1f} MB, by the formula {expected / MB:.1f}; "
        f"at most {max(received) / MB:.1f} received and {max(sent) / MB:.1f} sent"
    )
    return Figure(100 * abs(mean / expected - 1), note)
