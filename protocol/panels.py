"""Which jobs split their sites into panels, and how a round's are drawn.

A panel's members fetch only each other's updates, and inspect, test and average them for everyone.
What all of them attest is true unless all of them cheat, so panels are kept too large for that.
"""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import get_args

from fedjury.protocol.codec import digest
from fedjury.protocol.job import Job, Role

SMALLEST_PANEL = 5
RISK = Fraction(1, 1000)
"""The most chance in a job that any panel has no honest member."""
WORTHWHILE_BYTES = 8 * 2**20
"""Of a round's updates together. Below that, every site may as well judge every update."""

Panels = tuple[tuple[str, ...], ...]


def obstacle(job: Job) -> str:
    """Why the job cannot have panels, or nothing."""
    rules = job.rules
    if len(job.roster) < 2 * SMALLEST_PANEL:
        return f"they take {2 * SMALLEST_PANEL} sites or more"
    if any({*site.roles} != {*get_args(Role)} for site in job.roster):
        return "every site must listen on a port, and have every role"
    if job.privacy == "summed" or not job.rounds:
        return "they share out updates, which this job does not show"
    if job.testing and {rules.recruit.name, rules.plan.name, rules.judge.name} != {"jury"}:
        return "only the jury's rules know of them"
    if job.testing and rules.plan.params.get("permutations"):
        return "Shapley values need every update at every tester"
    if (rules.average.name, rules.average.version) not in (("mean", 2), ("adam", 2)):
        return f"the average {rules.average.name!r} needs all the updates at once"
    return ""


def panel_count(job: Job, present: int) -> int:
    """About the root of half the sites that are present, so traffic grows as a root too."""
    dishonest = (len(job.roster) - 1) // 3
    if not job.panels or present < len(job.roster) - dishonest:
        return 1

    def is_safe(count: int) -> bool:
        sizes = (len(range(first, present, count)) for first in range(count))
        chance = sum(Fraction(math.comb(dishonest, n), math.comb(present, n)) for n in sizes)
        return chance * job.rounds <= RISK

    most = min(math.isqrt(present // 2), present // SMALLEST_PANEL)
    return next(filter(is_safe, range(most, 1, -1)), 1)


def draw_panels(job: Job, sites: Sequence[str], seed: bytes) -> Panels:
    """Each keeps the order of `sites`. None at all if there would be only one."""
    if (count := panel_count(job, len(sites))) < 2:
        return ()
    order = sorted(sites, key=lambda site: digest("panel", seed, site))
    return tuple(tuple(sorted(order[first::count], key=sites.index)) for first in range(count))
