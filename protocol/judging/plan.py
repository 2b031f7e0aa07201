"""Choosing a round's tasks."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import median_low
from typing import Annotated

from msgspec import Meta

from fedjury.protocol.codec import Value, digest
from fedjury.protocol.evidence import Candidate, Standing, Task
from fedjury.protocol.job import Seat
from fedjury.protocol.judging.arithmetic import shuffled, uniforms
from fedjury.protocol.judging.caps import MEDIAN_MULTIPLE, update_weights
from fedjury.protocol.judging.memory import recall
from fedjury.protocol.rules import register

Multiple = Annotated[int, Meta(ge=1, le=2**20)]

FAINT_NOISE = (0.002, 0.005, 0.02)
"""These probes barely change the model, so they barely change an honest result on any data."""
LADDER = (0.3, 0.6, 1.0, 1.6, 3.0, 6.0, 6.0)
"""Multiples of the noise that halves the model's skill: from a little worse to chance."""
OUTSIZE = 3.0


def outsize_steps(candidates: Sequence[Candidate], weights: Mapping[str, int]) -> dict[str, float]:
    """The updates that move far more than their data explains, with their multiple of the median."""
    steps = {c.trainer: c.step for c in candidates if c.step and c.trainer in weights}
    if len(steps) < 3:
        return {}
    usual_step = sorted(steps.values())[len(steps) // 2]
    usual_size = median_low(weights[name] for name in steps)
    return {
        name: min(step / usual_step, 1e9)
        for name, step in steps.items()
        # More examples mean more steps of the optimiser in an epoch.
        if step > OUTSIZE * usual_step * max(1.0, weights[name] / usual_size)
    }


def without(weights: Mapping[str, int], trainer: str) -> dict[str, int]:
    return {name: weight for name, weight in weights.items() if name != trainer}


@register("plan", "jury")
class JuryPlanner(Value, frozen=True):
    """The committed model, the average with and without each update, each alone, and probes."""

    permutations: Annotated[int, Meta(ge=0, le=10_000)] = 0
    """Orders of the trainers sampled for Shapley values. Each costs up to one task a trainer."""
    cap: Multiple = MEDIAN_MULTIPLE

    def plan(
        self,
        standing: Standing,
        candidates: Sequence[Candidate],
        roster: Sequence[Seat],
        seed: bytes,
    ) -> tuple[Task, ...]:
        weights = update_weights(candidates, roster, self.cap)
        # One wild update would wreck every average that holds it, and so hide all the others.
        apart = {*standing.held_out_trainers, *outsize_steps(candidates, weights)}
        apart |= {candidate.trainer for candidate in candidates if candidate.step == 0}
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
        for number, noise in enumerate((*FAINT_NOISE, *(strength * rung for rung in LADDER))):
            key = digest("probe", seed, number)
            tasks.append(Task("probe", f"probe-{number}", good, noise, key))
        return tuple(tasks)

    def _subsets(self, good: Mapping[str, int], seed: bytes) -> Iterator[Task]:
        """The prefixes of random orders, but for those that are planned anyway."""
        stream = uniforms("shapley", seed)
        seen = set()
        for _ in range(self.permutations):
            order = shuffled(list(good), stream)
            for size in range(2, len(order) - 1):
                members = frozenset(order[:size])
                if members not in seen:
                    seen.add(members)
                    weights = {name: n for name, n in good.items() if name in members}
                    yield Task("subset", f"subset-{len(seen)}", weights)
