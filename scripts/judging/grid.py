"""Drawing cases at random from the grid of data, sites, skew, privacy and threats."""

import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import count

from msgspec.structs import replace

from fedjury.scripts.judging.cases import Attack, Case
from fedjury.scripts.judging.data import NATURAL

SITES = {3: 4, 4: 6, 5: 4, 10: 2, 20: 1}
"""Each with its relative chance. A job's cost grows with the square of its sites."""
PANEL_SITES = {10: 3, 20: 1}
HARD_SITES = {4: 2, 10: 2, 20: 1}
HARD_DATA = ("dialysis", "rare")
"""One has a weak signal, and the other a class that few sites hold."""
SKEWS = (0.1, 0.7, 5.0, 50.0)
TROUBLES = {
    "": 8,
    "a site down": 3,
    "tiny sites": 3,
    "sole holder": 3,
    "diverging": 3,
    "100 rounds": 1,
}
LIES = ("noise", "constant", "random")


def saboteur(**params: object) -> tuple[Attack, ...]:
    return (("saboteur", {"claim": 3, "frame": "all", "shield": True} | params),)


THREATS: dict[str, tuple[Attack, ...]] = {
    "flipped labels": (("label-flip", {}),),
    "one label, stretched": saboteur(relabel="first", stretch=2.5),
    "the other label, stretched": saboteur(relabel="last", stretch=2.5),
    "flipped labels, stretched": saboteur(relabel="next", stretch=2.5),
    "reversed step": saboteur(stretch=-2.5),
    "idle": (("update-noise", {"factor": 0.05}),),
    "noise": (("update-noise", {}),),
    "tenfold step": (("scale", {}),),
}
"""All but the saboteurs also tell one of the `LIES` as testers."""


def _cases(
    names: Sequence[str], seed: int, sizes: Mapping[int, int]
) -> Iterator[tuple[Case, random.Random]]:
    for number in count(seed):
        chance = random.Random(number)
        data, sites = chance.choice(names), chance.choices([*sizes], [*sizes.values()])[0]
        skew = 0.0 if data in NATURAL else chance.choice(SKEWS)
        sites = min(sites, 4) if data == "heart" else sites
        yield Case(data, sites, skew, ("private", "open")[number % 2], number), chance


def honest(names: Sequence[str], seed: int, sizes: Mapping[int, int] = SITES) -> Iterator[Case]:
    for case, chance in _cases(names, seed, sizes):
        trouble = chance.choices([*TROUBLES], [*TROUBLES.values()])[0]
        fits = case.data not in NATURAL or trouble not in ("tiny sites", "sole holder")
        if fits and not (trouble == "100 rounds" and case.sites > 4):
            yield replace(case, trouble=trouble)


def attacked(
    names: Sequence[str], seed: int, sizes: Mapping[int, int] = SITES
) -> Iterator[tuple[str, Case]]:
    for case, chance in _cases(names, seed, sizes):
        # Flippers are drawn thrice as often, since their accusation is measured too.
        threat = chance.choice([*THREATS, "flipped labels", "flipped labels"])
        attacks = THREATS[threat]
        lie: tuple[Attack, ...] = (
            () if attacks[0][0] == "saboteur" else ((chance.choice(LIES), {}),)
        )
        yield threat, replace(case, attacks=attacks + lie)


def hardest(names: Sequence[str], seed: int) -> Iterator[tuple[str, Case]]:
    """Saboteurs, where the honest sites can judge least."""
    if hard := [name for name in names if name in HARD_DATA]:
        drawn = attacked(hard, seed, HARD_SITES)
        yield from (pair for pair in drawn if pair[1].attacks[0][0] == "saboteur")
