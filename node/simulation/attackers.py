"""Choosing which sites cheat, and how."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import PurePath

from fedjury.node.simulation.scenario import Planting, Scenario
from fedjury.node.simulation.trace import Planted
from fedjury.protocol.codec import digest
from fedjury.protocol.errors import FedjuryError
from fedjury.roles.adversary import Adversary, Coalition
from fedjury.roles.attacks.catalogue import Cheat, find
from fedjury.roles.attacks.combined import Combined


@dataclass(frozen=True)
class Cast:
    planted: tuple[Planted, ...]
    adversaries: dict[str, Combined]
    """Of the dishonest sites."""


def cast(scenario: Scenario) -> Cast:
    """Raises FedjuryError."""
    planted: list[Planted] = []
    parts: dict[str, list[tuple[Adversary, range]]] = defaultdict(list)
    coalitions: dict[str | int, Coalition] = {}
    cheats: list[tuple[Cheat, Coalition]] = []
    named = {name for planting in scenario.attacks for name in planting.sites or ()}
    ring: str | int = 0
    for number, planting in enumerate(scenario.attacks):
        cheat = find(planting.name, planting.params)
        victim = planting.params.get("victim")
        if planting.name == "frame" and victim and victim not in scenario.sites.names:
            raise FedjuryError(scenario.no_such_site(victim))
        sites = _chosen(scenario, planting, cheat, planted, named)
        last = min(planting.last_round or 2**31, scenario.job.rounds + 1)
        if planting.first_round > last:
            raise FedjuryError(f"the attack {planting.name!r} never acts; lower its `first_round`")
        label = PurePath(planting.name).name
        planted.append(Planted(label, cheat.sides, sites, planting.first_round, last))
        ring = planting.coalition or (ring if planting.same_sites else number)
        coalition = coalitions.setdefault(ring, Coalition(seed=scenario.seed))
        coalition.members = tuple(dict.fromkeys((*coalition.members, *sites)))
        cheats.append((cheat, coalition))
    for plant, (cheat, coalition) in zip(planted, cheats, strict=True):
        for name in plant.sites:
            parts[name].append((cheat.build(coalition), plant.rounds))
    return Cast(tuple(planted), {name: Combined(own) for name, own in parts.items()})


def _chosen(
    scenario: Scenario, planting: Planting, cheat: Cheat, earlier: list[Planted], named: set[str]
) -> tuple[str, ...]:
    attack, roles = f"the attack {planting.name!r}", scenario.sites.roles()
    if (planting.count is not None) + (planting.sites is not None) + planting.same_sites != 1:
        raise FedjuryError(f"give {attack} exactly one of `count`, `sites` and `same_sites`")
    if planting.same_sites and not earlier:
        raise FedjuryError(f"{attack} is the first, so it has no `same_sites`; give it a `count`")
    founder = scenario.sites.names[0]
    able = [name for name in roles if name != founder and {*cheat.sides} <= {*roles[name]}]
    if planting.count is not None:
        taken = named.union(*(plant.sites for plant in earlier))
        free = [name for name in able if name not in taken]
        if planting.count > len(free):
            raise FedjuryError(
                f"{attack} wants {planting.count} sites, but only {len(free)} have its role and "
                f"are neither {founder} nor in another attack; lower its `count`"
            )
        free.sort(key=lambda name: digest("cast", scenario.seed, name))
        return tuple(name for name in roles if name in free[: planting.count])
    sites = earlier[-1].sites if planting.sites is None else tuple(dict.fromkeys(planting.sites))
    for name in sites:
        if name not in roles:
            raise FedjuryError(scenario.no_such_site(name))
        if name == founder:
            raise FedjuryError(f"{founder} keeps the trace and stays honest; choose another site")
        if name not in able:
            needed = " and ".join(cheat.sides)
            raise FedjuryError(f"{attack} needs a {needed}, which {name} is not; choose another")
    return sites
