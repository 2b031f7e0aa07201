from pathlib import Path

import msgspec

from fedjury.node.simulation.scenario import Scenario

EXAMPLES = Path(__file__).parents[3] / "examples" / "scenarios"
QUICK = {"optimizer": "sgd", "learning_rate": 0.1, "hidden": [32]}


def scenario(count=6, rounds=1, sites=(), job=(), **rest):
    plain = {
        "sites": {"count": count, **dict(sites)},
        "job": {"rounds": rounds, "privacy": "open", "settings": QUICK, **dict(job)},
        **rest,
    }
    return msgspec.convert(plain, Scenario)
