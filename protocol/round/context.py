"""What is fixed when a round opens, and what follows from its cut-off and an assignment."""

from collections.abc import Sequence

from fedjury.protocol.codec import Digest, Value, digest
from fedjury.protocol.evidence import Standing
from fedjury.protocol.job import Job
from fedjury.protocol.messages import Assignment
from fedjury.protocol.panels import Panels, draw_panels
from fedjury.protocol.privacy.budget import Budget
from fedjury.protocol.privacy.secure_sum import update_groups
from fedjury.protocol.registry import JobEntry, Registry
from fedjury.protocol.round.cutoff import Cutoff, find_cutoff
from fedjury.protocol.rules import Recruiter, resolve


class RoundStart(Value, frozen=True):
    """What a round inherits from the one before."""

    round: int
    base: Digest
    """The last committed model, which this round trains from."""
    base_bytes: int
    standing: Standing
    absent: tuple[str, ...] = ()
    """Members whom the last round waited for in vain."""
    best_loss: float | None = None
    """Only jobs from version 0.1.0 have this."""
    stale_rounds: int = 0
    """Since the testers' losses last reached new lows; for early stopping."""
    seed: bytes = b""
    """Of the last round's draws."""
    best_losses: dict[str, float] = {}
    """By tester."""

    @classmethod
    def first(cls, job: Job) -> "RoundStart":
        return cls(1, job.model, job.model_bytes, Standing())


class RoundContext:
    def __init__(
        self, registry: Registry, job_entry: JobEntry, job: Job, start: RoundStart
    ) -> None:
        self.registry = registry
        self.job_entry = job_entry
        self.job = job
        self.start = start
        self.round = start.round
        self.id = digest("round", job_entry.id, start.round)
        self.opened_at = job_entry.opened_at(start.round)
        self.last = start.round > job.rounds or 0 < job.patience <= start.stale_rounds
        """Whether this is the test-only round that ends the job."""
        budget = Budget.of(job)
        self.update_cost = budget.update
        self.report_costs = budget.report(start.round, self.last)
        """In privacy, for each site's release of this round."""
        self.trainers = () if self.last else job.members("trainer")
        self.groups = update_groups(job) if job.privacy == "summed" and self.trainers else ()
        self.group_of = {member: group for group in self.groups for member in group.members}
        self.may_have_panels = job.panels and not start.standing.disputed
        aggregators = job.members("aggregator")
        turn = (start.round - 1) % len(aggregators)
        self.aggregators = aggregators[turn:] + aggregators[:turn]
        """In the order in which they may lead this round."""
        self.recruited: dict[bytes, tuple[str, ...]] = {}
        """By seed, as far as they have been drawn."""
        self._panels: dict[tuple[bytes, ...], Panels] = {}
        self._cutoff: tuple[int, Cutoff | None] = (0, None)

    @property
    def cutoff(self) -> Cutoff | None:
        looked_at, found = self._cutoff
        if found is None and looked_at != self.registry.position:
            found = find_cutoff(self.registry, self.job_entry, self.round, self.trainers)
            self._cutoff = (self.registry.position, found)
        return found

    def seed(self, assignment: Assignment) -> bytes:
        """Nobody knows it before the cut-off, and afterwards a cheat can only withhold its part."""
        if self.job.is_retired:
            return self.id
        # Masked updates show their salts too early, but not the seeds of their masks.
        return self._seed(
            [s.seeds for s in assignment.sums] or [a.salt for a in assignment.updates]
        )

    def _seed(self, parts: Sequence[bytes]) -> bytes:
        return digest("seed", self.id, self.start.seed, parts)

    def draw(self, salts: Sequence[bytes]) -> Panels:
        """From the salts of all the updates that the cut-off names."""
        assert self.cutoff
        if (key := tuple(salts)) not in self._panels:
            self._panels[key] = draw_panels(self.job, [*self.cutoff.commitments], self._seed(key))
        return self._panels[key]

    def panels(self, assignment: Assignment) -> Panels:
        """None unless it has every update that the cut-off names."""
        cutoff, updates = self.may_have_panels and self.cutoff, assignment.updates
        if not cutoff or [*cutoff.commitments] != [assigned.trainer for assigned in updates]:
            return ()
        return self.draw([assigned.salt for assigned in updates])

    def testers(self, assignment: Assignment) -> tuple[str, ...]:
        if self.job.testing and self.panels(assignment):
            return tuple(assigned.trainer for assigned in assignment.updates)
        seed = self.seed(assignment)
        if seed not in self.recruited:
            self.recruited[seed] = self._recruit(seed)
        return self.recruited[seed]

    def _recruit(self, seed: bytes) -> tuple[str, ...]:
        takes_part = self.job_entry.takes_part
        pool = [m for m in self.job.members("tester") if takes_part(m, self.opened_at)]
        if not (self.job.testing and pool):
            return ()
        if self.job.is_retired:
            return tuple(pool)  # All whom its rule, which is gone, could have drawn.
        recruiter: Recruiter = resolve("recruit", self.job.rules.recruit)
        return recruiter.recruit(self.start.standing, pool, self.round, seed)
