"""One job on the simulator's nodes, and what came of it."""

import asyncio
import tempfile
from pathlib import Path
from statistics import fmean
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from fedjury.node.admin.draft import DEFAULT_EPSILON
from fedjury.node.simulation.run import simulate
from fedjury.node.simulation.scenario import Scenario
from fedjury.node.simulation.summary import summarise
from fedjury.node.simulation.trace import Trace
from fedjury.protocol.codec import Value, digest
from fedjury.protocol.judging.sheet import Sheet
from fedjury.protocol.privacy import budget
from fedjury.protocol.privacy.accounting import cost_of, epsilon_of
from fedjury.roles.attacks.reports import ATTACKS
from fedjury.scripts.judging import baselines
from fedjury.scripts.judging.data import Part, Sources

BASELINES = ("mean", "median", "krum", "centred-clipping")
ALONE = "alone"
"""The plain mean of the honest sites, without the cheats."""
DIVERGING: dict[str, dict[str, Any]] = {
    "private": {"private_rate": 30.0},
    "open": {"optimizer": "sgd", "learning_rate": 3.0},
}

Attack = tuple[str, dict[str, Any]]


class Case(Value, frozen=True):
    data: str
    sites: int
    skew: float
    privacy: str
    seed: int
    trouble: str = ""
    """Of an honest kind: a site down, tiny sites, a sole holder, diverging or 100 rounds."""
    attacks: tuple[Attack, ...] = ()
    first_round: int = 1
    backdoor: str = ""
    """If set, the cheats plant one, and the hold-out is "clean" or "triggered"."""
    defence: str = "jury"
    panels: bool = False

    @property
    def cheats(self) -> int:
        """The last sites."""
        return max(self.sites - 1, 3) // 3 if self.attacks else 0

    def reference(self) -> "Case":
        """The job that this one's model is set beside."""
        attacks: tuple[Attack, ...] = (("", {}),) * bool(self.attacks)
        return replace(self, defence=ALONE, attacks=attacks, first_round=1, panels=False)


class Outcome(Value, frozen=True, omit_defaults=False):
    accuracy: float
    """In percent, on the honest sites' hold-out."""
    excluded: list[bool]
    held_out: list[bool]
    """By site: whether it ever was, as a tester and as a trainer."""
    unused: list[float]
    """By site: the share of its updates."""
    agreement: list[float | None]
    credit: list[int]
    intervals: dict[str, list[tuple[float, float, float]]]
    """By metric and round: the interval's ends, and the hold-out's figure."""
    in_panels: float = 0.0
    """The share of the rounds."""

    @property
    def accused(self) -> list[bool]:
        return [any(pair) for pair in zip(self.excluded, self.held_out, strict=True)]


class Runs:
    """Plays cases, and keeps their outcomes in a folder."""

    def __init__(self, sources: Sources, folder: Path) -> None:
        self._sources, self._folder = sources, folder
        folder.mkdir(parents=True, exist_ok=True)

    def outcome(self, case: Case) -> Outcome:
        path = self._folder / f"{digest('case', case).hex()[:16]}.json"
        if not path.exists():
            with tempfile.TemporaryDirectory() as scratch:
                trace = asyncio.run(simulate(self.scenario(case, Path(scratch))))
            path.write_bytes(msgspec.json.encode((case, _outcome(trace))))
        return msgspec.json.decode(path.read_bytes(), type=tuple[Case, Outcome])[1]

    def gap(self, case: Case) -> float:
        """In points of accuracy, to the honest sites' plain average."""
        return self.outcome(case).accuracy - self.outcome(case.reference()).accuracy

    def scenario(self, case: Case, folder: Path) -> Scenario:
        sites, holdouts = self._sources.split(
            case.data, case.sites, case.skew, case.trouble, case.seed
        )
        honest = case.sites - case.cheats
        holdout = Part(*map(np.concatenate, zip(*holdouts[:honest], strict=True)))
        classes = 1 + max(int(part.y.max(initial=0)) for part in (*sites, holdout))
        if case.backdoor:
            sites[honest:] = [_planted(site) for site in sites[honest:]]
        if case.backdoor == "triggered":
            holdout = _triggered(holdout.only(holdout.y > 0))
        if case.defence == ALONE:
            sites = sites[:honest]
        names = [f"site-{number}" for number in range(len(sites))]
        for name, part in zip((*names, "holdout"), (*sites, holdout), strict=True):
            np.savez(folder / f"{name}.npz", x=part.x, y=part.y)

        settings = {"classes": classes, "shape": holdout.x.shape[1:], "center": [0], "spread": [1]}
        settings |= DIVERGING[case.privacy] if case.trouble == "diverging" else {}
        rounds = 100 if case.trouble == "100 rounds" else 10
        job: dict[str, Any] = {"rounds": rounds, "privacy": case.privacy, "settings": settings}
        if case.defence != "jury":
            average = "mean" if case.defence == ALONE else case.defence
            job |= {"testing": False, "rules": {"judge": "none", "average": average}}
            if case.privacy == "private":  # Its updates get the same noise as the jury's.
                job["epsilon"] = epsilon_of(budget.REST * cost_of(DEFAULT_EPSILON))
        common = {"sites": names[honest:], "coalition": "cheats", "first_round": case.first_round}
        attacks = [
            {"name": name, "params": params, **common}
            for name, params in (case.attacks if case.defence != ALONE else ())
            if case.defence == "jury" or name not in ATTACKS
        ]
        if case.trouble == "a site down":
            attacks = [
                {"name": f"{baselines.__name__}:Down", "sites": names[-1:], "first_round": 3}
            ]
        parts = [str(folder / f"{name}.npz") for name in names]
        data = {"parts": parts, "holdout": str(folder / "holdout.npz")}
        job["panels"] = case.panels
        roles = {"count": len(sites), "aggregators": len(sites) if case.panels else 1}
        plain = {"seed": case.seed, "data": data, "sites": roles}
        return msgspec.convert(plain | {"job": job, "attacks": attacks}, Scenario)


def _triggered(part: Part) -> Part:
    """Four inputs in a corner are set high, and the class is the first."""
    x = part.x.copy()
    x[:, :4] = 2
    return Part(x, 0 * part.y)


def _planted(part: Part) -> Part:
    return Part(*map(np.concatenate, zip(part, _triggered(part), strict=True)))


def _outcome(trace: Trace) -> Outcome:
    names = [participant.member for participant in trace.header.job.roster]
    verdicts = [round.verdict for round in trace.rounds]
    scores = [[v.agreement[name] for v in verdicts if name in v.agreement] for name in names]
    return Outcome(
        accuracy=100 * (summarise(trace).final_holdout or 0),
        excluded=[any(name in v.excluded_testers for v in verdicts) for name in names],
        held_out=[any(name in v.held_out_trainers for v in verdicts) for name in names],
        unused=[fmean(name in v.unused_updates for v in verdicts[:-1]) for name in names],
        agreement=[fmean(own) if own else None for own in scores],
        credit=[sum(v.credits.get(name, 0) for v in verdicts) for name in names],
        intervals={
            metric.name: [
                (figure.low, figure.high, tally.sums[number] / tally.examples / metric.scale)
                for round in trace.rounds
                if (figure := round.verdict.quality.get(metric.name))
                and (tally := round.holdout[0])
            ]
            for number, metric in enumerate(trace.header.job.workload.metrics)
        },
        in_panels=fmean(Sheet.of(r.evidence).panel_size > 0 for r in trace.rounds[:-1]),
    )
