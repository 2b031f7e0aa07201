"""Round drivers for nodes that share a process, so that each round is worked out once.

Every node trains, tests, signs, commits and reveals for itself, and every witness checks all.
But a node that is no witness does not fetch hundreds of messages only to reach what the founder
has reached from the same ledger entries. It borrows that: who is recruited, the inspections,
the close and the round's outcome.
"""

import asyncio
from dataclasses import dataclass
from typing import Any

from fedjury.node.driver.round import RoundDriver
from fedjury.node.runtime.clock import Notifier
from fedjury.node.runtime.tasks import running
from fedjury.node.store.database import Outcome
from fedjury.protocol.evidence import Evidence
from fedjury.protocol.messages import Assignment, Message, SignedMessage
from fedjury.protocol.round import results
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
        self.committed: asyncio.Queue[Committed | None] = asyncio.Queue()
        """None if the nodes have given the job up."""
        self.states: dict[int, RoundState] = {}
        """The founder's, for the rounds in play."""
        self.outcomes: dict[int, Outcome] = {}
        self.changed = Notifier()
        self._founder = founder

    def driver(self, context: RoundContext, *rest: Any, **parts: Any) -> RoundDriver:
        name = parts["keyring"].name
        if name not in context.job_entry.witnesses:
            return _Borrower(self, context, *rest, **parts)
        if name == self._founder:
            return _Lender(self, context, *rest, **parts)
        return RoundDriver(context, *rest, **parts)


class _Sharing(RoundDriver):
    def __init__(self, shared: SharedRounds, *arguments: Any, **parts: Any) -> None:
        self._shared = shared
        self._called = asyncio.Event()
        super().__init__(*arguments, **parts)


class _Lender(_Sharing):
    async def run(self) -> Outcome | None:
        shared, state, context = self._shared, self.state, self.state.context
        shared.states[context.round] = state
        shared.changed.notify()
        outcome = await super().run()
        if not (outcome and state.close):
            return outcome
        evidence = results.evidence(context, state.close, outcome.record.reports, state.messages)
        models = results.candidate_models(context, state.close.assignment, state.messages)
        shared.committed.put_nowait(Committed(context.start.base, models, evidence, outcome))
        shared.outcomes[context.round] = outcome
        del shared.states[context.round]
        shared.changed.notify()
        return outcome


class _Borrower(_Sharing):
    """What the founder has not got yet, it fetches as any node does."""

    def receive(self, signed: SignedMessage[Message], sender: Sender) -> None:
        state = self.state
        if isinstance(signed.message, Assignment):
            self._called.set()
        lender = self._shared.states.get(state.context.round)
        if lender and isinstance(signed.message, Assignment):
            for assigned in signed.message.updates:
                if assigned.message_id in lender.inspections:
                    state.add(lender.messages[assigned.message_id])
                    state.inspections[assigned.message_id] = lender.inspections[assigned.message_id]
        super().receive(signed, sender)

    def wake(self) -> None:
        if self.state.quorum_certificate("record"):
            return
        if self.state.quorum_certificate("close") and not self.state.close:
            # Behind the founder's own step on the same entry, which is already due.
            asyncio.get_running_loop().call_soon(self._borrow_close)
        else:
            super().wake()

    def _borrow_close(self) -> None:
        state = self.state
        lender = self._shared.states.get(state.context.round)
        if lender and lender.close:
            state.close, state.committed = lender.close, lender.committed
            state.tasks = lender.tasks
        super().wake()

    async def run(self) -> Outcome | None:
        shared, context, name = self._shared, self.state.context, self.state.site.name
        round = context.round
        await shared.changed.until(lambda: round in shared.states or round in shared.outcomes)
        if round not in shared.outcomes:
            context.recruited = shared.states[round].context.recruited
            async with running(self._take_part(name in context.trainers)):
                await shared.changed.until(lambda: round in shared.outcomes)
        return shared.outcomes[round]

    async def _take_part(self, trains: bool) -> None:
        if not trains:
            await self._called.wait()
        await super().run()
