"""A plan that tests what Flower tests: the global model, and nothing else."""

from collections.abc import Sequence

from fedjury.protocol.codec import Value
from fedjury.protocol.evidence import Candidate, Standing, Task
from fedjury.protocol.job import Participant
from fedjury.protocol.rules import register


@register("plan", "committed-only")
class CommittedOnly(Value, frozen=True):
    def plan(
        self,
        standing: Standing,
        candidates: Sequence[Candidate],
        roster: Sequence[Participant],
        seed: bytes,
    ) -> tuple[Task, ...]:
        return (Task("base"),)
