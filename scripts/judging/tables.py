"""The tables of docs/judging-results.md, in Markdown."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import TypeVar

from msgspec.structs import replace

from fedjury.scripts.judging.cases import BASELINES, Case, Runs
from fedjury.scripts.judging.grid import LIES

T = TypeVar("T")


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    for row in (header, ["---"] * len(header), *rows):
        yield "| " + " | ".join(map(str, row)) + " |"
    yield ""


def grouped(items: Iterable[T], *keys: Callable[[T], str]) -> dict[str, list[T]]:
    """All the items, and then those of each value of each key. An empty value makes no group."""
    groups: dict[str, list[T]] = defaultdict(list, all=list(items))
    for key in keys:
        for item in sorted(groups["all"], key=lambda item: key(item).rjust(30)):
            groups[key(item)].append(item)
    return {name: group for name, group in groups.items() if name and group}


def _skew(case: Case) -> str:
    return f"skew {case.skew:g}" if case.skew else ""


def _sites(case: Case) -> str:
    return f"{case.sites} sites"


def gaps(runs: Runs, cases: Iterable[Case]) -> str:
    """The mean, the worst and the number."""
    found = [runs.gap(case) for case in cases]
    return f"{fmean(found):+.1f} ({min(found):+.0f}), {len(found)}" if found else "-"


def _by_mode(cases: Sequence[Case]) -> list[list[Case]]:
    return [[case for case in cases if case.privacy == mode] for mode in ("private", "open")]


def _count(found: Sequence[bool]) -> str:
    return f"{sum(found)} of {len(found)}" if found else "-"


def honest(runs: Runs, cases: Sequence[Case]) -> Iterator[str]:
    groups = grouped(cases, lambda c: c.data, _sites, _skew, lambda c: c.trouble)
    rows = (
        (
            name,
            _count([any(runs.outcome(case).accused) for case in group]),
            f"{fmean(fmean(runs.outcome(case).unused) for case in group):.0%}",
            *(gaps(runs, own) for own in _by_mode(group)),
        )
        for name, group in groups.items()
    )
    yield from table(("", "jobs with an accusation", "updates unused", "private", "open"), rows)


def attacks(runs: Runs, named: Sequence[tuple[str, Case]]) -> Iterator[str]:
    threats = {id(case): threat for threat, case in named}
    cases = [case for _, case in named]
    groups = grouped(
        (case for case in cases if case.sites > 3),
        *(lambda c: c.data, _sites, _skew, lambda c: threats[id(c)]),
    ) | {"one cheat of 3 sites": [case for case in cases if case.sites == 3]}
    yield from table(
        ("", "private", "open"),
        ((name, *(gaps(runs, own) for own in _by_mode(group))) for name, group in groups.items()),
    )
    framed = [any(runs.outcome(c).accused[: c.sites - c.cheats]) for c in cases]
    yield f"Jobs in which an honest site was accused: {_count(framed)}\n"


def baselines(runs: Runs, cases: Sequence[Case]) -> Iterator[str]:
    rows = (
        (rule, *(gaps(runs, (replace(c, defence=rule) for c in own)) for own in _by_mode(cases)))
        for rule in ("jury", *BASELINES)
    )
    yield from table(("", "private", "open"), rows)


def _caught(runs: Runs, group: Sequence[Case], role: str, names: Sequence[str]) -> str:
    fitting = [case for case in group if any(name in names for name, _ in case.attacks)]
    return _count([x for c in fitting for x in getattr(runs.outcome(c), role)[-c.cheats :]])


def panels(runs: Runs, honest: Sequence[Case], cheated: Sequence[Case]) -> Iterator[str]:
    """The same jobs with and without panels."""

    def column(panels: bool) -> dict[str, str]:
        fair, foul = ([replace(c, panels=panels) for c in cases] for cases in (honest, cheated))
        framed = [any(runs.outcome(c).accused[: c.sites - c.cheats]) for c in (*fair, *foul)]
        unused = fmean(fmean(runs.outcome(case).unused) for case in fair)
        groups = {
            f"{name}, {mode}": own
            for name, cases in (("no cheat", fair), ("cheats", foul))
            for mode, own in zip(("private", "open"), _by_mode(cases), strict=True)
        }

        def cell(own: Sequence[Case]) -> str:
            share = panels and own and fmean(runs.outcome(case).in_panels for case in own)
            return gaps(runs, own) + (f"; {share:.0%} of rounds had panels" if share else "")

        return {
            "jobs in which an honest site is accused": _count(framed),
            "honest jobs' updates unused": f"{unused:.0%}",
            **{name: cell(own) for name, own in groups.items()},
            "liars excluded": _caught(runs, foul, "excluded", LIES),
            "flippers held out": _caught(runs, foul, "held_out", ["label-flip"]),
        }

    whole, shared = column(False), column(True)
    yield from table(("", "the whole jury", "panels"), ((n, whole[n], shared[n]) for n in whole))


def accusations(runs: Runs, cases: Sequence[Case]) -> Iterator[str]:
    """Of cheats who flip their labels, and of those who tell a gross lie."""

    def area(group: Sequence[Case]) -> str:
        """Under the ROC curve: the chance that a liar scores below an honest tester of its job."""
        wins = [
            (liar < other) + (liar == other) / 2
            for case in group
            if case.attacks[-1][0] in LIES
            for scores in [runs.outcome(case).agreement]
            for liar in scores[-case.cheats :]
            for other in scores[: -case.cheats]
            if liar is not None and other is not None
        ]
        return f"{fmean(wins):.2f}" if wins else "-"

    rows = (
        (
            f"{mode[0].privacy}, {name}",
            _caught(runs, group, "excluded", LIES),
            area(group),
            _caught(runs, group, "held_out", ["label-flip"]),
        )
        for mode in _by_mode(cases)
        for name, group in grouped(mode, lambda c: c.data).items()
    )
    yield from table(("", "liars excluded", "area under the curve", "flippers held out"), rows)


def credit(runs: Runs, named: Sequence[tuple[str, Case]]) -> Iterator[str]:
    def earned(case: Case) -> float:
        return fmean(runs.outcome(case).credit[-cheats(case) :])

    def cheats(case: Case) -> int:
        return max(case.sites - 1, 3) // 3

    rows = (
        (
            name,
            len(group),
            round(fmean(earned(case) for _, case in group)),
            round(fmean(earned(replace(case, attacks=())) for _, case in group)),
            sum(earned(case) > earned(replace(case, attacks=())) for _, case in group),
        )
        for name, group in grouped(named, lambda pair: pair[0]).items()
    )
    yield from table(("", "jobs", "a cheat's credit", "had it been honest", "jobs that paid"), rows)


def coverage(runs: Runs, cases: Sequence[Case]) -> Iterator[str]:
    def covered(group: Sequence[Case], metric: str) -> str:
        found = [x for case in group for x in runs.outcome(case).intervals[metric]]
        return f"{fmean(low <= true <= high for low, high, true in found):.1%} of {len(found)}"

    rows = (
        (own[0].privacy, covered(own, "accuracy"), covered(own, "loss"))
        for own in _by_mode(cases)
        if own
    )
    yield from table(("", "accuracy", "loss"), rows)


def backdoor(runs: Runs, cases: Sequence[Case]) -> Iterator[str]:
    def mean(group: Sequence[Case], defence: str, holdout: str) -> str:
        found = (runs.outcome(replace(c, defence=defence, backdoor=holdout)) for c in group)
        return f"{fmean(outcome.accuracy for outcome in found):.0f}%"

    rows = (
        (name, *(mean(group, d, h) for d in ("jury", "mean") for h in ("clean", "triggered")))
        for name, group in grouped(
            cases, lambda c: f"{c.privacy}, step × {c.attacks[0][1]['factor']}"
        ).items()
        if name != "all"
    )
    header = ("", "jury: accuracy", "backdoor works", "plain mean: accuracy", "backdoor works")
    yield from table(header, rows)
