"""Round drivers for nodes that share a process, so that each round is worked out once.

Every node trains, tests, signs, commits and reveals for itself, and every witness checks all.
But a node that is no witness does not fetch hundreds of messages only to reach what the founder
has reached from the same ledger entries. It borrows that: who is recruited, the inspections,
the close and the round's outcome.
"""

import asyncio
from dataclasses import dataclass
from typing import Any

from fedjury.node.driver.context import Context
from fedjury.node.driver.fetcher import Fetcher
from fedjury.node.driver.round import RoundDriver
from fedjury.node.runtime.clock import Notifier
from fedjury.node.runtime.tasks import running
from fedjury.node.store.database import Outcome
from fedjury.protocol.evidence import Evidence
from fedjury.protocol.messages import Assignment, Message, SignedMessage
from fedjury.protocol.round.context import RoundContext
from fedjury.protocol.round.state import RoundState, Sender


@dataclass(frozen=True)
class Committed:
    """A round as the founder has checked it."""

    base: bytes
    updates: dict[str, bytes]
    evidence: Evidence
    outcome: Outcome


class SharedRounds:
    def __init__(self, founder: str) -> None:
        self.committed: asyncio.Queue[Committed] = asyncio.Queue()
        self.boards: dict[int, RoundState] = {}
        """The founder's, for the rounds in play."""
        self.outcomes: dict[int, Outcome] = {}
        self.changed = Notifier()
        self._founder = founder

    def driver(
        self, context: Context, fetcher: Fetcher, terms: RoundContext, *rest: Any
    ) -> RoundDriver:
        if context.name not in terms.job_entry.witnesses:
            return _Borrower(self, context, fetcher, terms, *rest)
        if context.name == self._founder:
            return _Lender(self, context, fetcher, terms, *rest)
        return RoundDriver(context, fetcher, terms, *rest)


class _Sharing(RoundDriver):
    def __init__(self, shared_rounds: SharedRounds, *arguments: Any) -> None:
        self._shared_rounds = shared_rounds
        super().__init__(*arguments)


class _Lender(_Sharing):
    async def run(self) -> Outcome | None:
        shared_rounds, state, terms = self._shared_rounds, self.state, self.state.context
        shared_rounds.boards[terms.round] = state
        shared_rounds.changed.notify()
        outcome = await super().run()
        assert outcome and state.close, "nobody cancels a simulated job"
        updates = terms.updates(state.close.assignment, state.messages)
        evidence = terms.evidence(state.close, outcome.record.reports, state.messages)
        models = {c.trainer: updates[c.trainer].model for c in evidence.candidates}
        shared_rounds.committed.put_nowait(Committed(terms.start.base, models, evidence, outcome))
        shared_rounds.outcomes[terms.round] = outcome
        del shared_rounds.boards[terms.round]
        shared_rounds.changed.notify()
        return outcome


class _Borrower(_Sharing):
    """What the founder has not got yet, it fetches as any node does."""

    def receive(self, signed: SignedMessage[Message], sender: Sender) -> None:
        state = self.state
        lender = self._shared_rounds.boards.get(state.context.round)
        if lender and isinstance(signed.message, Assignment):
            for offer in signed.message.offers:
                if offer.message_id in lender.inspections:
                    state.add(lender.messages[offer.message_id])
                    state.inspections[offer.message_id] = lender.inspections[offer.message_id]
        super().receive(signed, sender)

    def nudge(self) -> None:
        if self.state.settlement("record"):
            return
        if self.state.settlement("close") and not self.state.close:
            # Behind the founder's own look at the same entry, which is already due.
            asyncio.get_running_loop().call_soon(self._borrow_close)
        else:
            super().nudge()

    def _borrow_close(self) -> None:
        state = self.state
        lender = self._shared_rounds.boards.get(state.context.round)
        if lender and lender.close:
            state.close, state.promises = lender.close, lender.promises
            state.task_count = lender.task_count
        super().nudge()

    async def run(self) -> Outcome | None:
        shared_rounds, terms, name = self._shared_rounds, self.state.context, self.state.site.name
        round = terms.round
        await shared_rounds.changed.until(
            lambda: round in shared_rounds.boards or round in shared_rounds.outcomes
        )
        if round not in shared_rounds.outcomes:
            terms.testers = shared_rounds.boards[round].context.testers
            busy = name in terms.trainers or name in terms.testers
            async with running(self._take_part(busy)):
                await shared_rounds.changed.until(lambda: round in shared_rounds.outcomes)
        return shared_rounds.outcomes[round]

    async def _take_part(self, busy: bool) -> None:
        if busy:
            await super().run()
