"""Three sites, each on a machine of its own as far as the network can tell."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedjury.node.demo.digits import partition_digits
from fedjury.scripts.drills.namespaces import Switch, network
from fedjury.scripts.drills.sites import DrillSite, expect, finish, supervised, until

JOB = """\
name = "digits"
rounds = {rounds}

[settings]
classes = 10
"""


@contextmanager
def _by_the_manual(folder: Path, job_file: str) -> Iterator[tuple[list[DrillSite], Switch, bytes]]:
    """The eleven commands of docs/operating.md."""
    north, south, east = sites = [DrillSite(folder / name) for name in ("north", "south", "east")]
    data = partition_digits(folder / "data", 3, 0).sites
    (folder / "job.toml").write_text(job_file)
    with network(sites) as switch, supervised(sites, start=False):
        north.fedjury("init", "--address", "10.0.0.1", "--data", data[0])
        north.start()
        tokens = [north.fedjury("invite").strip() for _ in range(2)]
        south.fedjury("join", tokens[0], "--address", "10.0.0.2", "--data", data[1])
        south.start()
        east.fedjury("join", tokens[1], "--data", data[2])
        east.start()
        job = north.fedjury("submit", folder / "job.toml").split("--job ")[1].strip()
        south.fedjury("approve", "--job", job)
        approved = json.loads(east.fedjury("approve", "--json"))
        yield sites, switch, bytes.fromhex(approved["id"])


def manual(folder: Path) -> dict[str, object]:
    """From nothing to a finished job, with one site that has no open port."""
    began = time.monotonic()
    with _by_the_manual(folder, JOB.format(rounds=3)) as (sites, _, job):
        models = finish(sites, job, 3)
        listening = sites[2].run("ss", "-Hltn").stdout.splitlines()
        expect(all("127.0.0.1:" in line for line in listening), f"east listens: {listening}")
        for site in sites:
            status = site.fedjury("status")
            expect("finished after 3 rounds" in status and models[-1].hex() in status, status)
    return {"seconds": round(time.monotonic() - began)}


def partition(folder: Path) -> dict[str, object]:
    """Cut off a site, and then the ledger's host. Rounds go on without the one, not the other."""
    rounds = 30
    with _by_the_manual(folder, "grace = 3\n" + JOB.format(rounds=rounds)) as (sites, switch, job):
        north, south, _ = sites
        south.await_round(job, 1)
        switch.cut(south)
        north.await_round(job, south.rounds_done(job) + 3)
        until(lambda: "No link to south" in north.fedjury("status"), "north to miss south")
        switch.reconnect(south)
        south.await_round(job, north.rounds_done(job))
        switch.cut(north)
        until(lambda: "ledger is unavailable" in south.fedjury("status"), "south to say why")
        stalled_at = north.rounds_done(job)
        expect(stalled_at < rounds, "the job ended before the second cut")
        # At most a round that the ledger had committed before the cut can still end.
        expect(south.rounds_done(job) <= stalled_at + 1, "rounds went on without the ledger")
        switch.reconnect(north)
        reconnected = time.monotonic()
        south.await_round(job, stalled_at + 1)
        resumed = time.monotonic() - reconnected
        finish(sites, job, rounds)
    return {"seconds from mending to the next round": round(resumed, 1)}
