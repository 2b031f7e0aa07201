"""Drives one round: carries out the actions that `step` lists, and adds the results to its state.

A node saves before it sends. A message enters the state at once, so that no slot is filled twice,
and is written to the store on a thread. Nothing is sent or submitted until `save` has returned.
"""

import asyncio
from dataclasses import dataclass
from functools import partial

from fedjury.node.config.identity import Keyring
from fedjury.node.driver.absence import Turn
from fedjury.node.driver.averaging import Averaging
from fedjury.node.driver.fetcher import Fetcher
from fedjury.node.driver.keeper import fetch_round
from fedjury.node.driver.masking import Masking
from fedjury.node.driver.provenance import ProvenanceLog
from fedjury.node.driver.recovery import Recovery
from fedjury.node.executors.compute import Compute
from fedjury.node.runtime.clock import Clock, Notifier
from fedjury.node.runtime.diagnostics import Diagnostics, PeerError
from fedjury.node.store.database import Fault, ModelKind, Outcome, Store
from fedjury.node.transport.peers import Peers
from fedjury.node.transport.wire import Deliver
from fedjury.protocol.codec import digest
from fedjury.protocol.errors import FedjuryError, InvalidError, PermanentError
from fedjury.protocol.evidence import Verdict
from fedjury.protocol.judging.panel_tasks import tasks_of
from fedjury.protocol.ledger import Ledger, RefusedError, Settle
from fedjury.protocol.messages import (
    Absence,
    Assignment,
    Message,
    Report,
    SignedMessage,
    Update,
    read,
    sign,
    slot,
)
from fedjury.protocol.round import actions, results, validate
from fedjury.protocol.round.actions import Action, ReportIds
from fedjury.protocol.round.context import RoundContext
from fedjury.protocol.round.record_phase import as_report_ids
from fedjury.protocol.round.state import LocalMember, RoundState, Sender
from fedjury.protocol.round.step import step
from fedjury.protocol.round.timeouts import Tick
from fedjury.protocol.work import Evaluate, Evaluated, Inspection, Train, Trained
from fedjury.roles.adversary import Adversary, HookContext, ReportContext

_DOING: dict[type, str] = {
    actions.Sign: "save a message",
    actions.Send: "deliver a message",
    actions.FetchMessages: "fetch the round's messages",
    actions.FetchKey: "fetch a key",
    actions.TrainUpdate: "train",
    actions.EnterProvenance: "record the update on the ledger",
    actions.RevealUpdate: "reveal the update",
    actions.InspectUpdate: "inspect an update",
    actions.UnmaskSum: "unmask the sum",
    actions.OpenSum: "add up a group's updates",
    actions.RunTests: "test",
    actions.JudgeReports: "judge the reports",
    actions.AveragePanel: "average a panel's updates",
    actions.MergeSlices: "merge the panels' slices",
    actions.BuildModel: "build the global model",
    actions.Submit: "write to the ledger",
    actions.Recheck: "check its own work",
    actions.Accuse: "save proof of a fault",
    actions.Finish: "save the round",
}
_REPEATABLE = (
    actions.InspectUpdate
    | actions.OpenSum
    | actions.JudgeReports
    | actions.AveragePanel
    | actions.MergeSlices
    | actions.BuildModel
)
"""What others' claims are compared with."""


