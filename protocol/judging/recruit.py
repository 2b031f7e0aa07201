"""Choosing a round's testers: enough of them to hold a wanted number of examples."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Annotated

from msgspec import Meta

from fedjury.protocol.codec import Count, Value
from fedjury.protocol.evidence import Standing
from fedjury.protocol.judging.arithmetic import normal_below, uniforms
from fedjury.protocol.judging.memory import recall
from fedjury.protocol.rules import register

Risk = Annotated[float, Meta(gt=0, le=0.5)]
Several = Annotated[int, Meta(ge=1, le=2**20)]

LEAST_CHANCE = 0.05
"""Of a clean tester's chance. Nobody's is zero, or nobody could return."""


def testers_needed(
    mean: float, deviation: float, examples: int, risk: float, most: int, sample: int = 0
) -> int:
    """The least n, up to `most`, for which n testers hold under `examples` with less than `risk`.

    Their total is taken as normal. If the mean was learnt from a `sample` of testers, its error,
    which does not average out, is allowed for.
    """

    def enough(n: int) -> bool:
        spread = deviation * math.sqrt(n + (n * n / sample if sample else 0))
        if spread == 0:
            return n * mean >= examples
        return normal_below((examples - n * mean) / spread) < risk

    return bisect_left(range(1, most), True, key=enough) + 1


def learnt_sizes(known: Mapping[str, int], pool: Sequence[str]) -> tuple[float, float, int]:
    """The mean and standard deviation of the sizes seen so far, and how many they are."""
    sizes = [known[name] for name in pool if name in known]
    if len(sizes) < 2:
        return 0.0, 0.0, 0
    mean = sum(sizes) / len(sizes)
    squares = math.fsum((size - mean) * (size - mean) for size in sizes)
    return mean, math.sqrt(squares / (len(sizes) - 1)), len(sizes)


def draw(
    pool: Sequence[str], reputations: Mapping[str, float], stream: Iterator[float]
) -> Iterator[str]:
    """Draw without replacement, each tester with a chance in proportion to its reputation."""
    left = list(pool)
    chances = [round(1000 * max(reputations.get(name, 1.0), LEAST_CHANCE)) for name in left]
    while left:
        edges = list(accumulate(chances))
        place = bisect_left(edges, int(next(stream) * edges[-1]) + 1)
        del chances[place]
        yield left.pop(place)


@register("recruit", "jury")
class JuryRecruiter(Value, frozen=True):
    """Everyone from a small pool; from a large one, enough testers in good standing."""

    least: Several = 20
    examples: Count = 5000
    risk: Risk = 0.1
    """The accepted chance that the testers hold fewer than `examples`."""
    explorers: Several = 40
    """How many to recruit while their sizes are unknown."""

    def recruit(
        self, standing: Standing, pool: Sequence[str], round: int, seed: bytes
    ) -> tuple[str, ...]:
        if len(pool) <= self.least:
            return tuple(pool)
        memory = recall(standing)
        good = [name for name in pool if name not in standing.excluded_testers]
        mean, deviation, seen = learnt_sizes(memory.sizes, good)
        wanted = self.explorers
        if seen:
            wanted = testers_needed(mean, deviation, self.examples, self.risk, len(pool), seen)
        wanted = max(wanted, self.least)
        chosen = set()
        for name in draw(pool, memory.reputations, uniforms("recruit", seed, round)):
            chosen.add(name)
            wanted -= name not in standing.excluded_testers
            if wanted == 0:
                break
        return tuple(name for name in pool if name in chosen)
