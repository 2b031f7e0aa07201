"""Which of its finished jobs' models a site uses."""

from typing import Literal

from msgspec.structs import replace

from fedjury.node.runtime.text import listed
from fedjury.node.store.database import Store
from fedjury.protocol.codec import Digest, Value
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import WorkloadSpec
from fedjury.protocol.tuning import Tuning
from fedjury.protocol.work import Measurement
from fedjury.roles.deployment.headline import is_classifier


class Deployment(Value, frozen=True, omit_defaults=False):
    job: Digest
    name: str
    """The job's. A model replaces the one deployed under the same name."""
    model: Digest
    state: Literal["deployed", "declined", "rolled back"]
    reason: str
    reference: Measurement | None
    """How it did, when it was new, on this site's examples that it never trained on."""
    known: tuple[Digest, ...]
    """The data versions that this site had then."""
    tuning: Tuning = Tuning()


def retuned(tuning: Tuning, spec: WorkloadSpec, positive: str, threshold: float | None) -> Tuning:
    """With what an operator has given. Raises FedjuryError."""
    if not positive and threshold is None:
        return tuning
    if not is_classifier(spec):
        raise FedjuryError("only a classifier has a positive class and a threshold")
    if (positive or tuning.positive) not in spec.classes:
        raise FedjuryError(f"give --positive one of the classes: {listed(spec.classes, 20)}")
    if threshold is not None and not 0 <= threshold <= 1:
        raise FedjuryError("a threshold is a probability, from 0 to 1")
    if positive not in ("", tuning.positive):
        tuning = replace(tuning, positive=positive, threshold=None)
    return tuning if threshold is None else replace(tuning, threshold=threshold)


class Deployments:
    def __init__(self, store: Store) -> None:
        self._store = store

    def all(self) -> list[Deployment]:
        """Oldest change first."""
        return self._store.items("deployment", Deployment)

    def of(self, job: bytes) -> Deployment | None:
        return self._store.item(job, "deployment", Deployment)

    def current(self, name: str = "") -> Deployment | None:
        """The model in use under that name; with no name, the one deployed last."""
        deployed = self._deployed(name)
        return deployed[-1] if deployed else None

    def use_of(self, deployment: Deployment) -> str:
        if deployment == self.current(deployment.name):
            return "in use" + deployment.tuning.described
        return deployment.state.replace("deployed", "replaced")

    def declined_since(self, job: bytes) -> Deployment | None:
        """The latest of that job's name, from that job's on, if the site has declined it."""
        own = self.of(job)
        if own is None or own.state == "declined":
            return own
        latest = [d for d in self.all() if d.name == own.name][-1]
        return latest if latest.state == "declined" else None

    def save(self, deployment: Deployment) -> None:
        self._store.save_item(deployment.job, "deployment", deployment)

    def roll_back(self, name: str) -> Deployment:
        """Return to the model that was in use before. Raises FedjuryError."""
        deployed = self._deployed(name)
        if len(deployed) < 2:
            raise FedjuryError(
                f"no earlier model of {name!r} was deployed, so none can return; "
                "`fedjury deploy DIR --job ID` returns to a job's plain shared model"
            )
        self.save(replace(deployed[-1], state="rolled back", reason="by the operator"))
        self.save(deployed[-2])
        return deployed[-2]

    def _deployed(self, name: str) -> list[Deployment]:
        return [d for d in self.all() if d.state == "deployed" and name in ("", d.name)]
