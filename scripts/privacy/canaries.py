"""An audit of ε on real daemons, by canaries.

A coin decides whether the audited site holds each canary, a made-up patient who stands out as
much as any can. A peer guesses the coins from what it receives. The better it guesses, the larger
ε must be (Steinke, Nasr and Jagielski, "Privacy Auditing with One (1) Training Run", 2023).
"""

import argparse
import asyncio
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import msgspec
import numpy as np
from scipy.optimize import brentq
from scipy.special import expit
from scipy.stats import binom

from fedjury.node.admin.commands import SubmitJob
from fedjury.node.admin.draft import Draft
from fedjury.node.config.home import Home
from fedjury.node.launcher.homes import make_homes
from fedjury.node.launcher.processes import Daemon, await_job, read_history, running
from fedjury.node.store.database import Store
from fedjury.node.store.history import JobHistory, open_records
from fedjury.protocol.codec import decode
from fedjury.protocol.job import Job
from fedjury.protocol.messages import Message, Report
from fedjury.protocol.privacy.accounting import DELTA, MAX_EPSILON, epsilon_of
from fedjury.protocol.privacy.budget import Budget
from fedjury.protocol.tensors import Array
from fedjury.scripts.privacy import canary_sites
from fedjury.scripts.privacy.peer import steps

PEER, AUDITED = "site-0", "site-1"
SITES = canary_sites.__name__
WORKLOADS = {"canaries": f"{SITES}:Canaries"}
RISK = 0.05
GUESSED = (0.1, 0.4, 0.8)
"""Shares of the canaries, the surest first. Each try takes its part of the risk."""


@dataclass(frozen=True)
class Finding:
    stated: float
    bound: float
    """The ε that the guesses prove, but for `RISK`."""
    estimate: float
    """The ε of Gaussian noise that would part the two kinds of canary as far as they are parted."""

    @classmethod
    def of(cls, stated: float, scores: Array, held: Array) -> "Finding":
        """A higher score speaks for a canary's being held."""
        ranked, bounds = held[np.argsort(scores, kind="stable")], []
        for share in GUESSED:
            each = int(share * len(held) / 2)
            right = int((~ranked[:each]).sum() + ranked[len(held) - each :].sum())
            bounds.append(lower_bound(len(held), 2 * each, right, RISK / len(GUESSED)))
        gap = max(0.0, scores[held].mean() - scores[~held].mean())
        variance = (scores[held].var() + scores[~held].var()) / 2
        bare = variance <= gap**2 * 1e-6  # Then what is left is rounding.
        return cls(stated, max(bounds), np.inf if bare else epsilon_of(gap**2 / variance))


def lower_bound(canaries: int, guesses: int, right: int, risk: float) -> float:
    """The largest ε that so many right guesses refute."""

    def excess(epsilon: float) -> float:
        chance, fewer = expit(epsilon), np.arange(1, right + 1)
        tail = binom.sf(right - 1, guesses, chance)
        near = (np.cumsum(binom.pmf(right - fewer, guesses, chance)) / fewer).max(initial=0)
        return float(tail + 2 * canaries * DELTA * near - risk)

    return float(brentq(excess, 0, 30)) if excess(0) < 0 else 0.0


def write_sites(folder: Path, held: Array, rows: int, held_out: bool) -> list[Path]:
    """The peer's file and the audited site's. The peer's two patients are no canaries."""
    paths = [folder / f"{name}.npz" for name in (PEER, AUDITED)]
    np.savez(paths[0], patients=len(held) + np.arange(2), held_out=False)
    np.savez(paths[1], patients=np.repeat(np.flatnonzero(held), rows), held_out=held_out)
    return paths


def draft(canaries: int, **more: Any) -> dict[str, Any]:
    settings = {"classes": 2, "shape": [canaries + 2], "center": [0], "spread": [1]}
    return {"workload": "canaries", "settings": settings, **more}


