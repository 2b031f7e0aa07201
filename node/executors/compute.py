"""A node's models and all the computing that is done on them."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from fedjury.node.runtime.clock import Clock
from fedjury.protocol.job import Rule
from fedjury.protocol.messages import Close, Messages
from fedjury.protocol.round import results
from fedjury.protocol.round.context import RoundContext
from fedjury.protocol.work import Inspection, Request
from fedjury.roles import aggregator
from fedjury.roles.storage.models import ModelStore

T = TypeVar("T")

Executor = Callable[[Request], Awaitable[object]]
"""Has the site's worker answer a request. Raises FedjuryError."""


def no_hindrance(grace: float) -> str:
    return ""


@dataclass
class Compute:
    """Checking and averaging need no torch, so they never queue behind hours of training."""

    models: ModelStore
    clock: Clock
    executor: Executor
    hindrance: Callable[[float], str] = field(default=no_hindrance, kw_only=True)
    """As `WorkerProcess.hindrance`."""

    async def ask(self, request: Request, kind: type[T]) -> T:
        answer = await self.executor(request)
        assert isinstance(answer, kind)
        return answer

    async def inspect(self, base: bytes, update: bytes) -> Inspection:
        return await self.clock.offload(aggregator.inspect, self.models, base, update)

    async def aggregate(
        self, rule: Rule, base: bytes, parts: tuple[tuple[bytes, int], ...]
    ) -> bytes:
        return await self.clock.offload(aggregator.aggregate, self.models, rule, base, parts)

    async def average_panel(self, parts: aggregator.Weighed, count: int) -> list[bytes]:
        return await self.clock.offload(aggregator.average_panel, self.models, parts, count)

    async def merge_slices(self, cuts: Sequence[tuple[bytes, Sequence[int]]]) -> bytes:
        return await self.clock.offload(aggregator.merge_slices, self.models, cuts)

    async def join_slices(self, rule: Rule, base: bytes, merged: Sequence[bytes]) -> bytes:
        return await self.clock.offload(aggregator.join_slices, self.models, rule, base, merged)

    async def judge(
        self, context: RoundContext, close: Close, reports: Mapping[str, bytes], messages: Messages
    ) -> results.Judgement:
        return await self.clock.offload(results.judge, context, close, reports, messages)
