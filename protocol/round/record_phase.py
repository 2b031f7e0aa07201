"""A round from its close to its record: reveal, judge, rebuild the model and witness it."""

from collections.abc import Iterator, Mapping

from fedjury.protocol.errors import InvalidError
from fedjury.protocol.messages import Message, Proposal, Record, Report, SignedMessage
from fedjury.protocol.round import building, validate
from fedjury.protocol.round.actions import Action, JudgeReports, ReportIds
from fedjury.protocol.round.phase import Phase
from fedjury.protocol.round.state import Pending, RoundState
from fedjury.protocol.round.timeouts import Tick


def as_report_ids(messages: Mapping[str, bytes]) -> ReportIds:
    return tuple(sorted(messages.items()))


class RecordPhase(Phase):
    stage = "record"

    def __init__(self, state: RoundState, tick: Tick, closer: str) -> None:
        super().__init__(state, tick)
        self._queue = self.queue_from(closer)
        self._revealed = {
            tester: signed
            for tester, messages in state.all(Report).items()
            for signed in messages
            if state.hashes[signed.id] == state.committed.get(tester)
        }

    def actions(self) -> Iterator[Action]:
        if report := self._revealed.get(self.state.site.name):
            yield from self.state.send(report, self.context.job_entry.witnesses)
        self.show_progress("judging", self._queue)
        if self.is_witness:
            yield from self._witness()

    def _witness(self) -> Iterator[Action]:
        state = self.state
        proposed = yield from self._records()
        wait = state.wait("reports", self.tick.now)
        expected = state.present(state.committed)
        wait.review(self.tick, expected, self._revealed, 0, self.timeouts.for_reveal)
        if wait.ended_at is None:
            self.show_progress("revealing", self._queue, wait.missing)
            return
        valid = {t: signed for t, signed in self._revealed.items() if self._is_valid(signed)}
        own = yield from self._rebuild(as_report_ids({t: signed.id for t, signed in valid.items()}))
        if own is None and "built" not in state.waits:
            self.show_progress("judging", self._queue, [state.site.name])
            return
        # An aggregator's time runs from when this node, doing the same work, had finished.
        recorders = self.eligible(self._queue, state.wait("built", self.tick.now).began)
        self.show_progress("recording", recorders[-1:])
        if own and state.site.name in recorders:
            yield from self.propose(own)
        for proposal, record in proposed.items():
            if proposal.author in recorders:
                omitted = self.omitted(wait, record.reports) & valid.keys()
                yield from self._check(
                    proposal, record, [valid[tester] for tester in sorted(omitted)]
                )
        yield from self.submit()

    def _is_valid(self, signed: SignedMessage[Message]) -> bool:
        state = self.state
        if signed.id not in state.valid_reports:
            committed = state.committed.get(signed.author)
            try:
                validate.check_report(self.context, signed, committed, state.tasks)
                state.valid_reports[signed.id] = True
            except InvalidError:
                state.valid_reports[signed.id] = False
        return state.valid_reports[signed.id]

    def _records(self) -> Pending[dict[SignedMessage[Proposal], Record]]:
        """The proposed records that name only valid reports."""
        state, records = self.state, {}
        for proposal in self.latest_proposals():
            author = proposal.author
            try:
                record = yield from state.unseal(author, "record", Record, proposal.message.sealed)
                if record and (yield from state.fetch_messages(record.reports.values(), author)):
                    validate.check_authors(record.reports, state.messages, Report)
                    for tester, name in record.reports.items():
                        if not self._is_valid(state.messages[name]):
                            raise InvalidError(f"it names a report that {tester} did not reveal")
                    records[proposal] = record
            except InvalidError as error:
                state.accuse(f"its record is false: {error}", proposal)
        return records

    def _check(
        self,
        proposal: SignedMessage[Proposal],
        record: Record,
        omitted: list[SignedMessage[Message]],
    ) -> Iterator[Action]:
        if not omitted:
            rebuilt = yield from self._rebuild(as_report_ids(record.reports))
            if rebuilt is None:
                return
            for what, detail in validate.record_faults(record, rebuilt):
                reason = f"it proposed a {what} that the evidence does not give: {detail}"
                yield from self.state.dispute(reason, proposal)
                return
        yield from self.answer(proposal, omitted)

    def _rebuild(self, reports: ReportIds) -> Pending[Record | None]:
        if reports not in self.state.judgements:
            yield JudgeReports(reports)
            return None
        return (yield from building.build(self.state, self.tick, reports))
