"""A round from its close to its record: reveal, judge, rebuild the model and witness it."""

from collections.abc import Iterator, Mapping

from fedjury.protocol.errors import InvalidError
from fedjury.protocol.messages import Message, Proposal, Record, Report, SignedMessage
from fedjury.protocol.round.actions import Action, BuildModel, JudgeReports, Reports
from fedjury.protocol.round.phase import Phase
from fedjury.protocol.round.state import RoundState, Step
from fedjury.protocol.round.timeouts import Tick


def as_reports(messages: Mapping[str, bytes]) -> Reports:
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
            if state.commitments[signed.id] == state.promises.get(tester)
        }

    def wants(self) -> Iterator[Action]:
        if report := self._revealed.get(self.state.site.name):
            yield from self.state.send(report, self.context.job_entry.witnesses)
        self.tell("judging", self._queue)
        if self.is_witness:
            yield from self._witness()

    def _witness(self) -> Iterator[Action]:
        state = self.state
        proposed = yield from self._records()
        wait = state.wait("reports", self.tick.now)
        expected = state.present(state.promises)
        wait.review(self.tick, expected, self._revealed, 0, self.timeouts.for_reveal)
        if wait.settled_at is None:
            self.tell("revealing", self._queue, wait.missing)
            return
        sound = {t: signed for t, signed in self._revealed.items() if self._is_sound(signed)}
        own = yield from self._rebuild(as_reports({t: signed.id for t, signed in sound.items()}))
        if own is None and "built" not in state.waits:
            self.tell("judging", self._queue, [state.site.name])
            return
        # An aggregator's time runs from when this node, doing the same work, had finished.
        recorders = self.eligible(self._queue, state.wait("built", self.tick.now).began)
        self.tell("recording", recorders[-1:])
        if own and state.site.name in recorders:
            yield from self.propose(own)
        for proposal, record in proposed.items():
            if proposal.author in recorders:
                omitted = self.omitted(wait, record.reports) & sound.keys()
                yield from self._check(
                    proposal, record, [sound[tester] for tester in sorted(omitted)]
                )
        yield from self.submit()

    def _is_sound(self, signed: SignedMessage[Report]) -> bool:
        soundness = self.state.soundness
        if signed.id not in soundness:
            soundness[signed.id] = self.context.is_sound(signed.message, self.state.task_count)
        return soundness[signed.id]

    def _records(self) -> Step[dict[SignedMessage[Proposal], Record]]:
        """The proposed records that name only true reports."""
        state, records = self.state, {}
        for proposal in self.latest_proposals():
            author = proposal.author
            try:
                record = yield from state.open(author, "record", Record, proposal.message.sealed)
                if record and (yield from state.gather(record.reports.values(), author)):
                    for tester, name in record.reports.items():
                        report = self._revealed.get(tester)
                        if not (report and report.id == name and self._is_sound(report)):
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
            rebuilt = yield from self._rebuild(as_reports(record.reports))
            if rebuilt is None:
                return
            if rebuilt != record:
                what = "model" if rebuilt.model != record.model else "record"
                self.state.accuse(f"it proposed a {what} that the evidence does not give", proposal)
                return
        yield from self.answer(proposal, omitted)

    def _rebuild(self, reports: Reports) -> Step[Record | None]:
        if reports not in self.state.judgements:
            yield JudgeReports(reports)
        elif reports not in self.state.records:
            yield BuildModel(reports)
        return self.state.records.get(reports)
