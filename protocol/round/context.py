"""What is fixed when a round opens, and the pure steps from its messages to its record.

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
    M,
    Message,
    Record,
    Report,
    SignedMessage,
    Source,
    Update,
    commitment_to,
)
from fedjury.protocol.registry import JobEntry, Registry
from fedjury.protocol.rules import Judge, Planner, Recruiter, resolve

Messages = Mapping[bytes, SignedMessage[Message]]


class RoundStart(Value, frozen=True):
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
    def first(cls, job: Job) -> "RoundStart":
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


class RoundContext:
    def __init__(
        self, registry: Registry, job_entry: JobEntry, job: Job, start: RoundStart
    ) -> None:
        self.registry = registry
        self.job_entry = job_entry
        self.job = job
        self.start = start
        self.round = start.round
        self.seed = digest("round", job_entry.id, start.round)
        self.opened_at = job_entry.opened_at(start.round)
        self.last = start.round > job.rounds or 0 < job.patience <= start.stale_rounds
        """Whether this is the test-only round that ends the job."""
        self.trainers = () if self.last else job.members("trainer")
        aggregators = job.members("aggregator")
        turn = (start.round - 1) % len(aggregators)
        self.leaders = aggregators[turn:] + aggregators[:turn]
        """The aggregator for each attempt."""

    @cached_property
    def testers(self) -> tuple[str, ...]:
        members = self.registry.members
        pool = [m for m in self.job.members("tester") if members[m].present_at(self.opened_at)]
        if not (self.job.testing and pool):
            return ()
        recruiter: Recruiter = resolve("recruit", self.job.rules.recruit)
        return recruiter.recruit(self.start.standing, pool, self.round, self.seed)

    def check(self, signed: SignedMessage[Message]) -> None:
        """Raise InvalidError unless the author signed it, for this round, in a role it has."""
        if (signed.envelope.job, signed.envelope.round) != (self.job_entry.id, self.round):
            raise InvalidError("the message belongs to another job or round")
        role = AUTHOR_ROLE[type(signed.message)]
        if role not in self.job_entry.roles.get(signed.author, ()):
            raise InvalidError(f"{signed.author} does not have the {role} role in this job")
        author = self.registry.members[signed.author]
        if not author.present_at(self.opened_at):
            raise InvalidError(f"{signed.author} has been removed")
        if not author.signs_with(signed.signer, self.opened_at):
            raise InvalidError(f"the message is not signed by {signed.author}")

    def refusal(self, update: Update) -> str:
        """Why an update is refused before its model is even fetched; empty if it is not."""
        if update.base != self.start.base:
            return "it was not trained from the last committed model"
        if update.examples == 0:
            return "it was trained on no examples"
        if update.model_bytes > 2 * self.job.model_bytes + 2**20:
            return f"at {update.model_bytes} bytes it is far larger than the job's model"
        return ""

    def updates(self, assignment: Assignment, messages: Messages) -> dict[str, Update]:
        """The assigned updates, by trainer. Raises InvalidError."""
        updates = {
            o.trainer: named(messages, o.message_id, o.trainer, Update) for o in assignment.offers
        }
        if [o.trainer for o in assignment.offers] != [t for t in self.trainers if t in updates]:
            raise InvalidError("the updates are not one for each trainer, in member order")
        return updates

    def candidates(self, assignment: Assignment, messages: Messages) -> tuple[Candidate, ...]:
        updates = self.updates(assignment, messages)
        return tuple(
            Candidate(offer.trainer, updates[offer.trainer].examples, offer.inspection.step)
            for offer in assignment.offers
            if not offer.inspection.refusal
        )

    def tasks(self, assignment: Assignment, messages: Messages) -> tuple[Task, ...]:
        if not self.job.testing:
            return ()
        planner: Planner = resolve("plan", self.job.rules.plan)
        candidates = self.candidates(assignment, messages)
        return planner.plan(self.start.standing, candidates, self.job.roster, self.seed)

    def promises(self, close: Close, messages: Messages) -> dict[str, bytes]:
        """What each tester that did not abstain has committed to. Raises InvalidError."""
        if not close.commitments.keys() <= set(self.testers):
            raise InvalidError("it names a tester who was not recruited")
        assignment = close.assignment.id
        promises = {}
        for tester in (t for t in self.testers if t in close.commitments):
            commitment = named(messages, close.commitments[tester], tester, Commitment)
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

    def evidence(self, close: Close, reports: Mapping[str, bytes], messages: Messages) -> Evidence:
        """Gather what the judge weighs. Raises InvalidError."""
        tasks = self.tasks(close.assignment, messages)
        promises = self.promises(close, messages)
        revealed, data = {}, {}
        for tester, name in reports.items():
            report = named(messages, name, tester, Report)
            if promises.get(tester) != commitment_to(messages[name]):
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
            candidates=self.candidates(close.assignment, messages),
            refused={o.trainer: o.inspection.refusal for o in offers if o.inspection.refusal},
            tasks=tasks,
            reports={tester: revealed[tester] for tester in promises if tester in revealed},
            withheld=tuple(tester for tester in promises if tester not in revealed),
        )

    def judge(self, close: Close, reports: Mapping[str, bytes], messages: Messages) -> Judgement:
        """Raises InvalidError."""
        evidence = self.evidence(close, reports, messages)
        judge: Judge = resolve("judge", self.job.rules.judge)
        standing, verdict = judge.judge(self.start.standing, evidence)
        updates = self.updates(close.assignment, messages)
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
        messages: Messages,
        judgement: Judgement,
        model: bytes,
        model_bytes: int,
    ) -> Record:
        sources = {
            trainer: Source(update.model, update.data, judgement.verdict.weights.get(trainer, 0))
            for trainer, update in self.updates(close.assignment, messages).items()
        }
        # Those who signed the close have inspected every update, so they hold it.
        signers = self.job_entry.quorum_certificates[self.round, "close"].signers
        order = sorted(signers, key=lambda witness: digest("keep", self.seed, witness))
        copies = (len(self.job_entry.witnesses) - 1) // 3 + 1
        keepers = tuple(order[: copies + 1])
        return Record(model, model_bytes, sources, dict(reports), judgement.id, keepers, copies)

    def following(self, close: Close, record: Record, judgement: Judgement) -> RoundStart:
        absent = {trainer for trainer in self.trainers if trainer not in record.sources}
        absent |= {tester for tester in self.testers if tester not in close.commitments}
        best, stale = self.start.best_loss, self.start.stale_rounds
        if loss := judgement.verdict.quality.get("loss"):
            best, stale = (
                (loss.value, 0) if best is None or loss.value < best else (best, stale + 1)
            )
        return RoundStart(
            self.round + 1,
            record.model,
            record.model_bytes,
            judgement.standing,
            tuple(sorted(absent)),
            best,
            stale,
        )


def named(messages: Messages, name: bytes, author: str, kind: type[M]) -> M:
    """The message that a close or a record names. Raises InvalidError if it is something else."""
    signed = messages[name]
    if signed.author != author or not isinstance(signed.message, kind):
        raise InvalidError(f"what it names as {author}'s {kind.__name__.lower()} is not")
    return signed.message
