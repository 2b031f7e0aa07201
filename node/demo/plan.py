"""What a demo sets up."""

from dataclasses import dataclass
from pathlib import Path

from fedjury.node.config.settings import Policy
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import Privacy


@dataclass(frozen=True)
class Plan:
    nodes: int
    rounds: int
    liars: int
    poisoners: int
    seed: int
    out: Path
    data: Path | None = None
    label: str | None = None
    patient: str | None = None
    privacy: Privacy = "private"
    epsilon: float | None = None

    def check(self) -> None:
        """Raises FedjuryError."""
        if self.liars + self.poisoners >= self.nodes:
            raise FedjuryError(
                f"{self.nodes} sites cannot hold {self.liars + self.poisoners} dishonest ones and "
                "an honest founder; raise --nodes, or lower --liars and --poisoners"
            )
        if self.data and not self.data.exists():
            raise FedjuryError(f"there is nothing at {self.data}; check the path after --data")
        if not self.data and (self.label or self.patient):
            raise FedjuryError("--label and --patient name columns of your own table; add --data")
        if self.epsilon and self.privacy != "private":
            raise FedjuryError(f"a job that is {self.privacy} adds no noise; leave out --epsilon")

    @property
    def report(self) -> Path:
        return self.out / "report.html"

    @property
    def policy(self) -> Policy:
        """The default, but for what the demo's own job needs. Its sites may be tiny."""
        usual = Policy()
        if self.privacy != "private":
            return Policy((*usual.privacy, self.privacy), min_patients=1)
        return Policy(epsilon=max(usual.epsilon, self.epsilon or 0))

    @property
    def names(self) -> list[str]:
        return [f"site-{number}" for number in range(self.nodes)]

    @property
    def planted(self) -> dict[str, list[str]]:
        first_poisoner = self.nodes - self.poisoners
        return {
            "liars": self.names[first_poisoner - self.liars : first_poisoner],
            "poisoners": self.names[first_poisoner:],
        }

    def adversary(self, name: str) -> str:
        if name in self.planted["liars"]:
            return "fedjury.roles.attacks.sites:LyingTester"
        return "fedjury.roles.attacks.sites:LabelFlipper" * (name in self.planted["poisoners"])
