"""Drives one round: does what it wants, and tells it what came of that."""

import asyncio
from collections.abc import Callable
from functools import partial

from fedjury.node.driver.context import Context
from fedjury.node.driver.fetcher import Fetcher
from fedjury.node.runtime.diagnostics import PeerError
from fedjury.node.store.database import Fault, Outcome
from fedjury.node.transport.wire import Deliver
from fedjury.protocol.codec import digest
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.evidence import Verdict
from fedjury.protocol.ledger import RefusedError, Settle
from fedjury.protocol.messages import (
    Assignment,
    Message,
    Report,
    SignedMessage,
    Update,
    read,
    sign,
    slot,
)
from fedjury.protocol.round import actions
from fedjury.protocol.round.actions import Action, Reports
from fedjury.protocol.round.context import RoundContext
from fedjury.protocol.round.record_phase import as_reports
from fedjury.protocol.round.state import LocalMember, RoundState, Sender
from fedjury.protocol.round.step import wants
from fedjury.protocol.round.timeouts import Tick
from fedjury.protocol.submission import MAX_REFUSAL
from fedjury.protocol.work import Evaluate, Evaluated, Inspection, Train, Trained
from fedjury.roles.adversary import HookContext, ReportContext

_DOING: dict[type, str] = {
    actions.Sign: "save a message",
    actions.Send: "deliver a message",
    actions.FetchMessages: "fetch the round's messages",
    actions.FetchKey: "fetch a key",
    actions.TrainUpdate: "train",
    actions.InspectUpdate: "inspect an update",
    actions.RunTests: "test",
    actions.JudgeReports: "judge the reports",
    actions.BuildModel: "build the global model",
    actions.Submit: "write to the ledger",
    actions.Accuse: "save proof of a fault",
    actions.Finish: "save the round",
}


