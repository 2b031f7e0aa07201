"""The round's entry point. The ledger decides its phase: open, cut off, closed or committed."""

from collections.abc import Iterator

from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import HistoryError
from fedjury.protocol.messages import Absence, Close, Record
from fedjury.protocol.registry import QuorumCertificate
from fedjury.protocol.round import building, results, validate
from fedjury.protocol.round.actions import (
    Action,
    EnterProvenance,
    Finish,
    JudgeReports,
    Recheck,
    RevealUpdate,
)
from fedjury.protocol.round.close_phase import ClosePhase
from fedjury.protocol.round.panel_phase import PanelPhase
from fedjury.protocol.round.progress import Progress
from fedjury.protocol.round.record_phase import RecordPhase, as_report_ids
from fedjury.protocol.round.state import Pending, RoundState
from fedjury.protocol.round.summed_phase import SummedPhase
from fedjury.protocol.round.timeouts import Tick
from fedjury.protocol.round.update_phase import UpdatePhase


def step(state: RoundState, tick: Tick) -> list[Action]:
    """All that the node should be doing now. Raises HistoryError."""
    faults = len(state.faults)
    state.unattested.clear()
    try:
        actions = list(_actions(state, tick))
    except InvalidError as error:
        raise HistoryError(
            f"round {state.context.round} was settled with a quorum, but {error}; "
            "too many witnesses are dishonest, or this site runs other rules than theirs"
        ) from None
    if len(state.faults) > faults:
        return step(state, tick)  # A new proof changes whose turn it is.
    return actions


def _actions(state: RoundState, tick: Tick) -> Iterator[Action]:
    closed, recorded = state.quorum_certificate("close"), state.quorum_certificate("record")
    for fault in list(state.faults.values()):
        yield fault
        for signed in fault.proof if fault.member in state.context.aggregators else ():
            yield from state.send(signed, state.context.job_entry.witnesses)
    cutoff = state.context.cutoff
    if cutoff and (update := state.own_update()):
        yield RevealUpdate(update.message)
        yield EnterProvenance(update)
    if closed is None:
        for signed in state.own(Absence):
            yield from state.send(signed, state.context.job_entry.witnesses)
        unmasked = PanelPhase if state.context.may_have_panels else ClosePhase
        closing = SummedPhase if state.context.groups else unmasked
        yield from (closing if cutoff else UpdatePhase)(state, tick).actions()
        return
    state.progress = Progress("catching up", (recorded or closed).entry.author)
    close = yield from _close(state, closed)
    if close and recorded:
        yield from _finish(state, tick, close, recorded)
    elif close:
        yield from RecordPhase(state, tick, closed.entry.author).actions()


def _close(state: RoundState, closed: QuorumCertificate) -> Pending[Close | None]:
    if state.close is None:
        author = closed.entry.author
        close = yield from state.unseal(author, "close", Close, closed.settle.sealed)
        if close and (yield from state.fetch_messages(close.message_ids, author, settled=True)):
            state.committed = validate.check_close(state.context, close, state.messages)
            state.tasks = results.tasks(state.context, close.assignment, state.messages)
            state.close = close
    return state.close


def _finish(
    state: RoundState, tick: Tick, close: Close, recorded: QuorumCertificate
) -> Iterator[Action]:
    context, author = state.context, recorded.entry.author
    record = yield from state.unseal(author, "record", Record, recorded.settle.sealed)
    if record is None or not (
        yield from state.fetch_messages(record.reports.values(), author, settled=True)
    ):
        return
    reports = as_report_ids(record.reports)
    judgement = state.judgements.get(reports)
    if judgement is None:
        yield JudgeReports(reports)
        return
    validate.check_last(context, recorded.settle.last)
    if judgement.id != record.verdict:
        if author not in state.rechecked:
            yield Recheck(author)
            return
        raise InvalidError("its verdict is not the one that this site computes")
    may_build = "witness" in state.roles and reports not in state.records
    if may_build and (build := building.after_commit(state, tick, reports, record.model_bytes)):
        yield build  # Checks the others' work, and spares a download.
        return
    evidence = (*close.message_ids, *record.reports.values())
    yield Finish(record, judgement, results.next_start(context, close, record, judgement), evidence)
