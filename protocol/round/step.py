"""The course of a round, as the ledger has it so far: open, closed or committed."""

from collections.abc import Iterator

from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import HistoryError
from fedjury.protocol.messages import Close, Record
from fedjury.protocol.registry import QuorumCertificate
from fedjury.protocol.round.actions import Action, BuildModel, Finish, JudgeReports
from fedjury.protocol.round.close_phase import ClosePhase
from fedjury.protocol.round.record_phase import RecordPhase, as_reports
from fedjury.protocol.round.state import Progress, RoundState, Step
from fedjury.protocol.round.timeouts import Tick


def wants(state: RoundState, tick: Tick) -> list[Action]:
    """All that the node should be doing now. Raises HistoryError."""
    faults = len(state.faults)
    try:
        actions = list(_wants(state, tick))
    except InvalidError as error:
        raise HistoryError(
            f"round {state.context.round} was settled with a quorum, but {error}; "
            "too many witnesses are dishonest, or this site runs other rules than theirs"
        ) from None
    if len(state.faults) > faults:
        return wants(state, tick)  # A new proof changes whose turn it is.
    return actions


def _wants(state: RoundState, tick: Tick) -> Iterator[Action]:
    closed, recorded = state.settlement("close"), state.settlement("record")
    for fault in list(state.faults.values()):
        yield fault
        for signed in fault.proof if fault.member in state.context.leaders else ():
            yield from state.send(signed, state.context.job_entry.witnesses)
    if closed is None:
        yield from ClosePhase(state, tick).wants()
        return
    state.progress = Progress("catching up", (recorded or closed).entry.author)
    close = yield from _close(state, closed)
    if close and recorded:
        yield from _finish(state, close, recorded)
    elif close:
        yield from RecordPhase(state, tick, closed.entry.author).wants()


def _close(state: RoundState, closed: QuorumCertificate) -> Step[Close | None]:
    if state.close is None:
        author = closed.entry.author
        close = yield from state.open(author, "close", Close, closed.settle.sealed)
        if close and (yield from state.gather(close.messages, author, settled=True)):
            state.promises = state.context.promises(close, state.messages)
            state.task_count = len(state.context.tasks(close.assignment, state.messages))
            state.close = close
    return state.close


def _finish(state: RoundState, close: Close, recorded: QuorumCertificate) -> Iterator[Action]:
    context, author = state.context, recorded.entry.author
    record = yield from state.open(author, "record", Record, recorded.settle.sealed)
    if record is None or not (
        yield from state.gather(record.reports.values(), author, settled=True)
    ):
        return
    reports = as_reports(record.reports)
    judgement = state.judgements.get(reports)
    if judgement is None:
        yield JudgeReports(reports)
        return
    if judgement.id != record.verdict or recorded.settle.last != context.last:
        raise InvalidError("its verdict is not the one that this site computes")
    holds_all = all(offer.message_id in state.inspections for offer in close.assignment.offers)
    if holds_all and "witness" in state.roles and reports not in state.records:
        yield BuildModel(reports)  # Checks the others' work, and spares a download.
        return
    evidence = (*close.messages, *record.reports.values())
    yield Finish(record, judgement, context.following(close, record, judgement), evidence)
