"""A job as its submitter writes it, and the job that it becomes."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta
from msgspec.structs import replace

from fedjury.node.config.tomlfile import read_toml, validated
from fedjury.node.runtime.text import listed
from fedjury.protocol.codec import Count, Name, Value
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import (
    MAX_COLLUDERS,
    Job,
    Participant,
    Privacy,
    Role,
    Rule,
    Rules,
    WorkloadSpec,
)
from fedjury.protocol.ledger import Profile
from fedjury.protocol.panels import WORTHWHILE_BYTES, obstacle
from fedjury.protocol.privacy.accounting import MAX_EPSILON, MIN_EPSILON, cost_of
from fedjury.protocol.privacy.secure_sum import SMALLEST_COHORT, default_colluders
from fedjury.protocol.rules import Kind, newest
from fedjury.protocol.work import Prepared

DEFAULT_RULES: dict[Kind, str] = {
    "recruit": "jury",
    "plan": "jury",
    "judge": "jury",
    "average": "mean",
}
DEFAULT_EPSILON = 4.0
MOST_PRIVATE_CLASSES = 4
"""With more, the noise in a row of a confusion matrix is that of dozens of patients."""


class SiteSettings(Value, frozen=True):
    roles: tuple[Role, ...] | None = None
    """By default trainer and tester, and aggregator if the site listens."""
    train_size: Count = 0
    test_size: Count = 0


class Draft(Value, frozen=True, kw_only=True):
    format: Literal[1] = 1
    name: Name = "job"
    rounds: Annotated[int, Meta(ge=0, le=1_000_000)]
    workload: Name = "classifier"
    data: Name = "main"
    settings: dict[str, Any] = {}
    weights: str = ""
    """A file of starting weights at the submitter. The job holds only the model's hash."""
    start: str = ""
    """Or an earlier job, by name or id, whose last model and settings this one goes on from."""
    sites: dict[str, SiteSettings] = {}
    """By default every member."""
    witnesses: tuple[str, ...] | None = None
    """Beside the aggregators. By default every tester."""
    rules: dict[Kind, str | dict[str, Any]] = {}
    """Each a name, or a table of `name`, `version` and the rule's parameters."""
    seed: Count = 0
    testing: bool = True
    figures: bool | None = None
    """Whether to pool the final confusion matrix. By default, up to 64 sites do."""
    patience: Count = 0
    grace: Annotated[float, Meta(gt=0, le=86_400)] = 30.0
    privacy: Privacy = "private"
    epsilon: Annotated[float, Meta(ge=MIN_EPSILON, le=MAX_EPSILON)] | None = None
    """For all that one site releases in a private job."""
    colluders: Annotated[int, Meta(ge=0, le=MAX_COLLUDERS)] | None = None
    """That a summed job's groups withstand. By default, under a third of the trainers."""
    panels: bool | None = None
    """Whether panels share out the updates. By default, wherever that saves much traffic."""

    statistics: bool = False
    """Whether to train nothing, and only pool statistics, as `fedjury stats` does."""

    @property
    def is_private(self) -> bool:
        return self.privacy == "private"

    @property
    def validates(self) -> bool:
        return not (self.rounds or self.statistics)

    @property
    def privacy_cost(self) -> float:
        epsilon = self.epsilon or DEFAULT_EPSILON * self.is_private
        return cost_of(epsilon) if epsilon else 0.0

    @property
    def spec(self) -> WorkloadSpec:
        # When tests decide where to stop, the final figure needs examples that steered nothing.
        held_back = {"final_fraction": 0.1} if self.patience else {}
        settings = ({"test_all": True} if self.validates else held_back) | self.settings
        return WorkloadSpec(self.workload, self.data, settings, statistics=int(self.statistics))

    def roster(self, members: Mapping[str, Profile]) -> tuple[Participant, ...]:
        """In the members' order. Raises FedjuryError."""
        sites = self.sites or dict.fromkeys(members, SiteSettings())
        if strangers := [name for name in sites if name not in members]:
            raise FedjuryError(
                f"the job names {listed(strangers)}, but the members are {listed(members)}"
            )
        if absent := [name for name in self.witnesses or () if name not in sites]:
            raise FedjuryError(f"the witness {absent[0]} is not among the job's sites; add it")
        return tuple(self._participant(n, sites[n], members[n]) for n in members if n in sites)

    def _participant(self, name: str, site: SiteSettings, profile: Profile) -> Participant:
        usual = ("trainer", "tester", "aggregator") if profile.endpoints else ("trainer", "tester")
        roles = set(usual if site.roles is None else site.roles)
        if "aggregator" in roles and not profile.endpoints:
            raise FedjuryError(f"{name} has no open port, so it cannot be an aggregator")
        named = "tester" in roles if self.witnesses is None else name in self.witnesses
        if named or "aggregator" in roles:
            roles.add("witness")
        if not roles:
            raise FedjuryError(f"{name} has no role; give it one or leave it out")
        ordered = tuple(role for role in get_args(Role) if role in roles)
        return Participant(name, ordered, site.train_size, site.test_size)

    def rule(self, kind: Kind) -> Rule:
        """Raises FedjuryError."""
        choice = self.rules.get(kind, {})
        params = {"name": choice} if isinstance(choice, str) else dict(choice)
        name = str(params.pop("name", DEFAULT_RULES[kind]))
        if "version" not in params:
            return newest(kind, name, params)
        version = params.pop("version")
        if type(version) is not int:
            raise FedjuryError(f"the {kind} rule's version must be a whole number")
        return Rule(name, version, params)

    def _colluders(self, roster: tuple[Participant, ...]) -> int:
        if self.privacy != "summed":
            if self.colluders is not None:
                raise FedjuryError('`colluders` is for jobs with privacy = "summed"; leave it out')
            return 0
        trainers = sum("trainer" in participant.roles for participant in roster)
        return default_colluders(trainers) if self.colluders is None else self.colluders

    def job(self, roster: tuple[Participant, ...], prepared: Prepared, nonce: bytes) -> Job:
        # Not at the top: it imports numpy, which most commands do without.
        from fedjury.protocol.judging.recruit import allow_for_withholding

        workload, classes = prepared.workload, len(prepared.workload.classes)
        sites = sum(bool({"trainer", "tester"} & {*site.roles}) for site in roster)
        # A private job pays for the matrix, so it must open and stand out from its noise.
        legible = classes <= MOST_PRIVATE_CLASSES and sites >= SMALLEST_COHORT and self.testing
        by_class = bool(classes) and (self.validates or legible) and not self.statistics
        by_class |= workload.survival
        job = Job(
            format=2,
            name=self.name,
            nonce=nonce,
            roster=roster,
            workload=prepared.workload,
            rules=allow_for_withholding(Rules(*map(self.rule, DEFAULT_RULES)), roster),
            model=prepared.model,
            model_bytes=prepared.model_bytes,
            rounds=self.rounds,
            seed=self.seed,
            testing=self.testing and not self.statistics,
            figures=len(roster) <= 64 and (by_class or not self.is_private)
            if self.figures is None
            else self.figures,
            patience=self.patience,
            grace=self.grace,
            privacy=self.privacy,
            privacy_cost=self.privacy_cost,
            settings_cost=prepared.settings_cost,
            colluders=self._colluders(roster),
        )
        pays = len(roster) * prepared.update_bytes >= WORTHWHILE_BYTES and not obstacle(job)
        return replace(job, panels=pays if self.panels is None else self.panels)


def read_draft(path: Path) -> Draft:
    """Raises FedjuryError."""
    draft = validated(path, read_toml(path), Draft)
    if not draft.weights:
        return draft
    if draft.start:
        raise FedjuryError(f"mend {path}: give `weights` or `start`, not both")
    weights = path.absolute().parent / os.path.expanduser(draft.weights)
    if not os.path.isfile(weights):
        raise FedjuryError(f"mend {path}: there is no file of weights at {weights}")
    return replace(draft, weights=str(weights))