def from_updates(models: Path, history: JobHistory, held: Array) -> Finding:
    """A canary that is trained on draws its own input's weights towards its class."""
    pairs = steps(models, history, AUDITED)
    moved = np.sum([new["head.weight"] - base["head.weight"] for base, new in pairs], 0)
    scores = (moved[1] - moved[0])[: len(held)] * (np.arange(len(held)) % 2 * 2 - 1)
    return Finding.of(epsilon_of(history.job.privacy_cost), scores, held)


def crafting(canaries: int) -> dict[str, Any]:
    """A job with a round for each canary. Its ε is the largest, to leave something for each."""
    sites = {PEER: {"roles": ["trainer", "aggregator"]}, AUDITED: {"roles": ["tester"]}}
    return draft(canaries, rounds=canaries, epsilon=MAX_EPSILON, sites=sites)


def from_reports(store: Store, job: Job, held: Array) -> Finding:
    """The guess rests on one release, how the site scores the update, and is held to its cost."""
    scores = []
    for round in range(1, len(held) + 1):
        sent = (decode(cast(type[Message], Message), e.body) for e in store.messages(job.id, round))
        [report] = (message for message in sent if isinstance(message, Report))
        # The third task is the model without the update; or with it, once it has gone unused.
        earlier = store.outcomes(job.id)[round - 2] if round > 1 else None
        sign = 1 if earlier and PEER not in earlier.verdict.weights else -1
        scores.append(sign * (report.tallies[2].details.score or 0))
    costs = Budget.of(job).report(1, last=False)
    assert costs
    return Finding.of(epsilon_of(costs.harm), np.array(scores, float), held)


async def on_daemons(
    folder: Path, paths: Sequence[Path], adversaries: Sequence[str], job: dict[str, Any]
) -> tuple[Home, JobHistory]:
    """Run the job, and return what the peer is left with."""
    homes = {name: Home(folder / name) for name in (PEER, AUDITED)}
    await make_homes(
        {
            name: (home, {"threads": 1, "data": {"main": str(path)}, "workloads": WORKLOADS})
            for (name, home), path in zip(homes.items(), paths, strict=True)
        }
    )
    daemons = [
        Daemon(home, "--adversary", adversary and f"{SITES}:{adversary}")
        for home, adversary in zip(homes.values(), adversaries, strict=True)
    ]
    with running(daemons):
        submitted = await daemons[0].request(SubmitJob(msgspec.convert(job, Draft), b""), Job)
        await await_job(daemons, submitted.id)
    return homes[PEER], read_history(homes[PEER], submitted.id)


def audit_updates(folder: Path, held: Array, rows: int, adversary: str) -> Finding:
    paths, job = write_sites(folder, held, rows, False), draft(len(held), rounds=3)
    home, history = asyncio.run(on_daemons(folder, paths, ("", adversary), job))
    return from_updates(Path(home.worker_setup().models), history, held)


def audit_reports(folder: Path, held: Array, rows: int, adversary: str) -> Finding:
    paths, job = write_sites(folder, held, rows, True), crafting(len(held))
    home, history = asyncio.run(on_daemons(folder, paths, ("Crafter", adversary), job))
    with open_records(home) as (store, _):
        return from_reports(store, history.job, held)


AUDITS = {"updates": (audit_updates, 2000), "reports": (audit_reports, 150)}
"""Each with its number of canaries."""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("release", choices=AUDITS)
    parser.add_argument("--rows", type=int, default=1, help="of each canary")
    options = parser.parse_args()
    audit, count = AUDITS[options.release]
    held = np.random.default_rng().random(count) < 0.5
    for name, adversary in (("as it is", ""), ("without noise", "Noiseless")):
        with tempfile.TemporaryDirectory(prefix="fedjury-") as folder:
            found = audit(Path(folder), held, options.rows, adversary)
        print(
            f"{name}: ε is stated as {found.stated:.2f}, shown to be at least {found.bound:.2f}, "
            f"and estimated as {found.estimate:.3g}",
            flush=True,
        )


if __name__ == "__main__":
    main()
