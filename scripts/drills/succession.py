"""The ledger's host is lost for good, and the others go on."""

import json
import shutil
import time
from pathlib import Path

from fedjury.scripts.drills.sites import expect, finish, make_sites, supervised, until


def lost_host(folder: Path, rounds: int = 8) -> dict[str, object]:
    """Two commands move the ledger in mid-job, and two more remove its host."""
    host, north, south = sites = make_sites(folder, ["host", "north", "south"])
    with supervised(sites):
        job = host.submit(rounds=rounds, privacy="private").id
        south.await_round(job, 3)
        host.stop(kill=True)
        shutil.rmtree(host.home.folder)
        until(lambda: "host" in south.status().offline, "south to miss the host")
        kept = south.models(job)
        expect(len(kept) < rounds - 1, "the job had all but ended")
        alone = json.loads(north.fedjury("move", "--to", "north", "--json"))
        expect(not alone["moved"], "one of three has moved the federation")
        began = time.monotonic()
        south.fedjury("move", "--to", "north")
        until(lambda: south.home.membership().moves, "south to move")
        moved = time.monotonic() - began
        south.await_round(job, len(kept) + 2)
        resumed = time.monotonic() - began
        expect(finish([north, south], job, rounds)[: len(kept)] == kept, "a round was lost")
        for site in (north, south):
            site.fedjury("members", "--remove", "host")
        for site in (north, south):
            audit = json.loads(site.fedjury("audit", "--json"))
            expect(audit["jobs"][0]["global_models"] == rounds + 1, "the audit skipped a round")
            expect(not site.status().jobs[0].faults, f"{site.name} accuses a member")
        members = json.loads(south.fedjury("members", "--json"))["members"]
        expect(members[0]["state"] == "removed", "the host is still a member")
    return {"kept": len(kept), "seconds to move": round(moved, 1), "to go on": round(resumed, 1)}
