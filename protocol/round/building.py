"""Building the model that a verdict gives: from the updates, or from the panels' slices."""

from collections.abc import Sequence

from fedjury.protocol.messages import Attestation, Record, Slice
from fedjury.protocol.panels import Panels
from fedjury.protocol.round import results
from fedjury.protocol.round.actions import (
    AveragePanel,
    BuildModel,
    Input,
    MergeSlices,
    ReportIds,
)
from fedjury.protocol.round.delegation import Delegation
from fedjury.protocol.round.state import Pending, RoundState
from fedjury.protocol.round.timeouts import Tick

Share = tuple[tuple[str, ...], AveragePanel | MergeSlices]
"""A panel, and its part of one step."""


def build(state: RoundState, tick: Tick, reports: ReportIds) -> Pending[Record | None]:
    """The record for these reports, which have been judged."""
    assert state.close
    updates, panels = _used(state, reports), state.context.panels(state.close.assignment)
    action = BuildModel(reports, updates)
    if panels and updates:
        if not (slices := (yield from _merged_slices(state, tick, updates, panels))):
            return None
        action = state.joining[reports] = BuildModel(reports, slices, joins=True)
    if reports not in state.records:
        yield action
    return state.records.get(reports)


def after_commit(state: RoundState, tick: Tick, reports: ReportIds, size: int) -> BuildModel | None:
    """The way to a committed model of this size, unless it is better downloaded."""
    assert state.close
    if state.context.panels(state.close.assignment):
        is_late = Delegation(state, tick).is_late("joining", [state.site.name])
        return None if is_late else state.joining.get(reports)
    updates = _used(state, reports)
    holds_all = all(a.message_id in state.inspections for a in state.close.assignment.updates)
    can_build = holds_all or _nearly_holds(state, tick, updates, size)
    return BuildModel(reports, updates) if can_build else None


def _used(state: RoundState, reports: ReportIds) -> tuple[Input, ...]:
    """The updates that count, in member order."""
    assert state.close
    weights = state.judgements[reports].verdict.weights
    return tuple(
        Input(offer.model, offer.model_bytes, (weights[name],), name)
        for name, offer in results.offers(
            state.context, state.close.assignment, state.messages
        ).items()
        if weights.get(name) and not offer.inspection.refusal
    )


def _nearly_holds(state: RoundState, tick: Tick, updates: Sequence[Input], size: int) -> bool:
    """Whether the updates that are still arriving lack fewer bytes than their average has."""
    here, lacking = state.inspected_models(), 0
    for model in (update.model for update in updates if update.model not in here):
        if not (download := tick.downloads.get(model)):
            return False
        if download.size < size and tick.reached(download.at + state.context.job.grace / 3):
            return False
        lacking += max(0, size - download.size)
    return lacking < size


def _merged_slices(
    state: RoundState, tick: Tick, updates: Sequence[Input], panels: Panels
) -> Pending[tuple[Input, ...] | None]:
    name = state.site.name
    place = next((panel.index(name) for panel in panels if name in panel), 0)

    def held_by(panel: Sequence[str], cut: Slice, weights: tuple[int, ...] = ()) -> Input:
        """Each member serves those in its own place, so that no line carries more than another."""
        return Input(cut.model, cut.size, weights, panel[place % len(panel)])

    averages: list[Share] = []
    for panel in panels:
        if parts := tuple(update for update in updates if update.holder in panel):
            averages.append((panel, AveragePanel(parts, len(panels))))
    if not (cuts := (yield from _results(state, tick, averages))):
        return None
    merges: list[Share] = []
    for index, merger in enumerate(panels):
        parts = tuple(
            held_by(panel, own[index], tuple(part.weights[0] for part in average.inputs))
            for (panel, average), own in zip(averages, cuts, strict=True)
        )
        merges.append((merger, MergeSlices(parts)))
    if not (merged := (yield from _results(state, tick, merges))):
        return None
    return tuple(held_by(panel, cut) for panel, (cut,) in zip(panels, merged, strict=True))


def _results(
    state: RoundState, tick: Tick, shares: Sequence[Share]
) -> Pending[list[tuple[Slice, ...]] | None]:
    """Each share's slices, once all are known. A site does those whose inputs it has anyway."""
    delegation, name, found = Delegation(state, tick), state.site.name, []
    here = state.inspected_models() | {cut.model for own in state.slices.values() for cut in own}
    is_due = all(action.work in state.slices for panel, action in shares if name in panel)
    for panel, action in shares:
        if own := state.slices.get(action.work):
            yield from delegation.attest(Attestation(action.work, slices=own), panel)
            found.append(own)
        elif name in panel or all(part.model in here for part in action.inputs):
            yield action
        elif attested := delegation.attested(action.work, panel):
            found.append(attested.slices)
        elif delegation.has_failed(action.work, panel, is_due):
            yield action
    return found if len(found) == len(shares) else None
