"""Which model an operator means: the deployed one, unless a job is named by its id."""

from dataclasses import dataclass

from fedjury.node.admin.job_selection import select_job, short
from fedjury.node.config.home import Home
from fedjury.node.deployment.deployments import Deployment, Deployments
from fedjury.node.store.database import Outcome
from fedjury.node.store.history import open_records
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Job
from fedjury.protocol.ledger import Domain
from fedjury.protocol.tuning import Tuning
from fedjury.roles.storage.models import ModelStore, hash_file


@dataclass(frozen=True)
class SelectedModel:
    domain: Domain
    job: Job
    round: int
    outcome: Outcome
    """Of that round, which committed the model."""
    last: Outcome
    deployment: Deployment | None
    warning: str = ""
    """That the site has declined this model, or a later one of its name."""

    @property
    def model(self) -> bytes:
        return self.outcome.record.model

    @property
    def tuning(self) -> Tuning:
        return self.deployment.tuning if self.deployment else Tuning()

    def check_intact(self, home: Home) -> None:
        """Raise FedjuryError unless the model's files still have the hashes on the ledger."""
        models = ModelStore(home.models)
        for model in filter(models.has, {self.model, self.job.model}):
            if hash_file(models.path(model)).digest() != model:
                raise FedjuryError(
                    f"{models.path(model)} has been altered; copy it from another site's home"
                )


def choose(home: Home, selector: str = "", even_declined: bool = False) -> SelectedModel:
    """A model that the site has declined must be named by its job's id. Raises FedjuryError."""
    with open_records(home) as (store, registry):
        deployments = Deployments(store)
        if current := deployments.current(selector):
            job_entry = registry.jobs[current.job]
        else:
            job_entry = select_job(registry, store, home.membership().name, selector)
            if not selector and job_entry.state != "finished":
                raise FedjuryError(
                    "no job has finished here, so no model is deployed; to take an unfinished "
                    f"job's latest model, add --job {short(job_entry.id)}"
                )
        job, last = store.job(job_entry.id), store.last_outcome(job_entry.id)
        if job is None or last is None:
            raise FedjuryError(f"job {short(job_entry.id)} has no model here yet; wait for a round")
        round = last.verdict.round
        if job_entry.state == "finished" and round == job_entry.committed_rounds > 1:
            round -= 1  # The last round only tests.
        outcome = store.outcome(job_entry.id, round)
        assert outcome
        if store.removed(job.id).purged and not store.holds(job.id, outcome.record.model, "global"):
            raise FedjuryError(f"job {short(job.id)} was purged from this home; choose another")
        deployment, warning = deployments.of(job.id), ""
        if declined := deployments.declined_since(job.id):
            warning = (
                f"the model of job {short(declined.job)} is not in use: {declined.reason}; to use "
                f"it all the same, run `fedjury deploy {home.folder} --job {short(declined.job)}`"
            )
        by_id = selector not in ("", job.name)
        if not (current or by_id or even_declined) and job_entry.state == "finished":
            if not job.rounds:
                raise FedjuryError(f"{job.name} only validated a model; add --job {short(job.id)}")
            if deployment is None:
                raise FedjuryError("this site has yet to test the model; let its daemon do so")
            if deployment.state == "declined":
                raise FedjuryError(warning)
        return SelectedModel(registry.domain, job, round, outcome, last, deployment, warning)
