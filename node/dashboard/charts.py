"""Where things go in a chart. All positions are percentages, so a chart fits any width."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fedjury.protocol.evidence import Estimate

MOST_POINTS = 400
MOST_DOTS = 30


@dataclass(frozen=True)
class Axis:
    low: float
    high: float

    def at(self, value: float) -> float:
        """What lies beyond an end is drawn at that end."""
        share = (value - self.low) / (self.high - self.low)
        return round(100 * min(1, max(0, share)), 2)


def around_zero(values: Iterable[float]) -> Axis:
    """For bars, which start at zero."""
    every = [0.0, *values]
    return Axis(min(every), max(every)) if any(every) else Axis(0, 1)


def ticks(low: float, high: float, most: int) -> list[float]:
    """Round numbers, evenly spaced, from `low` or below to `high` or above."""
    span = high - low or abs(high) or 1
    power = 10.0 ** math.floor(math.log10(span / most))
    step = next(power * m for m in (1, 2, 5, 10) if span / (power * m) <= most + 1e-9)
    first = math.floor(low / step + 1e-9)
    last = max(first + 1, math.ceil(high / step - 1e-9))
    return [float(f"{n * step:.12g}") for n in range(first, last + 1)]


@dataclass(frozen=True)
class Point:
    round: int
    estimate: Estimate
    x: float
    y: float


class Curve:
    """A figure and its interval, round by round."""

    def __init__(self, series: Mapping[int, Estimate], rounds: int, ceiling: float) -> None:
        """`rounds` is where the horizontal axis ends; no figure can pass `ceiling`."""
        lowest = max(0, min(e.low for e in series.values()))
        highest = min(ceiling, max(e.high for e in series.values()))
        levels = ticks(lowest, highest, 5)
        across, down = Axis(0, max(rounds, 1)), Axis(levels[-1], levels[0])
        self.levels = [(level, down.at(level)) for level in levels]
        marks = (int(t) for t in ticks(0, across.high, 8) if t % 1 == 0 and t <= across.high)
        self.marks = [(mark, across.at(mark)) for mark in marks]
        stride = math.ceil(len(series) / MOST_POINTS)
        shown = sorted(series, reverse=True)[::stride][::-1]
        self.points = [Point(n, series[n], across.at(n), down.at(series[n].value)) for n in shown]
        self.dotted = across.high <= MOST_DOTS
        self.slot = round(100 * stride / across.high, 2)
        """The width in which a pointer picks one point."""
        self.line = " ".join(f"{p.x},{p.y}" for p in self.points)
        upper = [f"{p.x},{down.at(p.estimate.high)}" for p in self.points]
        lower = [f"{p.x},{down.at(p.estimate.low)}" for p in reversed(self.points)]
        self.band = " ".join(upper + lower)
