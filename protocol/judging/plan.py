"""Choosing a round's tasks."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Annotated

from msgspec import Meta

from fedjury.protocol.codec import Value, digest
from fedjury.protocol.evidence import Candidate, Standing, Task
from fedjury.protocol.job import Participant
from fedjury.protocol.judging.arithmetic import shuffled, uniforms
from fedjury.protocol.judging.bound import MEDIAN_MULTIPLE, OUTLYING, bounded_weights
from fedjury.protocol.judging.memory import recall
from fedjury.protocol.rules import register

Multiple = Annotated[int, Meta(ge=1, le=2**20)]

PROBE_NOISES = tuple((1 << step) / 128 for step in range(12))
"""Each twice the last, from noise that no model feels to noise that leaves any model guessing."""
PROBE_EXAMPLES = 500
"""Probes differ so much that a sample of a large site's examples tells them apart."""


def without(weights: Mapping[str, int], trainer: str) -> dict[str, int]:
    return {name: weight for name, weight in weights.items() if name != trainer}


@register("plan", "jury", 2)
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
        weights = bounded_weights(candidates, roster, self.cap)
        if not weights:
            return (Task("base"),)
        # One that the bound would more than halve may be news as well as harm. It is tried in full.
        full = bounded_weights(candidates, roster, self.cap, OUTLYING)
        strong = {name: weight for name, weight in full.items() if weight > 2 * weights[name]}
        apart = {*standing.held_out_trainers, *recall(standing).unused, *strong}
        weights |= strong
        good = {name: weight for name, weight in weights.items() if weight and name not in apart}
        tasks = [Task("base"), Task("global", weights=good)]
        for trainer in weights:
            if trainer in good:
                tasks.append(Task("loo", trainer, without(good, trainer)))
            else:
                joined = {name: n for name, n in weights.items() if name in good or name == trainer}
                tasks.append(Task("with", trainer, joined))
        tasks += [Task("solo", trainer, {trainer: max(n, 1)}) for trainer, n in weights.items()]
        tasks += self._subsets(good, seed)
        for number, noise in enumerate(PROBE_NOISES):
            key = digest("probe", seed, number)
            tasks.append(Task("probe", f"probe-{number}", good, noise, key, PROBE_EXAMPLES))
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
