from pathlib import Path

from fedjury.node.harness import Site, in_memory
from fedjury.roles.adversary import Adversary
from tests.roles.sites import digit_files

LEARNERS = Path(__file__).parents[3] / "examples/learners"


class Poisoner(Adversary):
    def training_labels(self, context, labels, classes):
        return (labels + 1) % classes

    def update(self, context, base, trained):
        return {name: base[name] + 4 * (trained[name] - base[name]) for name in base}


async def history_of(folder, file, privacy, poisoned=False, **job):
    """Of a job on four sites, the last of which may relabel its data and stretch its step."""
    own = {"digits": f"{LEARNERS / file}:Digits"}
    kinds = [Adversary] * 3 + [Poisoner if poisoned else Adversary]
    paths = digit_files(folder, 4, each=250)
    sites = [Site(path, kind(), workloads=own) for path, kind in zip(paths, kinds, strict=True)]
    async with in_memory(sites) as federation:
        submitted = await federation.submit(workload="digits", rounds=4, privacy=privacy, **job)
        return await federation.conclude(submitted)
