"""One job on one side of the comparison, and what was counted while it ran."""

import os
import statistics
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

import numpy as np

from fedjury.protocol.job import Privacy
from fedjury.scripts.benchmarks.links import Line
from fedjury.scripts.benchmarks.meter import Sample, peaks
from fedjury.scripts.benchmarks.results import short

MB = 1_000_000
Side = Literal[
    "fedjury",
    "Flower, fastest",
    "Flower, fastest, tuned",
    "Flower, current",
    "Flower, SecAgg+",
    "FLARE",
    "FLARE, simulator",
]


@dataclass(frozen=True)
class Case:
    sites: int
    rounds: int
    dummy_bytes: int = 0
    """The model's bytes, for rounds with no training."""
    examples: int = 0
    """Or the training images, for LeNet."""
    jury: bool = False
    """Whether fedjury tests all its default tasks, or else only LeNet's global model."""
    privacy: Privacy = "open"
    line: Line | None = None
    """None for loopback."""

    @property
    def names(self) -> list[str]:
        return [f"site-{number}" for number in range(self.sites)]

    @property
    def threads(self) -> int:
        return max(1, len(os.sched_getaffinity(0)) // self.sites)

    def __str__(self) -> str:
        tested = "default testing" if self.jury else "global model tested"
        lenet = f"LeNet, {self.examples:,} images, {tested}"
        model = f"{self.dummy_bytes / MB:g} MB" if self.dummy_bytes else lenet
        others = (
            self.dummy_bytes and self.jury and tested,
            self.privacy != "open" and self.privacy,
            self.line,
        )
        return ", ".join(map(str, (model, f"{self.sites} sites", *filter(None, others))))


@dataclass(frozen=True)
class Run:
    """The first round warms up: it counts for memory and bytes, but not for time."""

    ends: list[float]
    """When each round had ended at every node that sees it end."""
    samples: list[Sample]
    idle: dict[str, int] = field(default_factory=dict)
    accuracy: float | None = None
    model_bytes: int = 0
    panels: int = 1
    traffic: dict[str, tuple[int, int]] | None = None
    """Each node's bytes sent and received, over the whole job."""

    @property
    def times(self) -> list[float]:
        return [later - earlier for earlier, later in pairwise(self.ends)]

    @property
    def seconds(self) -> float:
        return statistics.median(self.times)

    @property
    def cpu_seconds(self) -> float:
        """For one round, at all nodes together."""
        times, used = [s.time for s in self.samples], [s.cpu for s in self.samples]
        first, last = np.interp([self.ends[0], self.ends[-1]], times, used)
        return float(last - first) / len(self.times)

    @property
    def peak(self) -> int:
        return max(peaks(self.samples).values())

    @property
    def peak_above_idle(self) -> int:
        return max(peak - self.idle[name] for name, peak in peaks(self.samples).items())

    def cells(self) -> tuple[str, ...]:
        return (
            str(len(self.times)),
            short(self.seconds),
            f"{short(min(self.times))} to {short(max(self.times))}",
            short(self.cpu_seconds),
            short(self.peak / MB),
            "" if self.accuracy is None else f"{self.accuracy:.1%}",
        )


COLUMNS = ("rounds timed", "median s", "range s", "CPU s a round", "largest node, MB", "accuracy")