class RoundDriver:
    def __init__(
        self,
        context: Context,
        fetcher: Fetcher,
        terms: RoundContext,
        last_verdict: Verdict | None,
        class_counts: tuple[int, ...],
        announce: Callable[[int, Update], None],
    ) -> None:
        """`announce` is told of this site's own update, once it is saved."""
        self._context = context
        self._fetcher = fetcher
        self._terms = terms
        self._job = terms.job_entry.id
        self._last_verdict = last_verdict
        self._class_counts = class_counts
        self._announce = announce
        self._turn = HookContext(context.name, terms.round)
        self._news = asyncio.Event()
        self._outcome: Outcome | None = None
        self._unflushed = 1  # What was saved before a crash may not have been flushed.
        self._built: dict[Reports, bytes] = {}
        self._flushing = asyncio.Lock()
        site = LocalMember(context.name, context.identity.signer, fetcher.own_key(), fetcher.keys)
        self.state = RoundState(terms, site, context.clock.now())
        for envelope in context.store.messages(self._job, terms.round):
            self._add(read(context.registry.domain, envelope))

    def nudge(self) -> None:
        self._news.set()

    def receive(self, signed: SignedMessage[Message], sender: Sender) -> None:
        """Raises InvalidError."""
        if self._outcome or not (sender.asked or self._context.adversary.heeds(self._turn, signed)):
            return
        if self.state.is_news(signed, sender):
            self._context.store.save_message(signed)
            self._add(signed)

    def _add(self, signed: SignedMessage[Message]) -> None:
        self.state.add(signed)
        if signed.author == self._context.name and isinstance(signed.message, Update):
            self._announce(self._terms.round, signed.message)
        self.nudge()

    async def run(self) -> Outcome | None:
        """Return the committed round, or None if the job was cancelled first."""
        context, terms = self._context, self._terms
        tasks: dict[Action, asyncio.Task[None]] = {}
        removals = context.registry.removals
        async with asyncio.TaskGroup() as owner:
            while not self._outcome:
                if terms.job_entry.state == "cancelled" and not self.state.settlement("record"):
                    break
                self._news.clear()
                if removals != context.registry.removals:
                    removals = context.registry.removals
                    self.state.site.key = await context.diagnostics.retry(
                        "replace a key", self._key
                    )
                tick = Tick(context.clock.now(), context.peers.offline)
                wanted = dict.fromkeys(wants(self.state, tick))
                for action in [action for action in tasks if action not in wanted]:
                    tasks.pop(action).cancel()
                for action in wanted:
                    if action not in tasks:
                        tasks[action] = owner.create_task(self._pursue(action))
                await context.clock.wait(self._news, tick.wake - tick.now)
            for task in tasks.values():
                task.cancel()
        return self._outcome

    async def _key(self) -> bytes:
        return self._fetcher.own_key()

    async def _pursue(self, action: Action) -> None:
        doing = f"{_DOING[type(action)]} in round {self._terms.round}"
        await self._context.diagnostics.retry(doing, partial(self._do, action))
        self.nudge()

    async def _do(self, action: Action) -> None:
        match action:
            case actions.Sign(message):
                await self._say(message)
            case actions.Send(peer, signed):
                await self._send(peer, signed)
            case actions.FetchMessages():
                await self._fetch_messages(action)
            case actions.FetchKey(fingerprint, source):
                await self._fetcher.key(fingerprint, source)
            case actions.TrainUpdate():
                await self._train()
            case actions.InspectUpdate(signed):
                await self._inspect(signed)
            case actions.RunTests(assignment):
                await self._test(assignment)
            case actions.JudgeReports(reports):
                await self._judge(reports)
            case actions.BuildModel(reports):
                await self._build(reports)
            case actions.Submit(settle):
                await self._submit(settle)
            case actions.Accuse(member, reason, proof):
                fault = Fault(self._terms.round, member, reason, tuple(x.envelope for x in proof))
                self._context.store.save_fault(self._job, fault)
                self._context.diagnostics.log.warning(
                    "round %d: %s: %s", fault.round, member, reason
                )
            case actions.Finish():
                await self._finish(action)

    def _sign(self, message: Message) -> SignedMessage[Message]:
        context, site = self._context, self.state.site
        domain = context.registry.domain
        return sign(domain, site.signer, site.name, self._job, self._terms.round, message)

    async def _say(self, message: Message) -> None:
        """Saved and put on the state in one step, so that no slot can be filled twice."""
        if self.state.in_slot(self._context.name, *slot(message)) is None:
            signed = self._sign(message)
            self._context.store.save_message(signed)
            self._add(signed)
            self._unflushed += 1

    async def _flush(self) -> None:
        """Nothing leaves this site before its own messages are safely on the disk."""
        async with self._flushing:
            if said := self._unflushed:
                await self._context.flush()
                self._unflushed -= said

    async def _send(self, peer: str, signed: SignedMessage[Message]) -> None:
        context = self._context
        await self._flush()
        if signed.author == context.name:
            if delay := context.adversary.delay(self._turn, peer, signed.message):
                await context.clock.sleep(delay)
            message = context.adversary.message(self._turn, peer, signed.message)
            signed = signed if message is signed.message else self._sign(message)
        peers, sent_on = context.peers, 0
        # Again on each new link: a peer's acknowledgement does not outlive a power cut.
        while True:
            while not (peers.is_linked(peer) and peers.links_made[peer] > sent_on):
                await peers.changed.next.wait()
            sent_on = peers.links_made[peer]
            await peers.ask(peer, Deliver(signed.envelope))

    async def _fetch_messages(self, asked: actions.FetchMessages) -> None:
        messages, names, source = self.state.messages, asked.names, asked.source
        wanted = [name for name in names if name not in messages]
        async for signed in self._fetcher.messages(wanted, source, self._terms.check):
            self.receive(signed, Sender(source, asked=True, settled=asked.settled))
        if missing := sum(name not in messages for name in names):
            raise PeerError(f"no member that is online has {missing} of those that {source} names")

    async def _train(self) -> None:
        context, terms = self._context, self._terms
        base = terms.start.base
        seed = terms.job.seed
        request = Train(self._job, terms.job.workload, terms.round, base, seed, self._class_counts)
        trained = await context.compute.ask(request, Trained)
        context.store.hold(self._job, trained.model, "update", terms.round)
        size = context.compute.models.path(trained.model).stat().st_size
        await self._say(
            Update(base, trained.model, size, trained.examples, trained.data, trained.epochs)
        )

    async def _inspect(self, signed: SignedMessage[Message]) -> None:
        terms, update = self._terms, signed.message
        assert isinstance(update, Update)
        if refusal := terms.refusal(update):
            self.state.inspections[signed.id] = Inspection(refusal)
            return
        await self._fetcher.model(
            update.model, update.model_bytes, "update", terms.round, signed.author
        )
        compute = self._context.compute
        if compute.models.path(update.model).stat().st_size != update.model_bytes:
            # Only a site that had the file already can get here; the others could not fetch it.
            raise PeerError(f"{signed.author} announced its update with a false size")
        found = await compute.inspect(terms.start.base, update.model)
        self.state.inspections[signed.id] = Inspection(found.refusal[:MAX_REFUSAL], found.step)

    async def _test(self, assignment: Assignment) -> None:
        context, terms, messages = self._context, self._terms, self.state.messages
        tasks = terms.tasks(assignment, messages)
        updates = terms.updates(assignment, messages)
        models = {
            c.trainer: updates[c.trainer].model for c in terms.candidates(assignment, messages)
        }
        request = Evaluate(
            self._job,
            terms.job.workload,
            terms.round,
            terms.start.base,
            models,
            tasks,
            terms.last,
        )
        evaluated = await context.compute.ask(request, Evaluated)
        if tallies := evaluated.tallies:
            testing = ReportContext(tasks, terms.job.workload.metrics, self._last_verdict)
            tallies = context.adversary.report(self._turn, testing, tallies)
        salt = digest("salt", context.identity.sealing, terms.seed, assignment.id)
        await self._say(Report(assignment.id, tallies, salt, evaluated.data))

    async def _judge(self, reports: Reports) -> None:
        state = self.state
        assert state.close
        state.judgements[reports] = await self._context.compute.judge(
            self._terms, state.close, dict(reports), dict(state.messages)
        )

    async def _build(self, reports: Reports) -> None:
        context, terms, state = self._context, self._terms, self.state
        assert state.close
        judgement = state.judgements[reports]
        updates = terms.updates(state.close.assignment, state.messages)
        for trainer, update in updates.items():
            if judgement.verdict.weights.get(trainer):
                await self._fetcher.model(
                    update.model, update.model_bytes, "update", terms.round, trainer
                )
        model = await context.compute.aggregate(
            terms.job.rules.average, terms.start.base, judgement.parts
        )
        context.store.hold(self._job, model, "draft", terms.round)
        self._built[reports] = model
        size = context.compute.models.path(model).stat().st_size
        record = terms.record(state.close, dict(reports), state.messages, judgement, model, size)
        state.records[reports] = context.adversary.record(self._turn, record)

    async def _submit(self, settle: Settle) -> None:
        try:
            await self._context.ledger.send(settle)
        except RefusedError as error:
            # Most often another aggregator was first, and this node is about to hear of it.
            raise PeerError(str(error)) from None

    async def _finish(self, finish: actions.Finish) -> None:
        context, record, settled = self._context, finish.record, self.state.settlement("record")
        assert settled
        if self._built.get(as_reports(record.reports), record.model) != record.model:
            raise FedjuryError(
                "the committed model is not the one that the updates give here; "
                "cancel the job and run `fedjury audit`"
            )
        await self._fetcher.model(
            record.model, record.model_bytes, "global", self._terms.round, settled.entry.author
        )
        kept = {*finish.evidence, *(signed.id for signed in self.state.mine(Update))}
        outcome = Outcome(record, finish.judgement.verdict, finish.following)
        context.store.save_outcome(self._job, outcome, self.state.messages.keys() - kept)
        self._outcome = outcome
