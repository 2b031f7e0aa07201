"""Fetching what an average needs, and computing it: a whole one, or a panel's share."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedjury.node.driver.fetcher import Fetcher
from fedjury.node.executors.compute import Compute
from fedjury.node.runtime.tasks import task_group
from fedjury.node.store.database import ModelKind
from fedjury.protocol.messages import Slice
from fedjury.protocol.round.actions import AveragePanel, BuildModel, Input, MergeSlices
from fedjury.protocol.round.context import RoundContext


@dataclass
class Averaging:
    context: RoundContext
    compute: Compute
    fetcher: Fetcher

    async def model(self, build: BuildModel) -> bytes:
        """Store the next global model, as a draft."""
        rule, base, inputs = self.context.job.rules.average, self.context.start.base, build.inputs
        if build.joins:
            await self._fetch(inputs, "slice")
            model = await self.compute.join_slices(rule, base, [cut.model for cut in inputs])
        else:
            model = await self.compute.aggregate(rule, base, await self._updates(inputs))
        await self.fetcher.hold(model, "draft", self.context.round)
        return model

    async def share(self, action: AveragePanel | MergeSlices) -> tuple[Slice, ...]:
        """Store its slices, where peers can fetch them."""
        if isinstance(action, AveragePanel):
            cuts = await self.compute.average_panel(
                await self._updates(action.inputs), action.count
            )
        else:
            await self._fetch(action.inputs, "slice")
            cuts = [await self.compute.merge_slices([(x.model, x.weights) for x in action.inputs])]
        for cut in cuts:
            await self.fetcher.hold(cut, "slice", self.context.round)
        return tuple(Slice(cut, self.compute.models.path(cut).stat().st_size) for cut in cuts)

    async def _updates(self, inputs: Sequence[Input]) -> tuple[tuple[bytes, int], ...]:
        await self._fetch(inputs, "update")
        return tuple((update.model, update.weights[0]) for update in inputs)

    async def _fetch(self, inputs: Sequence[Input], kind: ModelKind) -> None:
        round = self.context.round
        async with task_group() as owner:
            for part in inputs:
                owner.create_task(
                    self.fetcher.model(part.model, part.size, kind, round, part.holder)
                )
