"""A node's models and all the computing that is done on them."""

from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from functools import partial
from typing import Any, TypeVar

from fedjury.node.runtime.clock import Clock
from fedjury.protocol.codec import digest
from fedjury.protocol.job import Rule
from fedjury.protocol.messages import Close
from fedjury.protocol.round.context import Judgement, Messages, RoundContext
from fedjury.protocol.work import Inspection, Request
from fedjury.roles import aggregator
from fedjury.roles.storage.models import ModelStore

T = TypeVar("T")

Executor = Callable[[Request], Awaitable[object]]
"""Has the site's worker answer a request. Raises FedjuryError."""


class Compute:
    """Checking and averaging need no torch, so they never queue behind hours of training."""

    def __init__(
        self,
        models: ModelStore,
        clock: Clock,
        executor: Executor,
        shared: MutableMapping[bytes, Any] | None = None,
    ) -> None:
        """Simulated nodes pass one `models` and one `shared`, and so do each computation once."""
        self.models = models
        self.shares_models = shared is not None
        self._clock = clock
        self._executor = executor
        self._shared = shared

    async def ask(self, request: Request, kind: type[T]) -> T:
        answer = await self._executor(request)
        assert isinstance(answer, kind)
        return answer

    async def inspect(self, base: bytes, update: bytes) -> Inspection:
        work = partial(aggregator.inspect, self.models, base, update)
        return await self._compute(work, "inspect", base, update)

    async def aggregate(
        self, rule: Rule, base: bytes, parts: tuple[tuple[bytes, int], ...]
    ) -> bytes:
        work = partial(aggregator.aggregate, self.models, rule, base, parts)
        return await self._compute(work, "aggregate", rule, base, parts)

    async def judge(
        self, context: RoundContext, close: Close, reports: Mapping[str, bytes], messages: Messages
    ) -> Judgement:
        work = partial(context.judge, close, reports, messages)
        return await self._compute(work, "judge", context.seed, context.start, close, reports)

    async def _compute(self, work: Callable[[], T], purpose: str, *inputs: object) -> T:
        if self._shared is None:
            return await self._clock.offload(work)
        key = digest(purpose, *inputs)
        if key not in self._shared:
            self._shared[key] = await self._clock.offload(work)
        result: T = self._shared[key]
        return result
