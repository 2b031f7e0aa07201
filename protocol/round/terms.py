"""What is fixed when a round opens, and the pure steps from its letters to its record.

Witnesses, members that only follow, and auditors all reach a round's result through this module.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from fedjury.protocol.codec import Digest, Value, digest
from fedjury.protocol.errors import InvalidError
from fedjury.protocol.evidence import Candidate, Evidence, Standing, Task, Verdict
from fedjury.protocol.job import Job
from fedjury.protocol.messages import (
    AUTHOR_ROLE,
    Assignment,
    Close,
    Commitment,
    Letter,
    M,
    Message,
    Record,
    Report,
    Source,
    Update,
    commitment_to,
)
from fedjury.protocol.registry import Listing, Registry
from fedjury.protocol.rules import Judge, Planner, Recruiter, resolve

Letters = Mapping[bytes, Letter[Message]]


class Opening(Value, frozen=True):
    """What a round inherits from the one before."""

    round: int
    base: Digest
    base_bytes: int
    standing: Standing
    absent: tuple[str, ...] = ()
    """Members whom the last round waited for in vain."""
    best_loss: float | None = None
    stale_rounds: int = 0

    @classmethod
    def first(cls, job: Job) -> "Opening":
        return cls(1, job.model, job.model_bytes, Standing())


@dataclass(frozen=True)
class Judgement:
    standing: Standing
    verdict: Verdict
    parts: tuple[tuple[bytes, int], ...]
    """The updates to average and their weights, in member order."""

    @property
    def id(self) -> bytes:
        return digest("verdict", self.verdict, self.standing)


class Terms:
    def __init__(self, registry: Registry, listing: Listing, job: Job, opening: Opening) -> None:
        self.registry = registry
        self.listing = listing
        self.job = job
        self.opening = opening
        self.round = opening.round
        self.seed = digest("round", listing.id, opening.round)
        self.opened_at = listing.opened_at(opening.round)
        self.last = opening.round > job.rounds or 0 < job.patience <= opening.stale_rounds
        """Whether this is the test-only round that ends the job."""
        self.trainers = () if self.last else job.members("trainer")
        aggregators = job.members("aggregator")
        turn = (opening.round - 1) % len(aggregators)
        self.leaders = aggregators[turn:] + aggregators[:turn]
        """The aggregator for each attempt."""

    @cached_property
    def testers(self) -> tuple[str, ...]:
        members = self.registry.members
        pool = [m for m in self.job.members("tester") if members[m].present_at(self.opened_at)]
        if not (self.job.testing and pool):
            return ()
        recruiter: Recruiter = resolve("recruit", self.job.rules.recruit)
        return recruiter.recruit(self.opening.standing, pool, self.round, self.seed)

    def check(self, letter: Letter[Message]) -> None:
        """Raise InvalidError unless the author signed it, for this round, in a role it has."""
        if (letter.envelope.job, letter.envelope.round) != (self.listing.id, self.round):
            raise InvalidError("the message belongs to another job or round")
        role = AUTHOR_ROLE[type(letter.message)]
        if role not in self.listing.roles.get(letter.author, ()):
            raise InvalidError(f"{letter.author} does not have the {role} role in this job")
        author = self.registry.members[letter.author]
        if not author.present_at(self.opened_at):
            raise InvalidError(f"{letter.author} has been removed")
        if not author.signs_with(letter.signer, self.opened_at):
            raise InvalidError(f"the message is not signed by {letter.author}")

    def refusal(self, update: Update) -> str:
        """Why an update is refused before its model is even fetched; empty if it is not."""
        if update.base != self.opening.base:
            return "it was not trained from the last committed model"
        if update.examples == 0:
            return "it was trained on no examples"
        if update.model_bytes > 2 * self.job.model_bytes + 2**20:
            return f"at {update.model_bytes} bytes it is far larger than the job's model"
        return ""

    def updates(self, assignment: Assignment, letters: Letters) -> dict[str, Update]:
        """The assigned updates, by trainer. Raises InvalidError."""
        updates = {
            o.trainer: named(letters, o.letter, o.trainer, Update) for o in assignment.offers
        }
        if [o.trainer for o in assignment.offers] != [t for t in self.trainers if t in updates]:
            raise InvalidError("the updates are not one for each trainer, in member order")
        return updates

    def candidates(self, assignment: Assignment, letters: Letters) -> tuple[Candidate, ...]:
        updates = self.updates(assignment, letters)
        return tuple(
            Candidate(offer.trainer, updates[offer.trainer].examples, offer.inspection.step)
            for offer in assignment.offers
            if not offer.inspection.refusal
        )

    def tasks(self, assignment: Assignment, letters: Letters) -> tuple[Task, ...]:
        if not self.job.testing:
            return ()
        planner: Planner = resolve("plan", self.job.rules.plan)
        candidates = self.candidates(assignment, letters)
        return planner.plan(self.opening.standing, candidates, self.job.roster, self.seed)

    def promises(self, close: Close, letters: Letters) -> dict[str, bytes]:
        """What each tester that did not abstain has committed to. Raises InvalidError."""
        if not close.commitments.keys() <= set(self.testers):
            raise InvalidError("it names a tester who was not recruited")
        assignment = close.assignment.id
        promises = {}
        for tester in (t for t in self.testers if t in close.commitments):
            commitment = named(letters, close.commitments[tester], tester, Commitment)
            if commitment.assignment != assignment:
                raise InvalidError(f"{tester}'s commitment is to other tasks")
            if commitment.report is not None:
                promises[tester] = commitment.report
        return promises

    def is_sound(self, report: Report, tasks: int) -> bool:
        """Whether a report has a tally for each task, within the workload's bounds."""
        ceilings = [metric.ceiling for metric in self.job.workload.metrics]
        return len(report.tallies) == tasks and all(
            len(tally.sums) == len(ceilings)
            and all(s <= c * tally.examples for s, c in zip(tally.sums, ceilings, strict=True))
            for tally in report.tallies
        )

    def evidence(self, close: Close, reports: Mapping[str, bytes], letters: Letters) -> Evidence:
        """Gather what the judge weighs. Raises InvalidError."""
        tasks = self.tasks(close.assignment, letters)
        promises = self.promises(close, letters)
        revealed, data = {}, {}
        for tester, name in reports.items():
            report = named(letters, name, tester, Report)
            if promises.get(tester) != commitment_to(letters[name]):
                raise InvalidError(f"{tester}'s report is not the one that it committed to")
            if not self.is_sound(report, len(tasks)):
                raise InvalidError(f"{tester}'s report is out of bounds")
            revealed[tester], data[tester] = report.tallies, report.data
        offers, workload = close.assignment.offers, self.job.workload
        retested = self.job.rules.average.name == "mean" and not workload.settings.get("local")
        return Evidence(
            round=self.round,
            seed=self.seed,
            roster=self.job.roster,
            metrics=workload.metrics,
            classes=len(workload.classes),
            cross_entropy=workload.name == "classifier" and not workload.settings.get("balance"),
            data=data if retested and not self.last else {},
            candidates=self.candidates(close.assignment, letters),
            refused={o.trainer: o.inspection.refusal for o in offers if o.inspection.refusal},
            tasks=tasks,
            reports={tester: revealed[tester] for tester in promises if tester in revealed},
            withheld=tuple(tester for tester in promises if tester not in revealed),
        )

    def judge(self, close: Close, reports: Mapping[str, bytes], letters: Letters) -> Judgement:
        """Raises InvalidError."""
        evidence = self.evidence(close, reports, letters)
        judge: Judge = resolve("judge", self.job.rules.judge)
        standing, verdict = judge.judge(self.opening.standing, evidence)
        updates = self.updates(close.assignment, letters)
        parts = tuple(
            (updates[candidate.trainer].model, verdict.weights[candidate.trainer])
            for candidate in evidence.candidates
            if verdict.weights.get(candidate.trainer)
        )
        return Judgement(standing, verdict, parts)

    def record(
        self,
        close: Close,
        reports: Mapping[str, bytes],
        letters: Letters,
        judgement: Judgement,
        model: bytes,
        model_bytes: int,
    ) -> Record:
        sources = {
            trainer: Source(update.model, update.data, judgement.verdict.weights.get(trainer, 0))
            for trainer, update in self.updates(close.assignment, letters).items()
        }
        # Those who signed the close have inspected every update, so they hold it.
        signers = self.listing.settlements[self.round, "close"].signers
        order = sorted(signers, key=lambda witness: digest("keep", self.seed, witness))
        copies = (len(self.listing.witnesses) - 1) // 3 + 1
        keepers = tuple(order[: copies + 1])
        return Record(model, model_bytes, sources, dict(reports), judgement.id, keepers, copies)

    def following(self, close: Close, record: Record, judgement: Judgement) -> Opening:
        absent = {trainer for trainer in self.trainers if trainer not in record.sources}
        absent |= {tester for tester in self.testers if tester not in close.commitments}
        best, stale = self.opening.best_loss, self.opening.stale_rounds
        if loss := judgement.verdict.quality.get("loss"):
            best, stale = (
                (loss.value, 0) if best is None or loss.value < best else (best, stale + 1)
            )
        return Opening(
            self.round + 1,
            record.model,
            record.model_bytes,
            judgement.standing,
            tuple(sorted(absent)),
            best,
            stale,
        )


def named(letters: Letters, name: bytes, author: str, kind: type[M]) -> M:
    """The message that a close or a record names. Raises InvalidError if it is something else."""
    letter = letters[name]
    if letter.author != author or not isinstance(letter.message, kind):
        raise InvalidError(f"what it names as {author}'s {kind.__name__.lower()} is not")
    return letter.message
