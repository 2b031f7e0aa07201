"""A round from its close to its record: reveal, judge, rebuild the model and witness it."""

from collections.abc import Iterator, Mapping

from fedjury.protocol.errors import InvalidError
from fedjury.protocol.messages import Letter, Message, Proposal, Record, Report
from fedjury.protocol.round.actions import Action, BuildModel, JudgeReports, Reports
from fedjury.protocol.round.board import Board, Step
from fedjury.protocol.round.patience import Moment
from fedjury.protocol.round.settling import Settling


def as_reports(letters: Mapping[str, bytes]) -> Reports:
    return tuple(sorted(letters.items()))


class Recording(Settling):
    stage = "record"

    def __init__(self, board: Board, moment: Moment, closer: str) -> None:
        super().__init__(board, moment)
        self._queue = self.queue_from(closer)
        self._revealed = {
            tester: letter
            for tester, letters in board.all(Report).items()
            for letter in letters
            if board.commitments[letter.id] == board.promises.get(tester)
        }

    def wants(self) -> Iterator[Action]:
        if report := self._revealed.get(self.board.site.name):
            yield from self.board.send(report, self.terms.listing.witnesses)
        self.tell("judging", self._queue)
        if self.is_witness:
            yield from self._witness()

    def _witness(self) -> Iterator[Action]:
        board = self.board
        proposed = yield from self._records()
        wait = board.wait("reports", self.moment.now)
        expected = board.present(board.promises)
        wait.review(self.moment, expected, self._revealed, 0, self.patience.for_reveal)
        if wait.settled_at is None:
            self.tell("revealing", self._queue, wait.missing)
            return
        sound = {t: letter for t, letter in self._revealed.items() if self._is_sound(letter)}
        own = yield from self._rebuild(as_reports({t: letter.id for t, letter in sound.items()}))
        if own is None and "built" not in board.waits:
            self.tell("judging", self._queue, [board.site.name])
            return
        # An aggregator's time runs from when this node, doing the same work, had finished.
        recorders = self.eligible(self._queue, board.wait("built", self.moment.now).began)
        self.tell("recording", recorders[-1:])
        if own and board.site.name in recorders:
            yield from self.propose(own)
        for proposal, record in proposed.items():
            if proposal.author in recorders:
                omitted = self.omitted(wait, record.reports) & sound.keys()
                yield from self._check(
                    proposal, record, [sound[tester] for tester in sorted(omitted)]
                )
        yield from self.submit()

    def _is_sound(self, letter: Letter[Report]) -> bool:
        soundness = self.board.soundness
        if letter.id not in soundness:
            soundness[letter.id] = self.terms.is_sound(letter.message, self.board.task_count)
        return soundness[letter.id]

    def _records(self) -> Step[dict[Letter[Proposal], Record]]:
        """The proposed records that name only true reports."""
        board, records = self.board, {}
        for proposal in self.latest_proposals():
            author = proposal.author
            try:
                record = yield from board.open(author, "record", Record, proposal.message.sealed)
                if record and (yield from board.gather(record.reports.values(), author)):
                    for tester, name in record.reports.items():
                        report = self._revealed.get(tester)
                        if not (report and report.id == name and self._is_sound(report)):
                            raise InvalidError(f"it names a report that {tester} did not reveal")
                    records[proposal] = record
            except InvalidError as error:
                board.accuse(f"its record is false: {error}", proposal)
        return records

    def _check(
        self, proposal: Letter[Proposal], record: Record, omitted: list[Letter[Message]]
    ) -> Iterator[Action]:
        if not omitted:
            rebuilt = yield from self._rebuild(as_reports(record.reports))
            if rebuilt is None:
                return
            if rebuilt != record:
                what = "model" if rebuilt.model != record.model else "record"
                self.board.accuse(f"it proposed a {what} that the evidence does not give", proposal)
                return
        yield from self.answer(proposal, omitted)

    def _rebuild(self, reports: Reports) -> Step[Record | None]:
        if reports not in self.board.judgements:
            yield JudgeReports(reports)
        elif reports not in self.board.records:
            yield BuildModel(reports)
        return self.board.records.get(reports)
