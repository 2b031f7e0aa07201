"""Choosing a round's tasks."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from statistics import median_low
from typing import Annotated

from msgspec import Meta

from fedjury.protocol.codec import Value, digest
from fedjury.protocol.evidence import Candidate, Standing, Task
from fedjury.protocol.job import Participant
from fedjury.protocol.judging.arithmetic import shuffled, uniforms
from fedjury.protocol.judging.caps import MEDIAN_MULTIPLE, update_weights
from fedjury.protocol.judging.memory import recall
from fedjury.protocol.rules import register

Multiple = Annotated[int, Meta(ge=1, le=2**20)]

COPIES = 5
"""Probes without noise. They ask one question again, which costs an honest tester nothing."""
RUINOUS = 10.0
"""Noise that leaves a model guessing, whatever the data."""
LADDER = (0.5, 1.0, 1.7)
"""The probes between, as multiples of the noise that halves the model's skill."""
PROBE_EXAMPLES = 500
"""Noisy probes differ so much that a sample of a large site's examples tells them apart."""
OUTSIZE = 3.0
"""An update this many times as long as usual is tested apart from the rest."""


def strides(candidates: Sequence[Candidate], weights: Mapping[str, int]) -> dict[str, float]:
    """Each update's length as a multiple of the median, allowing for the trainer's size."""
    steps = {c.trainer: c.step for c in candidates if c.step and c.trainer in weights}
    if not steps:
        return {}
    usual_size = median_low(weights[name] for name in steps)
    # More examples mean more steps of the optimiser in an epoch.
    paces = {
        name: min(step, 1e100) / math.sqrt(max(1.0, weights[name] / usual_size))
        for name, step in steps.items()
    }
    usual = max(median_low(paces.values()), 1e-100)
    return {name: min(pace / usual, 1e9) for name, pace in paces.items()}


def unchanged(candidates: Sequence[Candidate]) -> list[str]:
    """The trainers that returned the model as it was; none if most did, as when nothing trains."""
    idle = [c.trainer for c in candidates if c.step == 0 and c.examples]
    return idle if 2 * len(idle) <= len(candidates) else []


def next_probe_noise(noise: float, tasks: Sequence[Task], pooled: Sequence[float]) -> float:
    """Move towards the noise at which a probe is halfway between the average and guessing."""
    results: dict[float, list[float]] = {0.0: [], noise: [], RUINOUS: []}
    for task, result in zip(tasks, pooled, strict=True):
        if task.kind == "probe" and task.noise in results:
            results[task.noise].append(result)
    if not all(results.values()):
        return noise
    whole, middle, ruined = (math.fsum(group) / len(group) for group in results.values())
    if whole == ruined:
        return noise
    kept = min(max((middle - ruined) / (whole - ruined), 0.0), 1.0)
    return min(max(noise * (0.5 + kept), 0.01), 3.0)


def without(weights: Mapping[str, int], trainer: str) -> dict[str, int]:
    return {name: weight for name, weight in weights.items() if name != trainer}


@register("plan", "jury")
class JuryPlanner(Value, frozen=True):
    """The committed model, the average with and without each update, each alone, and probes."""

    permutations: Annotated[int, Meta(ge=0, le=1000)] = 0
    """Orders of the N trainers sampled for Shapley values. Each costs N(N - 3) tasks."""
    cap: Multiple = MEDIAN_MULTIPLE

    def plan(
        self,
        standing: Standing,
        candidates: Sequence[Candidate],
        roster: Sequence[Participant],
        seed: bytes,
    ) -> tuple[Task, ...]:
        weights = update_weights(candidates, roster, self.cap)
        # One wild update would wreck every average that holds it, and so hide all the others.
        wild = [name for name, stride in strides(candidates, weights).items() if stride > OUTSIZE]
        apart = {*standing.held_out_trainers, *wild, *unchanged(candidates)}
        good = {name: weight for name, weight in weights.items() if name not in apart}
        tasks = [Task("base")]
        if weights:
            tasks.append(Task("global", weights=good))
        for trainer in weights:
            if trainer in good:
                tasks.append(Task("loo", trainer, without(good, trainer)))
            else:
                joined = {name: n for name, n in weights.items() if name in good or name == trainer}
                tasks.append(Task("with", trainer, joined))
        tasks += [Task("solo", trainer, {trainer: weight}) for trainer, weight in weights.items()]
        tasks += self._subsets(good, seed)
        strength = recall(standing).probe_noise
        noises = [strength * rung for rung in LADDER] + [RUINOUS] * 4
        for number, noise in enumerate(noises):
            key = digest("probe", seed, number)
            tasks.append(Task("probe", f"probe-{number}", good, noise, key, PROBE_EXAMPLES))
        tasks += [Task("probe", f"copy-{number}", good) for number in range(COPIES)]
        return tuple(tasks)

    def _subsets(self, good: Mapping[str, int], seed: bytes) -> Iterator[Task]:
        """The prefixes of random orders and of their rotations, but for those planned anyway.

        The rotations put every trainer once in every place.
        """
        stream = uniforms("shapley", seed)
        seen = set()
        for _ in range(self.permutations):
            order = shuffled(list(good), stream)
            for start, size in product(range(len(order)), range(2, len(order) - 1)):
                members = frozenset((order * 2)[start : start + size])
                if members not in seen:
                    seen.add(members)
                    weights = {name: n for name, n in good.items() if name in members}
                    yield Task("subset", f"subset-{len(seen)}", weights)
