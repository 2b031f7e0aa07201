"""A scenario as its author writes it."""

from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta
from msgspec.structs import replace

from fedjury.node.admin.draft import Draft, SiteSettings
from fedjury.node.config.tomlfile import read_toml, validated
from fedjury.protocol.codec import Count, Name, Value
from fedjury.protocol.errors import FedjuryError
from fedjury.protocol.job import MAX_PARTICIPANTS, Role

BUNDLED = "digits"

SiteCount = Annotated[int, Meta(ge=1, le=MAX_PARTICIPANTS)]
Round = Annotated[int, Meta(ge=1, le=2**31)]
Concentration = Annotated[float, Meta(ge=0.001)]
RuleChoice = str | dict[str, Any]
"""A rule's name, or a table of its `name`, its `version` and its parameters."""


class SoleHolder(Value, frozen=True):
    """A site that gets every example of one class, but for the hold-out's."""

    site: Name
    label: str | int
    nothing_else: bool = False


class Data(Value, frozen=True, kw_only=True):
    source: str = BUNDLED
    """Or a path that the classifier reads."""
    test: str = ""
    """Where the sites' test examples come from; by default, `test_fraction` of the source."""
    holdout: str | Annotated[float, Meta(ge=0, le=0.9)] = 0.15
    """A path, or the share of the source that no site gets."""
    limit: Count = 0
    """Use so many of the source's examples, drawn at random; 0 for all."""
    size_concentration: Concentration = 10.0
    """Of the Dirichlet draw of the sites' sizes. Lower is more uneven; inf is even."""
    label_concentration: Concentration = 0.7
    """The same for each site's mix of classes."""
    sole_holders: tuple[SoleHolder, ...] = ()
    parts: tuple[str, ...] = ()
    """One path for each site, in place of a partition. Any workload can read these."""


class Sites(Value, frozen=True, kw_only=True):
    count: SiteCount
    trainers: SiteCount | None = None
    """So many from the first site on. By default all."""
    testers: SiteCount | None = None
    """So many from the last site back. By default all."""
    aggregators: SiteCount = 1
    witnesses: SiteCount = 1
    """Both from the first site on. Every aggregator is a witness anyway."""

    @property
    def names(self) -> list[str]:
        return [f"site-{number}" for number in range(self.count)]

    def having(self, role: Role) -> list[str]:
        if role == "tester":
            return self.names[-(self.testers or self.count) :]
        witnesses = max(self.witnesses, self.aggregators)
        counts = {"trainer": self.trainers, "aggregator": self.aggregators, "witness": witnesses}
        return self.names[: counts[role]]

    def roles(self) -> dict[str, tuple[Role, ...]]:
        every: tuple[Role, ...] = ("trainer", "tester", "aggregator", "witness")
        holders = {role: set(self.having(role)) for role in every}
        return {name: tuple(r for r in every if name in holders[r]) for name in self.names}


class AttackSettings(Value, frozen=True, kw_only=True):
    """One attack, on sites chosen by exactly one of `count`, `sites` and `same_sites`."""

    name: str
    params: dict[str, Any] = {}
    count: Count | None = None
    """So many sites with the role that it needs and no other attack, drawn by the seed."""
    sites: tuple[Name, ...] | None = None
    same_sites: bool = False
    """Those of the attack before, whose coalition it joins."""
    coalition: str = ""
    """Attacks that give one name know each other's sites, and share their notes."""
    first_round: Round = 1
    last_round: Round | None = None


