"""The course of a round, as the ledger has it so far: open, closed or committed."""

from collections.abc import Iterator

from fedjury.protocol.errors import InvalidError
from fedjury.protocol.ledger import HistoryError
from fedjury.protocol.messages import Close, Record
from fedjury.protocol.registry import Settlement
from fedjury.protocol.round.actions import Action, BuildModel, Finish, JudgeReports
from fedjury.protocol.round.board import Board, Progress, Step
from fedjury.protocol.round.closing import Closing
from fedjury.protocol.round.patience import Moment
from fedjury.protocol.round.recording import Recording, as_reports


def wants(board: Board, moment: Moment) -> list[Action]:
    """All that the node should be doing now. Raises HistoryError."""
    faults = len(board.faults)
    try:
        actions = list(_wants(board, moment))
    except InvalidError as error:
        raise HistoryError(
            f"round {board.terms.round} was settled with a quorum, but {error}; "
            "too many witnesses are dishonest, or this site runs other rules than theirs"
        ) from None
    if len(board.faults) > faults:
        return wants(board, moment)  # A new proof changes whose turn it is.
    return actions


def _wants(board: Board, moment: Moment) -> Iterator[Action]:
    closed, recorded = board.settlement("close"), board.settlement("record")
    for fault in list(board.faults.values()):
        yield fault
        for letter in fault.proof if fault.member in board.terms.leaders else ():
            yield from board.send(letter, board.terms.listing.witnesses)
    if closed is None:
        yield from Closing(board, moment).wants()
        return
    board.progress = Progress("catching up", (recorded or closed).entry.author)
    close = yield from _close(board, closed)
    if close and recorded:
        yield from _finish(board, close, recorded)
    elif close:
        yield from Recording(board, moment, closed.entry.author).wants()


def _close(board: Board, closed: Settlement) -> Step[Close | None]:
    if board.close is None:
        author = closed.entry.author
        close = yield from board.open(author, "close", Close, closed.settle.sealed)
        if close and (yield from board.gather(close.letters, author, settled=True)):
            board.promises = board.terms.promises(close, board.letters)
            board.task_count = len(board.terms.tasks(close.assignment, board.letters))
            board.close = close
    return board.close


def _finish(board: Board, close: Close, recorded: Settlement) -> Iterator[Action]:
    terms, author = board.terms, recorded.entry.author
    record = yield from board.open(author, "record", Record, recorded.settle.sealed)
    if record is None or not (
        yield from board.gather(record.reports.values(), author, settled=True)
    ):
        return
    reports = as_reports(record.reports)
    judgement = board.judgements.get(reports)
    if judgement is None:
        yield JudgeReports(reports)
        return
    if judgement.id != record.verdict or recorded.settle.last != terms.last:
        raise InvalidError("its verdict is not the one that this site computes")
    holds_all = all(offer.letter in board.inspections for offer in close.assignment.offers)
    if holds_all and "witness" in board.roles and reports not in board.records:
        yield BuildModel(reports)  # Checks the others' work, and spares a download.
        return
    evidence = (*close.letters, *record.reports.values())
    yield Finish(record, judgement, terms.following(close, record, judgement), evidence)
