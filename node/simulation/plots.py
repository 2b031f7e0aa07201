"""Summaries as pictures."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator

from fedjury.node.runtime.text import printable
from fedjury.node.simulation.summary import SIDES, Summary, accused, dishonest_sites, submitters
from fedjury.node.simulation.trace import Trace
from fedjury.roles.attacks.catalogue import AttackRole

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")
MEASURES = {"pearson": "Pearson correlation", "distance": "Euclidean distance", "cosine": "cosine"}
_OUTCOMES = {
    "no turn": "white",
    "honest, kept": "#dddddd",
    "honest, left out": "black",
    "cheating, kept": "#d55e00",
    "cheating, left out": "#0072b2",
}
MAX_ROWS = 40


@contextmanager
def figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    # A dollar sign in a user's name is not mathematics.
    with rc_context({"text.parse_math": False, "font.size": 9}):
        drawn = Figure((width, height), layout="constrained")
        yield drawn
        drawn.savefig(path, dpi=90)


def draw(folder: Path, trace: Trace, summaries: Sequence[Summary]) -> None:
    """The first summary is the trace's own."""
    draw_quality(folder / "quality.png", summaries)
    draw_verdicts(folder / "verdicts.png", trace)
    if any(round.similarity for round in summaries[0].rounds):
        draw_similarity(folder / "likeness.png", {s.judge_name: s for s in summaries})


def draw_quality(path: Path, summaries: Sequence[Summary]) -> None:
    rounds = summaries[0].rounds
    numbers = [round.round for round in rounds]
    with figure(path, 7, 3.6) as drawn:
        axes = drawn.subplots()
        for number, summary in enumerate(summaries):
            value, low, high = np.array(
                [
                    (e.value, e.low, e.high) if (e := round.pooled) else (math.nan,) * 3
                    for round in summary.rounds
                ]
            ).T
            colour, label = COLOURS[number % len(COLOURS)], printable(summary.judge_name)
            axes.plot(numbers, value, ".-", color=colour, label=f"pooled by {label}")
            if number == 0:
                axes.fill_between(numbers, low, high, color=colour, alpha=0.15, linewidth=0)
        axes.plot(numbers, _known([r.honest for r in rounds]), "k--", label="honest testers' own")
        if any(round.holdout is not None for round in rounds):
            axes.plot(numbers, _known([r.holdout for r in rounds]), "k:", label="hold-out")
        _by_round(axes, printable(summaries[0].metric))
        axes.legend(frameon=False)


def draw_verdicts(path: Path, trace: Trace) -> None:
    """A row for each site. Of many, those that cheated or were left out come first."""
    with figure(path, 8, 4.6) as drawn:
        for axes, side in zip(drawn.subplots(1, 2), SIDES, strict=True):
            outcomes = _outcomes(trace, side)
            names = sorted(outcomes, key=lambda name: -max(outcomes[name]))[:MAX_ROWS]
            shown = f": {len(names)} of {len(outcomes)}" if len(names) < len(outcomes) else ""
            axes.set_title(f"{side}s{shown}")
            if names:
                axes.imshow(
                    [outcomes[name] for name in names],
                    ListedColormap(list(_OUTCOMES.values())),
                    vmin=-0.5,
                    vmax=len(_OUTCOMES) - 0.5,
                    aspect="auto",
                    interpolation="nearest",
                    extent=(0.5, len(trace.rounds) + 0.5, len(names) - 0.5, -0.5),
                )
            labels = [_labelled(trace, side, name) for name in names]
            axes.set_yticks(range(len(names)), labels, fontsize=6 if len(names) > 20 else 8)
            _by_round(axes, "")
        keys = [
            Patch(facecolor=c, edgecolor="grey", label=outcome) for outcome, c in _OUTCOMES.items()
        ]
        drawn.legend(handles=keys, loc="outside lower center", ncols=len(keys), frameon=False)


def draw_similarity(path: Path, summaries: Mapping[str, Summary], exploring: int = 0) -> None:
    """A row for each metric and a column for each measure. `exploring` rounds are shaded."""
    metrics = list(
        dict.fromkeys(m for s in summaries.values() for r in s.rounds for m in r.similarity)
    )
    with figure(path, 10, 0.6 + 2.4 * len(metrics)) as drawn:
        grid = drawn.subplots(len(metrics), len(MEASURES), squeeze=False)
        for row, metric in zip(grid, metrics, strict=True):
            for axes, (measure, title) in zip(row, MEASURES.items(), strict=True):
                for number, (label, summary) in enumerate(summaries.items()):
                    values = [
                        getattr(r.similarity.get(metric), measure, None) for r in summary.rounds
                    ]
                    if measure == "cosine":
                        values = [None if value is None else 1 - value for value in values]
                    axes.plot(
                        [round.round for round in summary.rounds],
                        _known(values),
                        ".-",
                        color=COLOURS[number % len(COLOURS)],
                        label=printable(label),
                        linewidth=1,
                        markersize=3,
                        zorder=-number,
                    )
                if exploring:
                    axes.axvspan(0.5, exploring + 0.5, color="#eeeeee", zorder=-100)
                if measure != "pearson":
                    # Cosines crowd just under 1, so their gap to it is drawn.
                    axes.set_yscale("log", nonpositive="mask")
                    axes.yaxis.set_major_formatter("{x:g}")
                    axes.yaxis.set_minor_formatter("")
                _by_round(axes, f"{printable(metric)}: {'1 - ' * (measure == 'cosine')}{title}")
        handles, labels = grid[0][0].get_legend_handles_labels()
        drawn.legend(handles, labels, loc="outside lower center", ncols=5, frameon=False)


def _known(values: Sequence[float | None]) -> list[float]:
    return [math.nan if value is None else value for value in values]


def _by_round(axes: Axes, label: str) -> None:
    axes.set(xlabel="round", ylabel=label)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)


def _outcomes(trace: Trace, side: AttackRole) -> dict[str, list[int]]:
    """By site and round, a place in `_OUTCOMES`."""
    outcomes = {name: [0] * len(trace.rounds) for name in trace.header.job.members(side)}
    for column, traced in enumerate(trace.rounds):
        cheating = dishonest_sites(trace.header, side, traced.evidence.round)
        unused = traced.verdict.unused_updates if side == "trainer" else ()
        out = {*accused(traced, side), *unused}
        for name in submitters(traced, side):
            outcomes[name][column] = 1 + 2 * (name in cheating) + (name in out)
    return outcomes


def _labelled(trace: Trace, side: AttackRole, name: str) -> str:
    attacks = [p.attack for p in trace.header.planted if side in p.sides and name in p.sites]
    return printable(f"{', '.join(attacks)}  {name}".strip())
