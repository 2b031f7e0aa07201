"""Choosing which sites cheat, and how."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import PurePath

from fedjury.node.simulation.scenario import AttackSettings, Scenario
from fedjury.node.simulation.trace import InjectedAttack
from fedjury.protocol.codec import digest
from fedjury.protocol.errors import FedjuryError
from fedjury.roles.adversary import Adversary, Coalition
from fedjury.roles.attacks.catalogue import ResolvedAttack, find
from fedjury.roles.attacks.combined import Combined


@dataclass(frozen=True)
class Attackers:
    planted: tuple[InjectedAttack, ...]
    adversaries: dict[str, Combined]
    """Of the dishonest sites."""


def choose_attackers(scenario: Scenario) -> Attackers:
    """Raises FedjuryError."""
    planted: list[InjectedAttack] = []
    parts: dict[str, list[tuple[Adversary, range]]] = defaultdict(list)
    coalitions: dict[str | int, Coalition] = {}
    attacks: list[tuple[ResolvedAttack, Coalition]] = []
    named = {name for settings in scenario.attacks for name in settings.sites or ()}
    key: str | int = 0
    for number, settings in enumerate(scenario.attacks):
        resolved = find(settings.name, settings.params)
        victim = settings.params.get("victim")
        if settings.name == "frame" and victim and victim not in scenario.sites.names:
            raise FedjuryError(scenario.no_such_site(victim))
        sites = _chosen(scenario, settings, resolved, planted, named)
        last = min(settings.last_round or 2**31, scenario.job.rounds + 1)
        if settings.first_round > last:
            raise FedjuryError(f"the attack {settings.name!r} never acts; lower its `first_round`")
        label = PurePath(settings.name).name
        planted.append(InjectedAttack(label, resolved.sides, sites, settings.first_round, last))
        key = settings.coalition or (key if settings.same_sites else number)
        coalition = coalitions.setdefault(key, Coalition(seed=scenario.seed))
        coalition.members = tuple(dict.fromkeys((*coalition.members, *sites)))
        attacks.append((resolved, coalition))
    for injected, (resolved, coalition) in zip(planted, attacks, strict=True):
        for name in injected.sites:
            parts[name].append((resolved.build(coalition), injected.rounds))
    return Attackers(tuple(planted), {name: Combined(own) for name, own in parts.items()})


def _chosen(
    scenario: Scenario,
    settings: AttackSettings,
    resolved: ResolvedAttack,
    earlier: list[InjectedAttack],
    named: set[str],
) -> tuple[str, ...]:
    attack, roles = f"the attack {settings.name!r}", scenario.sites.roles()
    if (settings.count is not None) + (settings.sites is not None) + settings.same_sites != 1:
        raise FedjuryError(f"give {attack} exactly one of `count`, `sites` and `same_sites`")
    if settings.same_sites and not earlier:
        raise FedjuryError(f"{attack} is the first, so it has no `same_sites`; give it a `count`")
    founder = scenario.sites.names[0]
    able = [name for name in roles if name != founder and {*resolved.sides} <= {*roles[name]}]
    if settings.count is not None:
        taken = named.union(*(injected.sites for injected in earlier))
        free = [name for name in able if name not in taken]
        if settings.count > len(free):
            raise FedjuryError(
                f"{attack} wants {settings.count} sites, but only {len(free)} have its role and "
                f"are neither {founder} nor in another attack; lower its `count`"
            )
        free.sort(key=lambda name: digest("cast", scenario.seed, name))
        return tuple(name for name in roles if name in free[: settings.count])
    sites = earlier[-1].sites if settings.sites is None else tuple(dict.fromkeys(settings.sites))
    for name in sites:
        if name not in roles:
            raise FedjuryError(scenario.no_such_site(name))
        if name == founder:
            raise FedjuryError(f"{founder} keeps the trace and stays honest; choose another site")
        if name not in able:
            needed = " and ".join(resolved.sides)
            raise FedjuryError(f"{attack} needs a {needed}, which {name} is not; choose another")
    return sites
