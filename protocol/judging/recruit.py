"""Choosing a round's testers: enough for an honest majority and a number of examples."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate
from typing import Annotated

from msgspec import Meta
from msgspec.structs import replace

from fedjury.protocol.codec import Count, Value
from fedjury.protocol.evidence import Standing
from fedjury.protocol.job import Participant, Rules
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


@lru_cache(maxsize=16)
def safe_sample(pool: int, dishonest: int, tolerable: float, chance: Fraction, least: int) -> int:
    """The first size from `least` on at which a sample is too dishonest with at most `chance`.

    Too dishonest is a share of `tolerable` or more. The tail is hypergeometric, and exact.
    """

    def is_safe(size: int) -> bool:
        counts = range(math.ceil(tolerable * size), min(size, dishonest) + 1)
        ways = (math.comb(dishonest, k) * math.comb(pool - dishonest, size - k) for k in counts)
        most = math.floor(chance * math.comb(pool, size))
        return all(tail <= most for tail in accumulate(ways))

    return next(filter(is_safe, range(least, pool)), pool)


def allow_for_withholding(rules: Rules, roster: Sequence[Participant]) -> Rules:
    """Tell the jury's recruiter how many of a job's trainers may be dishonest."""
    recruit = rules.recruit
    trainers = sum("trainer" in participant.roles for participant in roster)
    if (recruit.name, recruit.version) != ("jury", 2) or trainers < 4:
        return rules
    params = {"withholders": (trainers - 1) // 3} | recruit.params
    return replace(rules, recruit=replace(recruit, params=params))


@register("recruit", "jury", 2)
class JuryRecruiter(Value, frozen=True):
    """Everyone from a small pool; from a large one, enough testers in good standing."""

    least: Several = 20
    examples: Count = 5000
    risk: Risk = 0.1
    """The accepted chance that the testers hold fewer than `examples`."""
    explorers: Several = 40
    """How many to recruit while their sizes are unknown."""
    dishonest: Risk = 1 / 3
    """The share of the pool that is dishonest is taken to be under this."""
    tolerable: Risk = 0.5
    chance: Risk = 0.01
    """The most, in a round, that the dishonest are the tolerable share of the sample or more."""
    withholders: Annotated[int, Meta(ge=0, le=1000)] = 0
    """Trainers who may withhold their part of the seed. Each doubles the samples to choose from."""

    def recruit(
        self, standing: Standing, pool: Sequence[str], round: int, seed: bytes
    ) -> tuple[str, ...]:
        if len(pool) <= self.least:
            return tuple(pool)
        good = [name for name in pool if name not in standing.excluded_testers]
        mean, deviation, seen = learnt_sizes(recall(standing).sizes, good)
        wanted = self.explorers
        if seen:
            wanted = testers_needed(mean, deviation, self.examples, self.risk, len(pool), seen)
        dishonest = min(len(good), math.ceil(self.dishonest * len(pool)) - 1)
        chance = Fraction(self.chance) / 2**self.withholders
        wanted = safe_sample(len(good), dishonest, self.tolerable, chance, max(wanted, self.least))
        chosen = set()
        for name in draw(pool, {}, uniforms("recruit", seed, round)):
            chosen.add(name)
            wanted -= name not in standing.excluded_testers
            if wanted == 0 and good:
                break
        return tuple(name for name in pool if name in chosen)