class Scenario(Value, frozen=True, kw_only=True):
    format: Literal[1] = 1
    name: Name = "scenario"
    seed: Count = 0
    data: Data = Data()
    sites: Sites
    job: Draft
    attacks: tuple[AttackSettings, ...] = ()
    plugins: tuple[str, ...] = ()
    """Files or modules that register rules."""
    workloads: dict[str, str] = {}
    compare: tuple[RuleChoice, ...] = ()
    """Other judges, to be replayed on the run's trace."""
    correlate: bool = False
    """Whether the hold-out also tests each round's average and its leave-one-out averages."""

    def draft(self) -> Draft:
        sites = {name: SiteSettings(roles) for name, roles in self.sites.roles().items()}
        witnesses = tuple(self.sites.having("witness"))
        return replace(
            self.job,
            name=self.name,
            seed=self.seed,
            sites=sites,
            witnesses=witnesses,
            figures=False,
            panels=False if self.compare else self.job.panels,
        )

    def check(self) -> None:
        """Raise FedjuryError for settings that are each in order, but do not go together."""
        sites, data = self.sites, self.data
        for role in ("trainers", "testers", "aggregators", "witnesses"):
            if (getattr(sites, role) or 0) > sites.count:
                raise FedjuryError(f"there are more {role} than the {sites.count} sites; lower it")
        if idle := [name for name, roles in sites.roles().items() if not roles]:
            raise FedjuryError(f"{idle[0]} has no role; raise `trainers` or `testers`")
        usual = Draft(rounds=1)
        if self.job.validates:
            raise FedjuryError("a simulation trains; give its job `rounds` of 1 or more")
        for setting in ("name", "seed", "data", "sites", "witnesses", "start", "figures"):
            if getattr(self.job, setting) != getattr(usual, setting):
                raise FedjuryError(f"the scenario itself sets `{setting}`; take it out of [job]")
        if data.parts and data != Data(parts=data.parts, holdout=data.holdout):
            raise FedjuryError(
                "`parts` are not partitioned; leave only them and `holdout` under [data]"
            )
        if data.parts and len(data.parts) != sites.count:
            raise FedjuryError(f"give one of the `parts` for each of the {sites.count} sites")
        if data.parts and not self.has_holdout and data.holdout not in (0, "", Data().holdout):
            raise FedjuryError("nothing is held out of `parts`; give `holdout` as a path")
        if not data.parts and self.job.workload != "classifier":
            raise FedjuryError(
                "only the classifier's data can be partitioned; give `parts` under [data]"
            )
        if self.compare and self.job.panels:
            raise FedjuryError("other judges know nothing of panels; drop `compare` or `panels`")
        if self.correlate and not self.has_holdout:
            raise FedjuryError("`correlate` needs a hold-out; give `holdout` under [data]")
        for holder in data.sole_holders:
            if holder.site not in sites.names:
                raise FedjuryError(self.no_such_site(holder.site))

    @property
    def has_holdout(self) -> bool:
        holdout = self.data.holdout
        return bool(holdout) and (isinstance(holdout, str) or not self.data.parts)

    def no_such_site(self, name: str) -> str:
        return f"there is no site {name!r}; choose from site-0 to {self.sites.names[-1]}"


def read_scenario(path: Path) -> Scenario:
    """Paths in it are taken from its own folder. Raises FedjuryError."""
    scenario = validated(path, {"name": path.stem[:64], **read_toml(path)}, Scenario)

    def placed(text: str) -> str:
        return text and str(path.absolute().parent / Path(text).expanduser())

    def code(reference: str) -> str:
        return placed(reference) if reference.endswith(".py") or ".py:" in reference else reference

    data = scenario.data
    return replace(
        scenario,
        data=replace(
            data,
            source=data.source if data.source == BUNDLED else placed(data.source),
            test=placed(data.test),
            holdout=placed(data.holdout) if isinstance(data.holdout, str) else data.holdout,
            parts=tuple(map(placed, data.parts)),
        ),
        job=replace(scenario.job, weights=placed(scenario.job.weights)),
        attacks=tuple(replace(attack, name=code(attack.name)) for attack in scenario.attacks),
        plugins=tuple(map(code, scenario.plugins)),
        workloads={name: code(reference) for name, reference in scenario.workloads.items()},
    )
