"""Trouble on a site's own machine: its disk, its clock, and the passing of many rounds."""

import os
import re
import subprocess
from pathlib import Path

from fedjury.node.launcher.processes import read_history
from fedjury.scripts.drills.namespaces import small_disk
from fedjury.scripts.drills.sites import DrillSite, expect, finish, make_sites, supervised, until

NAMES = ("north", "south", "east")
MOST_GROWTH_MIB = 8
FULL = "disk is full|No space left"


def full_disk(folder: Path, victims: tuple[str, ...] = ("north", "south")) -> dict[str, object]:
    """Fill the disk of the ledger's host, and in another job that of another site."""
    said: dict[str, object] = {}
    for name in victims:
        sites, rounds = make_sites(folder / name, NAMES), 12
        victim = sites[NAMES.index(name)]
        with small_disk(victim, 64), supervised(sites):
            job = sites[0].submit(rounds=rounds, grace=600).id
            said[name] = _fill_and_free(victim, rounds)
            for site in set(sites) - {victim}:
                site.await_round(job, rounds + 1)
        models = finish(sites, job, rounds)
        expect(len(set(models)) == rounds, "a round left the model as it was")
        _expect_every_update(victim, job)
    return said


def _expect_every_update(site: DrillSite, job: bytes) -> None:
    for round in read_history(site.home, job).rounds:
        expect(set(round.record.sources) == set(NAMES), f"round {round.round} lacks an update")


def _fill_and_free(site: DrillSite, rounds: int) -> str:
    def rounds_done() -> int:
        return max((job.rounds_done for job in site.status().jobs), default=0)

    def complaint() -> str | None:
        troubles = site.status().troubles
        return next((t for t in troubles if re.search(FULL, t)), None)

    filler = site.home.folder / "filler"
    until(rounds_done, "the first round")
    site.run("dd", "if=/dev/zero", f"of={filler}", "bs=64k", check=False)
    said = until(complaint, f"{site.name} to say that its disk is full")
    expect(re.search(FULL, site.fedjury("status")), "the status does not show the trouble")
    expect(rounds_done() < rounds, "the job ended before the disk was full")
    site.run("rm", filler)
    until(lambda: rounds_done() > rounds, "the job to end")
    until(lambda: not complaint(), "the trouble to pass")
    return said


def clocks(folder: Path) -> dict[str, object]:
    """The host's clock is an hour behind one site's and an hour ahead of the other's."""
    north, south, east = sites = [*make_sites(folder, NAMES[:2]), DrillSite(folder / "east")]
    # `faketime` would stand between this process and the daemon, so only its library is used.
    preload = subprocess.check_output(
        ["faketime", "-m", "now", "printenv", "LD_PRELOAD"], text=True
    )
    for site, offset in ((south, "+1h"), (east, "-1h")):
        site.environment |= {
            "LD_PRELOAD": preload.strip(),
            "FAKETIME": offset,
            "FAKETIME_DONT_FAKE_MONOTONIC": "1",
        }
    times = [int(site.run("date", "+%s").stdout) for site in (east, north, south)]
    expect(min(times[1] - times[0], times[2] - times[1]) > 3500, f"the clocks agree: {times}")
    with supervised(sites, start=False):
        north.start()
        south.start()
        token = north.fedjury("invite").strip()
        east.fedjury("join", token, "--data", folder / "data" / "holdout.npz")
        east.start()
        job = north.submit(rounds=3).id
        east.fedjury("approve")
        finish(sites, job, 3)
        _expect_every_update(north, job)
        east.fedjury("members", "--new-keys")
        east.fedjury("invite", "--name", "west")
        motion = until(lambda: south.status().motions, "south to hear of the motion")[0]
        expect("is carried" in south.fedjury("members", "--vote", motion.id), "the vote failed")
    return {"seconds between the clocks": [times[1] - times[0], times[2] - times[1]]}


def endurance(folder: Path, rounds: int = 200) -> dict[str, object]:
    """Each process's memory and descriptors, after each quarter of a job."""
    sites = make_sites(folder, NAMES)
    with supervised(sites):
        job = sites[0].submit(rounds=rounds).id
        samples = []
        for round in (rounds // 4, rounds // 2, 3 * rounds // 4, rounds - 3):
            sites[0].await_round(job, round)
            samples.append({k: v for site in sites for k, v in _usage(site).items()})
        finish(sites, job, rounds)
    for process, (memory, descriptors) in samples[0].items():
        memory_then, descriptors_then = samples[-1][process]
        expect(memory_then < memory + MOST_GROWTH_MIB, f"{process} grew: {samples}")
        expect(descriptors_then < descriptors + 5, f"{process} leaks descriptors: {samples}")
    return {process: [sample[process] for sample in samples] for process in samples[0]}


def _usage(site: DrillSite) -> dict[str, tuple[float, int]]:
    """Resident MiB and open descriptors."""
    children = Path(f"/proc/{site.pid}/task/{site.pid}/children").read_text().split()
    usage = {}
    for name, pid in ((site.name, site.pid), (f"{site.name}'s worker", int(children[0]))):
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        memory = round(pages * os.sysconf("SC_PAGE_SIZE") / 2**20, 1)
        usage[name] = (memory, len(os.listdir(f"/proc/{pid}/fd")))
    return usage
