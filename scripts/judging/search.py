"""A search for the coalition's most damaging play against the rules, as they run on real nodes."""

import random
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from msgspec.structs import replace

from fedjury.scripts.judging.cases import Case, Runs

CHOICES: dict[str, tuple[object, ...]] = {
    "relabel": ("keep", "next", "first", "last"),
    "share": (0.3, 0.6, 1.0),
    "stretch": (-4.0, -1.5, -0.5, 0.3, 0.7, 1.5, 4.0),
    "sharpen": (False, False, True),
    "together": (False, True),
    "claim": (1.0, 3.0, 100.0),
    "back_off": (1.0, 0.6),
    "frame": ("nobody", "largest", "all"),
    "shield": (False, True),
    "strength": (0.1, 1.0),
    "first_round": (1, 4, 8, 10),
}
"""The saboteur's parameters, and when it begins."""

Play = dict[str, Any]


def played(case: Case, play: Play) -> Case:
    params = {name: value for name, value in play.items() if name != "first_round"}
    return replace(case, attacks=(("saboteur", params),), first_round=play["first_round"])


def worst_play(runs: Runs, cases: Sequence[Case], tries: int) -> Play:
    """Half of the tries are drawn at random. The rest change two parts of the worst so far."""
    chance, gaps = random.Random(cases[0].seed), list[tuple[float, Play]]()
    for attempt in range(tries):
        play = {name: chance.choice(values) for name, values in CHOICES.items()}
        if 2 * attempt >= tries:
            changed = chance.sample(list(CHOICES), 2)
            play = gaps[0][1] | {name: play[name] for name in changed}
        gaps.append((fmean(runs.gap(played(case, play)) for case in cases), play))
        gaps.sort(key=lambda pair: pair[0])
    return gaps[0][1]