@dataclass(eq=False)
class RoundDriver:
    context: RoundContext
    last_verdict: Verdict | None
    keyring: Keyring
    ledger: Ledger
    store: Store
    compute: Compute
    fetcher: Fetcher
    peers: Peers
    clock: Clock
    diagnostics: Diagnostics
    adversary: Adversary
    provenance: ProvenanceLog

    def __post_init__(self) -> None:
        context, self._name = self.context, self.keyring.name
        self._job = context.job_entry.id
        self._turn = HookContext(self._name, context.round)
        self._masking = Masking(context, self.keyring, self.compute, self.diagnostics)
        self._averaging = Averaging(context, self.compute, self.fetcher)
        self._wake = asyncio.Event()
        self._outcome: Outcome | None = None
        self._built: dict[ReportIds, bytes] = {}
        self._unsaved: list[SignedMessage[Message]] = []
        self._unflushed = True  # What was saved before a crash may not have been flushed.
        self._saving = asyncio.Lock()
        self.fetcher.transfers.clear()
        self.fetcher.downloads.clear()
        site = LocalMember(self._name, self.keyring.identity.signer, b"", self.fetcher.keys)
        self.state = RoundState(context, site, self.clock.now())
        for envelope in self.store.messages(self._job, context.round):
            try:
                signed = read(context.registry.domain, envelope)
                validate.check_message(context, signed)
                self.state.add(signed)
            except InvalidError as error:  # Beside the true one, it would look like a second.
                self.diagnostics.log.warning("a stored message is damaged: %s", error)
        self._recovery: Recovery | None = None
        self._worked: list[Action] = []
        parts = self.state, self.compute.hindrance, self._sign_once, self.clock, self.diagnostics
        self._training, self._testing = Turn("trainer", *parts), Turn("tester", *parts)

    async def recover(self, reached: dict[str, int], changed: Notifier) -> None:
        """Before `run`, since this site may have been in the round before it started."""

        def take(signed: SignedMessage[Message], peer: str) -> None:
            self.receive(signed, Sender(peer, asked=True))

        parts = self.context, self.state.progress, self.peers, self.clock, changed
        self._recovery = Recovery(self._name, *parts, take, reached)
        await self._recovery.wait()

    def wake(self) -> None:
        """Have the round take another step."""
        self._wake.set()

    def receive(self, signed: SignedMessage[Message], sender: Sender) -> None:
        """Raises InvalidError."""
        heeded = not self._outcome and (sender.asked or self.adversary.heeds(self._turn, signed))
        if heeded and self.state.admits(signed, sender):
            self._add(signed)

    def _add(self, signed: SignedMessage[Message]) -> None:
        self.state.add(signed)
        self._unsaved.append(signed)
        if isinstance(notice := signed.message, Absence) and notice.number == 1:
            said = "round %d: %s cannot take its turn as a %s, and is not waited for"
            self.diagnostics.log.info(said, self.context.round, signed.author, notice.duty)
        self.wake()

    async def save(self, flush: bool = False) -> None:
        """Write the state's messages to the store. With `flush`, its own outlive a power cut."""
        async with self._saving:
            batch = [] if self._outcome else self._unsaved[:]
            self._unflushed |= any(signed.author == self._name for signed in batch)
            flush &= self._unflushed
            if batch or flush:
                await self.clock.offload(self._write, batch, flush)
                del self._unsaved[: len(batch)]
                self._unflushed &= not flush

    def _write(self, batch: list[SignedMessage[Message]], flush: bool) -> None:
        self.store.save_messages(batch)
        if flush:
            self.store.flush()

    async def run(self) -> Outcome | None:
        """Return the committed round, or None if the job was cancelled first."""
        state, job_entry, registry = self.state, self.context.job_entry, self.context.registry
        tasks: dict[Action, asyncio.Task[None]] = {}
        removals = -1
        async with asyncio.TaskGroup() as owner:
            while not self._outcome:
                if job_entry.state == "cancelled" and not state.quorum_certificate("record"):
                    break
                self._wake.clear()
                if removals != registry.removals:  # Also before the first step.
                    removals = registry.removals
                    state.site.key = await self.diagnostics.retry(
                        "save a key", self.fetcher.own_key
                    )
                state.site.signer = self.keyring.identity.signer
                tick = Tick(
                    self.clock.now(),
                    self.peers.offline,
                    self.fetcher.transfers,
                    self.fetcher.downloads,
                )
                wanted = dict.fromkeys(step(state, tick))
                for action in [action for action in tasks if action not in wanted]:
                    tasks.pop(action).cancel()
                for action in wanted:
                    if action not in tasks:
                        tasks[action] = owner.create_task(self._pursue(action))
                await self.clock.wait(self._wake, tick.wake - tick.now)
            for task in tasks.values():
                task.cancel()
        return self._outcome

    async def _pursue(self, action: Action) -> None:
        doing = f"{_DOING[type(action)]} in round {self.context.round}"
        await self.diagnostics.retry(doing, partial(self._attempt, action))
        if isinstance(action, _REPEATABLE):
            self._worked.append(action)
        self.wake()

    async def _attempt(self, action: Action) -> None:
        try:
            await self._do(action)
        except (FedjuryError, OSError) as error:
            if not isinstance(error, PeerError | PermanentError):
                await self._mend()
            raise

    async def _mend(self, afresh: bool = False) -> None:
        """Fetch again whichever of the round's models is damaged or lost."""
        context, state, fetcher = self.context, self.state, self.fetcher
        job, start, submitter = context.job, context.start, context.job_entry.submitter
        files: list[tuple[bytes, int, ModelKind, int, str]] = [
            (job.model, job.model_bytes, "global", 0, submitter),
            (start.base, start.base_bytes, "global", context.round - 1, submitter),
        ]
        for signed in (state.messages[name] for name in state.inspections):
            update = signed.message
            assert isinstance(update, Update)
            if not validate.screen_update(context, signed.author, update):
                files += [
                    (update.model, update.model_bytes, "update", context.round, signed.author)
                ]
        for total in (total for total in state.sums.values() if total.model_bytes):
            files += [(total.model, total.model_bytes, "update", context.round, submitter)]
        for model, size, kind, round, source in files:
            if afresh:
                fetcher.models.distrust(model)
            if not await fetcher.is_sound(model):
                await fetcher.model(model, size, kind, round, source, may_be_gone=lambda: True)

    async def _recheck(self) -> None:
        start = self.context.start
        if self.last_verdict and (last := self.store.outcome(self._job, start.round - 1)):
            verdict = results.Judgement(start.standing, self.last_verdict).id
            named = last.record.model, last.record.verdict, last.record.seed
            if (start.base, verdict, start.seed) != named:
                raise PermanentError(
                    f"what it has stored of round {last.round} is damaged; restore its home"
                )
        await self._mend(afresh=True)
        for action in dict.fromkeys(self._worked):
            await self._do(action)

    async def _do(self, action: Action) -> None:
        match action:
            case actions.Sign(message):
                self._sign_once(message)
            case actions.Send(peer, signed):
                await self._send(peer, signed)
            case actions.FetchMessages():
                await self._fetch_messages(action)
            case actions.FetchKey(fingerprint, source):
                await self.fetcher.key(fingerprint, source)
            case actions.TrainUpdate():
                with self._training.attempt():
                    await self._train()
            case actions.EnterProvenance(update, commitments):
                await self.save()
                self.provenance.add(self.context.round, update.message, commitments)
            case actions.RevealUpdate(update):
                await self._hold(update.model, "update")
                await self._check_own(update)
            case actions.InspectUpdate(signed):
                await self._inspect(signed)
            case actions.UnmaskSum(dealt):
                self._sign_once(self._masking.unmask(dealt))
            case actions.OpenSum(group):
                found = await self._masking.open(action)
                await self._hold(found.model, "update")
                self.state.sums[group] = found
            case actions.RunTests(assignment):
                with self._testing.attempt():
                    await self._test(assignment)
            case actions.JudgeReports(reports):
                await self._judge(reports)
            case actions.AveragePanel() | actions.MergeSlices():
                self.state.slices[action.work] = await self._averaging.share(action)
            case actions.BuildModel():
                await self._build(action)
            case actions.Submit(settle):
                await self._submit(settle)
            case actions.Recheck(member):
                await self._recheck()
                self.state.rechecked.add(member)
            case actions.Accuse(member, reason, proof):
                fault = Fault(self.context.round, member, reason, tuple(x.envelope for x in proof))
                await self.clock.offload(self.store.save_fault, self._job, fault)
                self.diagnostics.log.warning("round %d: %s: %s", fault.round, member, reason)
            case actions.Finish():
                await self._finish(action)

    def _sign(self, message: Message) -> SignedMessage[Message]:
        domain, signer = self.context.registry.domain, self.state.site.signer
        return sign(domain, signer, self._name, self._job, self.context.round, message)

    def _sign_once(self, message: Message) -> None:
        """A second message in one slot would be proof against this site."""
        if self.state.in_slot(self._name, *slot(message)) is None:
            self._add(self._sign(message))

    async def _send(self, peer: str, signed: SignedMessage[Message]) -> None:
        await self.save(flush=True)
        if signed.author == self._name:
            if delay := self.adversary.delay(self._turn, peer, signed.message):
                await self.clock.sleep(delay)
            if self._recovery and await self._recovery.contradicts(peer, signed):
                return
            message = self.adversary.message(self._turn, peer, signed.message)
            signed = signed if message is signed.message else self._sign(message)
        peers, sent_on = self.peers, 0
        # Again on each new link: a peer's acknowledgement does not outlive a power cut.
        while True:
            while not (peers.is_linked(peer) and peers.links_made[peer] > sent_on):
                await peers.changed.next.wait()
            sent_on = peers.links_made[peer]
            await peers.ask(peer, Deliver(signed.envelope))

    async def _fetch_messages(self, fetch: actions.FetchMessages) -> None:
        held, source = self.state.messages, fetch.source
        wanted = [name for name in fetch.names if name not in held]
        check = partial(validate.check_message, self.context)
        async for signed in self.fetcher.messages(wanted, source, check):
            self.receive(signed, Sender(source, asked=True, settled=fetch.settled))
        if missing := sum(name not in held for name in fetch.names):
            raise PeerError(f"no member that is online has {missing} of those that {source} names")

    def _size(self, model: bytes) -> int:
        return self.compute.models.path(model).stat().st_size

    def _salt(self, *purpose: object) -> bytes:
        """Secret until this site shows it."""
        return digest("salt", self.keyring.identity.sealing, self.context.id, *purpose)

    async def _train(self) -> None:
        context, job, base = self.context, self.context.job, self.context.start.base
        counts = self.store.item(self._job, "class counts", tuple[int, ...]) or ()
        request = Train(
            self._job,
            job.workload,
            context.round,
            base,
            job.seed,
            counts,
            context.update_cost,
            job.rounds,
            len(job.members("trainer")),
        )
        trained = await self.compute.ask(request, Trained)
        size = self._size(trained.model)
        await self._hold(trained.model, "draft")
        update = Update(
            base,
            trained.model,
            size,
            trained.examples,
            trained.data,
            trained.epochs,
            self._salt(),
            context.update_cost,
        )
        if context.groups:
            update = await self._masking.mask(update)
            await self._hold(update.model, "update")
        self._sign_once(self.adversary.announcement(self._turn, update))

    async def _check_own(self, update: Update) -> None:
        """Perhaps no other site has it, and to train again would be a second release."""
        if not await self.fetcher.is_sound(update.model):
            self._training.give_up()

    async def _hold(self, model: bytes, kind: ModelKind) -> None:
        await self.fetcher.hold(model, kind, self.context.round)

    async def _inspect(self, signed: SignedMessage[Message]) -> None:
        update = signed.message
        assert isinstance(update, Update)
        if not (found := validate.screen_update(self.context, signed.author, update)):
            if signed.author == self._name:
                await self._check_own(update)
            round = self.context.round
            await self.fetcher.model(
                update.model, update.model_bytes, "update", round, signed.author
            )
            if self._size(update.model) != update.model_bytes:
                # Only a site that had the file already can get here; others could not fetch it.
                raise PeerError(f"{signed.author} announced its update with a false size")
            found = Inspection()  # Of a masked update, only its group's sum can be inspected.
            if not self.context.groups:
                found = await self.compute.inspect(self.context.start.base, update.model)
        self.state.inspections[signed.id] = found

    async def _test(self, assignment: Assignment) -> None:
        context, workload = self.context, self.context.job.workload
        planned = results.tasks(context, assignment, self.state.messages)
        tasks = tasks_of(self._name, planned)
        models = results.candidate_models(context, assignment, self.state.messages)
        named = {name for task in tasks for name in task.weights}
        request = Evaluate(
            self._job,
            workload,
            context.round,
            context.start.base,
            {name: model for name, model in models.items() if name in named},
            tasks,
            context.last,
            context.report_costs,
            self.last_verdict.class_counts.get(self._name, ()) if self.last_verdict else (),
        )
        evaluated = await self.compute.ask(request, Evaluated)
        if tallies := evaluated.tallies:
            testing = ReportContext(tasks, workload.metrics, self.last_verdict, planned)
            tallies = self.adversary.report(self._turn, testing, tallies)
        salt = self._salt(assignment.id)
        self._sign_once(Report(assignment.id, tallies, salt, costs=context.report_costs))

    async def _judge(self, reports: ReportIds) -> None:
        state = self.state
        assert state.close
        try:
            state.judgements[reports] = await self.compute.judge(
                self.context, state.close, dict(reports), dict(state.messages)
            )
        except InvalidError as error:  # A witness judges only valid reports, so the ledger's.
            raise PermanentError(f"{error}; cancel the job and run `fedjury audit`") from None

    async def _build(self, build: actions.BuildModel) -> None:
        context, state, reports = self.context, self.state, build.reports
        assert state.close
        judgement = state.judgements[reports]
        model = self._built[reports] = await self._averaging.model(build)
        record = results.record(
            context, state.close, dict(reports), state.messages, judgement, model, self._size(model)
        )
        state.records[reports] = self.adversary.record(self._turn, record)

    async def _submit(self, settle: Settle) -> None:
        await self.save()
        try:
            await self.ledger.send(settle)
        except RefusedError as error:
            # Most often another aggregator was first, and this node is about to hear of it.
            raise PeerError(str(error)) from None

    async def _finish(self, finish: actions.Finish) -> None:
        state, record = self.state, finish.record
        certificate = state.quorum_certificate("record")
        assert certificate
        reports = as_report_ids(record.reports)
        if self._built.get(reports, record.model) != record.model:
            await self._recheck()
        if self._built.get(reports, record.model) != record.model:
            raise PermanentError(
                "the committed model is not the one that the updates give here; "
                "cancel the job and run `fedjury audit`"
            )
        round, aggregator = self.context.round, certificate.entry.author
        assert state.close
        offers = results.offers(self.context, state.close.assignment, state.messages)
        await fetch_round(self.fetcher, round, record, aggregator, offers)
        await self.save()
        outcome = Outcome(record, finish.judgement.verdict, finish.next_start)
        kept = set(finish.evidence)
        if update := state.own_update():
            kept.add(update.id)
            await self._hold(update.message.model, "update")
            self.provenance.add(round, update.message)
        async with self._saving:
            spent = state.messages.keys() - kept
            await self.clock.offload(self.store.save_outcome, self._job, outcome, spent)
            self._outcome = outcome
