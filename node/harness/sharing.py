"""Parts for nodes that share one process and one folder of models, and do each computation once."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from fedjury.node.executors.compute import Compute
from fedjury.node.store.database import Outcome
from fedjury.node.store.retention import Retention
from fedjury.protocol.codec import digest
from fedjury.protocol.job import Rule
from fedjury.protocol.messages import Close, Messages
from fedjury.protocol.registry import JobEntry
from fedjury.protocol.round.context import RoundContext
from fedjury.protocol.round.results import Judgement
from fedjury.protocol.work import Inspection

T = TypeVar("T")


@dataclass
class SharedCompute(Compute):
    results: dict[bytes, Any]
    """The same for all nodes, by the digest of a computation's inputs."""

    async def inspect(self, base: bytes, update: bytes) -> Inspection:
        return await self._once(partial(super().inspect, base, update), "inspect", base, update)

    async def aggregate(
        self, rule: Rule, base: bytes, parts: tuple[tuple[bytes, int], ...]
    ) -> bytes:
        work = partial(super().aggregate, rule, base, parts)
        return await self._once(work, "aggregate", rule, base, parts)

    async def judge(
        self, context: RoundContext, close: Close, reports: Mapping[str, bytes], messages: Messages
    ) -> Judgement:
        work = partial(super().judge, context, close, reports, messages)
        return await self._once(work, "judge", context.id, context.start, close, reports)

    async def _once(self, work: Callable[[], Awaitable[T]], purpose: str, *inputs: object) -> T:
        key = digest(purpose, *inputs)
        if key not in self.results:
            self.results[key] = await work()
        result: T = self.results[key]
        return result


class KeepAll(Retention):
    def prune(self, job_entry: JobEntry, last: Outcome | None, leftovers: bool = False) -> None:
        """Another node may need any file."""
