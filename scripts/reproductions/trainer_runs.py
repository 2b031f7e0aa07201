"""The scenarios that put harmful trainers, and those who might be taken for them, to the test."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from fedjury.node.simulation.scenario import Scenario

SITES = 10
RING = ["site-7", "site-8", "site-9"]
"""30% of the sites. Their data is drawn like everyone's."""
SPECIALIST = "site-1"
"""The sole holder of a class, or the framed trainer."""
ATTACKS = ("label-flip", "sign-flip", "scale")
BASELINES = ("mean", "median", "krum")


class Case(NamedTuple):
    threat: str
    defence: str
    """Either "jury", or an averaging rule that stands alone."""


class DataSet(NamedTuple):
    data: dict[str, Any]
    settings: dict[str, Any]


def digits() -> DataSet:
    return DataSet({"holdout": 0.2}, {"optimizer": "sgd", "learning_rate": 0.1, "hidden": [64]})


def fashion_mnist(train: str, test: str) -> DataSet:
    """Each path is an .npz file."""
    return DataSet(
        {"source": train, "holdout": test}, {"model": "mlp", "hidden": [64], "epochs": 2}
    )


def cases() -> Iterator[Case]:
    yield Case("honest seven alone", "mean")
    for threat in (*ATTACKS, "none"):
        yield from (Case(threat, defence) for defence in ("jury", *BASELINES))
    for threat in ("sole holder", "sole holder of nothing else", "frame"):
        yield Case(threat, "jury")
    yield from (Case(f"{attack} shielded", "jury") for attack in ("label-flip", "sign-flip"))


def scenario(
    case: Case, data_set: DataSet, seed: int, rounds: int, skew: float = 0.7, first_round: int = 1
) -> Scenario:
    data, sites = data_set.data | {"label_concentration": skew}, {"count": SITES}
    job: dict[str, Any] = {"rounds": rounds, "privacy": "open", "settings": data_set.settings}
    if case.defence != "jury":
        # These rules use no report, so the tests are spared.
        job |= {"testing": False, "rules": {"judge": "none", "average": case.defence}}
    attack, _, manner = case.threat.partition(" ")
    attacks: list[dict[str, Any]] = [{"name": attack, "sites": RING}] * (attack in ATTACKS)
    if manner == "shielded":
        attacks.append({"name": "shield", "same_sites": True})
    elif attack == "frame":
        attacks.append({"name": "frame", "sites": RING, "params": {"victim": SPECIALIST}})
    elif attack == "sole":
        only = manner.endswith("nothing else")
        data["sole_holders"] = [{"site": SPECIALIST, "label": 9, "nothing_else": only}]
    elif attack == "honest":
        sites["trainers"] = SITES - len(RING)
    attacks = [attack | {"first_round": first_round} for attack in attacks]
    plain = {"seed": seed, "data": data, "sites": sites, "job": job, "attacks": attacks}
    return msgspec.convert(plain, Scenario)
