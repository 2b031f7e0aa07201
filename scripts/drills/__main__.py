"""Run drills: python -m fedjury.scripts.drills OUT [NAME ...]"""

import argparse
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fedjury.scripts.drills import crashes, machines, networks, slowness, succession

DRILLS: dict[str, Callable[[Path], dict[str, object]]] = {
    "manual": networks.manual,
    "partition": networks.partition,
    "crashes": crashes.crashes,
    "releases": crashes.releases,
    "failover": crashes.failover,
    "lost-host": succession.lost_host,
    "full-disk": machines.full_disk,
    "clocks": machines.clocks,
    "slow-round": slowness.slow_round,
    "slow-audit": slowness.slow_audit,
    "slow-data": slowness.slow_data,
    "no-turn": slowness.no_turn,
    "endurance": machines.endurance,
    "long-endurance": partial(machines.endurance, rounds=2000),
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("out", type=Path, help="a new folder for the homes and their logs")
parser.add_argument("names", nargs="*", help=f"of {', '.join(DRILLS)}; by default all")
options = parser.parse_args()
if unknown := set(options.names) - set(DRILLS):
    parser.error(f"there is no drill {unknown.pop()}")
for name in options.names or DRILLS:
    print(json.dumps({name: DRILLS[name](options.out.absolute() / name)}), flush=True)
