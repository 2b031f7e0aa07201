"""Which model an operator means: the deployed one, unless a job is named by its id."""

from dataclasses import dataclass

from fedjury.node.deployment.deployments import Deployment, Deployments
from fedjury.node.history import open_records
from fedjury.node.home import Home
from fedjury.node.operator.selection import select_job, short
from fedjury.node.store import Outcome
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.protocol.ledger import Domain
from fedjury.roles.models import ModelStore, hash_file


@dataclass(frozen=True)
class Choice:
    domain: Domain
    job: Job
    round: int
    outcome: Outcome
    """Of that round, which committed the model."""
    last: Outcome
    deployment: Deployment | None

    @property
    def model(self) -> bytes:
        return self.outcome.record.model

    def check_intact(self, home: Home) -> None:
        """Raise FedjuryError unless the model's files still have the hashes on the ledger."""
        models = ModelStore(home.models)
        for model in filter(models.has, {self.model, self.job.model}):
            if hash_file(models.path(model)).digest() != model:
                raise FedjuryError(
                    f"{models.path(model)} has been altered; copy it from another site's home"
                )


def choose(home: Home, selector: str = "") -> Choice:
    """Raises FedjuryError."""
    with open_records(home) as (store, registry):
        deployments = Deployments(store)
        if current := deployments.current(selector):
            listing = registry.jobs[current.job]
        else:
            listing = select_job(registry, store, home.membership().name, selector)
            if not selector and listing.state != "finished":
                raise FedjuryError(
                    "no job has finished here, so no model is deployed; to take an unfinished "
                    f"job's latest model, add --job {short(listing.id)}"
                )
        job, last = store.job(listing.id), store.last_outcome(listing.id)
        if job is None or last is None:
            raise FedjuryError(f"job {short(listing.id)} has no model here yet; wait for a round")
        round = last.verdict.round
        if listing.state == "finished" and round == listing.committed_rounds:
            round -= 1  # The last round only tests.
        outcome = store.outcome(listing.id, round)
        assert outcome
        return Choice(registry.domain, job, round, outcome, last, deployments.of(listing.id))
