"""How a test describes the sites that it wants."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fedjury.node.config.settings import ANY_JOB, Policy
from fedjury.roles.adversary import Adversary


@dataclass(frozen=True)
class Site:
    data: Path | None = None
    """What the alias "main" stands for."""
    adversary: Adversary = field(default_factory=Adversary)
    listens: bool = True
    consents: bool = True
    """Whether it approves the founder's jobs by itself."""
    workloads: Mapping[str, str] = field(default_factory=dict)
    name: str = ""
    policy: Policy = ANY_JOB

    @property
    def aliases(self) -> dict[str, str]:
        return {"main": str(self.data.absolute())} if self.data else {}
