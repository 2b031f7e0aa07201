"""Round drivers for nodes that share a process, so that each round is worked out once.

Every node trains, tests, signs, commits and reveals for itself, and every witness checks all.
But a node that is no witness does not fetch hundreds of letters only to reach what the founder
has reached from the same ledger entries. It borrows that: who is recruited, the inspections,
the close and the round's outcome.
"""

import asyncio
from dataclasses import dataclass
from typing import Any

from fedjury.node.clock import Pulse
from fedjury.node.driver.context import Context
from fedjury.node.driver.round import RoundDriver
from fedjury.node.driver.supplies import Supplies
from fedjury.node.store import Outcome
from fedjury.node.tasks import running
from fedjury.protocol.evidence import Evidence
from fedjury.protocol.messages import Assignment, Letter, Message
from fedjury.protocol.round.board import Bearer, Board
from fedjury.protocol.round.terms import Terms


@dataclass(frozen=True)
class Committed:
    """A round as the founder has checked it."""

    base: bytes
    updates: dict[str, bytes]
    evidence: Evidence
    outcome: Outcome


class Commons:
    def __init__(self, founder: str) -> None:
        self.committed: asyncio.Queue[Committed] = asyncio.Queue()
        self.boards: dict[int, Board] = {}
        """The founder's, for the rounds in play."""
        self.outcomes: dict[int, Outcome] = {}
        self.changed = Pulse()
        self._founder = founder

    def driver(self, context: Context, supplies: Supplies, terms: Terms, *rest: Any) -> RoundDriver:
        if context.name not in terms.listing.witnesses:
            return _Borrower(self, context, supplies, terms, *rest)
        if context.name == self._founder:
            return _Lender(self, context, supplies, terms, *rest)
        return RoundDriver(context, supplies, terms, *rest)


class _Sharing(RoundDriver):
    def __init__(self, commons: Commons, *arguments: Any) -> None:
        self._commons = commons
        super().__init__(*arguments)


class _Lender(_Sharing):
    async def run(self) -> Outcome | None:
        commons, board, terms = self._commons, self.board, self.board.terms
        commons.boards[terms.round] = board
        commons.changed.beat()
        outcome = await super().run()
        assert outcome and board.close, "nobody cancels a simulated job"
        updates = terms.updates(board.close.assignment, board.letters)
        evidence = terms.evidence(board.close, outcome.record.reports, board.letters)
        models = {c.trainer: updates[c.trainer].model for c in evidence.candidates}
        commons.committed.put_nowait(Committed(terms.opening.base, models, evidence, outcome))
        commons.outcomes[terms.round] = outcome
        del commons.boards[terms.round]
        commons.changed.beat()
        return outcome


class _Borrower(_Sharing):
    """What the founder has not got yet, it fetches as any node does."""

    def receive(self, letter: Letter[Message], bearer: Bearer) -> None:
        board = self.board
        lender = self._commons.boards.get(board.terms.round)
        if lender and isinstance(letter.message, Assignment):
            for offer in letter.message.offers:
                if offer.letter in lender.inspections:
                    board.add(lender.letters[offer.letter])
                    board.inspections[offer.letter] = lender.inspections[offer.letter]
        super().receive(letter, bearer)

    def nudge(self) -> None:
        if self.board.settlement("record"):
            return
        if self.board.settlement("close") and not self.board.close:
            # Behind the founder's own look at the same entry, which is already due.
            asyncio.get_running_loop().call_soon(self._borrow_close)
        else:
            super().nudge()

    def _borrow_close(self) -> None:
        board = self.board
        lender = self._commons.boards.get(board.terms.round)
        if lender and lender.close:
            board.close, board.promises = lender.close, lender.promises
            board.task_count = lender.task_count
        super().nudge()

    async def run(self) -> Outcome | None:
        commons, terms, name = self._commons, self.board.terms, self.board.site.name
        round = terms.round
        await commons.changed.until(lambda: round in commons.boards or round in commons.outcomes)
        if round not in commons.outcomes:
            terms.testers = commons.boards[round].terms.testers
            busy = name in terms.trainers or name in terms.testers
            async with running(self._take_part(busy)):
                await commons.changed.until(lambda: round in commons.outcomes)
        return commons.outcomes[round]

    async def _take_part(self, busy: bool) -> None:
        if busy:
            await super().run()
