"""Many replays of one attack, and what came of them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedjury.protocol.evidence import Evidence, Verdict
from fedjury.protocol.judging.jury import Jury
from fedjury.protocol.rules import Judge
from fedjury.roles.attacks.reports import Attack
from fedjury.scripts.judging.replay import Panel, Recording, Round, draw_panel, replay

PANELS = {3: (600, 2), 5: (600, 3), 10: (600, 2), 20: (600, 1), 190: (27, 1)}
"""By number of testers: their usual size, and how many panels make one unit of effort."""


@dataclass(frozen=True)
class Trial:
    """One panel on one recording."""

    data: str
    skew: float
    testers: int
    caught: list[bool]
    """Each liar, after the last round."""
    accused: list[list[bool]]
    """By round: each honest tester."""
    held_out: list[int]
    """By round. All the trainers in a recording are honest."""
    trainers: int
    errors: list[float]
    """By round: how far the pooled accuracy lies from the honest testers' own."""
    bounded: list[bool]
    """By round: within 2 points or, for lies inside the honest range, their weight times it."""
    covered: list[bool]
    """By round: the interval holds the accuracy on the included testers' distribution."""


def run_trials(
    recordings: Iterable[Recording],
    attack: Attack | None,
    rng: np.random.Generator,
    testers: Sequence[int] = tuple(PANELS),
    effort: int = 1,
    rounds: int = 3,
    judge: Judge | None = None,
) -> list[Trial]:
    """With an attack, 30% of the testers lie, or one of three."""
    trials = []
    for recording in recordings:
        for count in testers:
            size, repeats = PANELS[count]
            for _ in range(repeats * (effort if count < 100 else 1)):
                liars = max(3 * count // 10, 1) if attack else 0
                panel = draw_panel(recording, count, size, liars, rng)
                trials.append(_trial(recording, panel, attack, judge or Jury(), rounds, rng))
    return trials


def run_odd_site(
    recordings: Iterable[Recording], rng: np.random.Generator, effort: int
) -> list[Trial]:
    """Nine honest sites that are alike, and one that holds next to one class."""
    trials = []
    for recording in recordings:
        strangers = replace(recording, mixes=recording.mixes[:0])
        for _ in range(effort):
            alike = draw_panel(replace(strangers, skew=100.0), 9, 600, 0, rng)
            odd = draw_panel(replace(strangers, skew=0.02), 1, 600, 0, rng)
            examples = alike.examples | {"odd": odd.examples["t000"]}
            panel = Panel(examples, np.concatenate([alike.mixes, odd.mixes]), frozenset())
            trials.append(_trial(recording, panel, None, Jury(), len(recording.rounds), rng))
    return trials


def _trial(
    recording: Recording,
    panel: Panel,
    attack: Attack | None,
    judge: Judge,
    rounds: int,
    rng: np.random.Generator,
) -> Trial:
    played = list(replay(recording.rounds[:rounds], panel, attack or Attack(), judge, rng))
    verdicts = [verdict for _, verdict in played]
    honest = [name for name in panel.examples if name not in panel.liars]
    errors = [_error(evidence, verdict, panel) for evidence, verdict in played]
    return Trial(
        recording.data,
        recording.skew,
        len(panel.examples),
        caught=[name in verdicts[-1].excluded_testers for name in panel.liars],
        accused=[[name in verdict.excluded_testers for name in honest] for verdict in verdicts],
        held_out=[len(verdict.held_out_trainers) for verdict in verdicts],
        trainers=len(recording.mixes),
        errors=[error for error, _ in errors],
        bounded=[error <= allowed for error, allowed in errors],
        covered=[
            _covered(recording, round, panel, verdict)
            for round, verdict in zip(recording.rounds, verdicts, strict=False)
        ],
    )


def _error(evidence: Evidence, verdict: Verdict, panel: Panel) -> tuple[float, float]:
    """The pooled accuracy's error, and what is allowed. No figure at all is an error of 1."""
    lying = np.array([name in panel.liars for name in evidence.reports])
    reported = np.array([own[0].sums[0] / own[0].examples for own in evidence.reports.values()])
    sizes = np.array([len(panel.examples[name]) for name in evidence.reports])
    low, high = reported[~lying].min(), reported[~lying].max()
    allowed = 0.02
    if np.all((low <= reported[lying]) & (reported[lying] <= high)):
        allowed = max(allowed, sizes[lying].sum() / sizes.sum() * (high - low))
    if not verdict.quality:
        return 1.0, allowed
    truth = np.average(reported[~lying], weights=sizes[~lying])
    return float(abs(verdict.quality["accuracy"].value - truth)), allowed


def _covered(recording: Recording, round: Round, panel: Panel, verdict: Verdict) -> bool:
    if not verdict.quality:
        return False
    by_class = np.bincount(recording.labels, round.results[:, 0, 0]) / np.bincount(recording.labels)
    sizes = [
        len(own) * (name not in verdict.excluded_testers) for name, own in panel.examples.items()
    ]
    truth = np.average(panel.mixes @ by_class, weights=sizes)
    return bool(verdict.quality["accuracy"].low <= truth <= verdict.quality["accuracy"].high)
