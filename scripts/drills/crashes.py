"""kill -9, in every phase of a round."""

import shutil
import signal
import time
from collections import Counter
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from fedjury.node.launcher.processes import read_history
from fedjury.scripts.drills import failpoints
from fedjury.scripts.drills.sites import DrillSite, expect, finish, make_sites, supervised, until

ROLES = {
    "host": ["trainer", "tester"],
    "aggregator": ["trainer", "tester", "aggregator"],
    "trainer": ["trainer"],
    "tester": ["tester", "aggregator"],
}
"""Of two aggregators, the first leads the odd rounds."""
EVERY_CRASH = (
    *((victim, phase) for victim in ROLES for phase in failpoints.PHASES),
    ("all", "testing"),
    ("all", "recording"),
)
FAILOVER_SECONDS = 10


def _add_failpoints(sites: Sequence[DrillSite], folder: Path) -> None:
    for site in sites:
        site.options = failpoints.OPTIONS
        site.environment[failpoints.FOLDER] = str(folder)


def crashes(folder: Path, plan: Sequence[tuple[str, str]] = EVERY_CRASH) -> dict[str, object]:
    """One crash every other round. The models must be those of a run with none."""
    sites = make_sites(folder / "crashed", list(ROLES))
    shutil.copytree(folder / "crashed", folder / "calm")
    calm = [DrillSite(folder / "calm" / name) for name in ROLES]
    rounds = 2 * len(plan) - 1
    participants = {name: {"roles": roles} for name, roles in ROLES.items()}
    submit = partial(DrillSite.submit, rounds=rounds, sites=participants, grace=600)
    with supervised(calm):
        job = submit(calm[0]).id
        undisturbed = finish(calm, job, rounds)
    expect(len(set(undisturbed)) == rounds, "a round left the model as it was")

    _add_failpoints(sites, folder)
    with supervised(sites):
        for number, (who, phase) in enumerate(plan):
            # The round after a crash waits for the victim's work, so this one has not begun.
            round, victims = 2 * number + 1, [s for s in sites if who in ("all", s.name)]
            failpoints.arm(folder, round, phase, [s.pid for s in victims], signal.SIGKILL)
            if number == 0:
                expect(submit(sites[0]).id == job, "the two jobs differ")
            for site in victims:
                until(partial(_is_dead, site), f"{site.name} to die in round {round}, {phase}")
                expect(site.stop() == -signal.SIGKILL, f"{site.name} ended by itself")
            for site in victims:
                kept = site.models(job) if round > 1 else []
                expect(len(kept) >= round - 2, f"{site.name} has lost a committed round")
                expect(kept == undisturbed[: len(kept)], f"{site.name} has other models")
                site.start()
        expect(finish(sites, job, rounds) == undisturbed, "the crashes changed a model")
    return {"crashes": len(plan), "rounds": rounds, "model": undisturbed[-1].hex()}


def releases(folder: Path, phases: Sequence[str] = failpoints.RELEASE_PHASES) -> dict[str, object]:
    """Every site of a private job is killed in each phase. Each charge must buy one release."""
    sites, rounds = make_sites(folder, ["host", "north", "south"]), 2 * len(phases) - 1
    _add_failpoints(sites, folder)
    with supervised(sites):
        for round, phase in zip(range(1, rounds + 1, 2), phases, strict=True):
            failpoints.arm(folder, round, phase, [site.pid for site in sites], signal.SIGKILL)
            if round == 1:
                job = sites[0].submit(rounds=rounds, privacy="private", grace=600).id
            for site in sites:
                until(partial(_is_dead, site), f"{site.name} to die in round {round}, {phase}")
                site.stop()
            for site in sites:
                site.start()
        finish(sites, job, rounds)
    charges = Counter(path.stem.rsplit(" ", 1)[0] for path in folder.glob("*.sent"))
    expect(set(charges.values()) == {1}, f"two releases for one charge: {charges.most_common(1)}")
    expect(len(charges) == len(sites) * (2 * rounds + 1), "a crash cost a site its release")
    return {"crashes": len(sites) * len(phases), "releases": len(charges)}


def _is_dead(site: DrillSite) -> bool:
    return not site.is_alive


def failover(folder: Path) -> dict[str, object]:
    """Seconds from an aggregator's death until another has committed its round."""
    roles = {"host": ROLES["host"], "aggregator": ["aggregator"], "deputy": ROLES["aggregator"]}
    host, victim, _ = sites = make_sites(folder, list(roles), without_data=["aggregator"])
    participants = {name: {"roles": own} for name, own in roles.items()}
    # A frozen process is silent, like a machine that has lost its power.
    faults = [(phase, signal.SIGKILL) for phase in ("recording", "closing", "assigning")]
    seconds: dict[str, object] = {}
    _add_failpoints(sites, folder)
    with supervised(sites):
        for nonce, (phase, fault) in enumerate([*faults, ("assigning", signal.SIGSTOP)]):
            fired = failpoints.arm(folder, 1, phase, [victim.pid], fault)
            job = host.submit(nonce, rounds=1, sites=participants).id
            host.await_round(job, 1)
            took = time.monotonic() - float(fired.read_text())
            seconds[f"{fault.name} while {phase}"] = round(took, 1)
            expect(took < FAILOVER_SECONDS, f"the aggregator was replaced slowly: {seconds}")
            first = read_history(host.home, job).rounds[0]
            expect(first.aggregator == "deputy", f"{first.aggregator} committed the round")
            victim.stop(kill=True)
            victim.start()
            finish(sites, job, 1)
    return seconds
