"""The tables of docs/judging-results.md. Each function yields lines of Markdown."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from fedjury.protocol.judging.jury import Jury
from fedjury.protocol.judging.published import PublishedJudge
from fedjury.protocol.rules import Judge
from fedjury.roles.attacks.reports import ATTACKS
from fedjury.scripts.judging.federation import Setting, site, sole_holder, split
from fedjury.scripts.judging.poisoning import averaged, judged
from fedjury.scripts.judging.replay import LAYOUTS, Recording
from fedjury.scripts.judging.trials import PANELS, Trial, run_odd_site, run_trials

SKEWS = (0.1, 0.3, 0.7)
BLATANT = ("noise", "constant", "random")
JURIES = (5, 10, 20, 190)
ROUNDS = 8
LATE = 4
LONG = 30
LONG_SKEWS = (0.1, 0.7, 5.0, 50.0)


def table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> Iterator[str]:
    yield f"\n### {title}\n"
    for row in (header, ["---"] * len(header)):
        yield f"| {' | '.join(row)} |"
    for cells in rows:
        yield f"| {' | '.join(map(str, cells))} |"


def percent(flags: Iterable[bool]) -> str:
    every = list(flags)
    return f"{100 * np.mean(every):.1f}" if every else "-"


def caught(trials: Iterable[Trial]) -> str:
    return percent(flag for trial in trials for flag in trial.caught)


def accused(trials: Iterable[Trial]) -> str:
    return percent(flag for trial in trials for flag in np.any(trial.accused, axis=0))


def _slices(trials: Sequence[Trial]) -> Iterator[tuple[str, list[Trial]]]:
    """By one factor at a time. Juries of 3 and of 190 appear in their own rows only."""
    full = [trial for trial in trials if trial.testers not in (3, 190)]
    for data in dict.fromkeys(trial.data for trial in full):
        yield data, [trial for trial in full if trial.data == data]
    for skew in SKEWS:
        yield f"skew {skew}", [trial for trial in full if trial.skew == skew]
    yield "skew 0.1, 5 testers", [t for t in trials if (t.skew, t.testers) == (0.1, 5)]
    for count in sorted({trial.testers for trial in trials}):
        yield f"{count} testers", [trial for trial in trials if trial.testers == count]


def blatant_liars(recordings: Sequence[Recording], rng: np.random.Generator) -> Iterator[str]:
    columns = [dict(_slices(run_trials(recordings, ATTACKS[name], rng))) for name in BLATANT]
    rows = []
    for name in columns[0]:
        every = [trial for column in columns for trial in column[name]]
        counts = sum(len(t.caught) for t in every), sum(len(t.accused[-1]) for t in every)
        rows.append([name, *(caught(column[name]) for column in columns), accused(every), *counts])
    header = ["", *(f"{name} out, %" for name in BLATANT), "honest out, %", "liars", "honest"]
    yield from table("Blatant liars, after round 3", header, rows)


def every_attack(recordings: Sequence[Recording], rng: np.random.Generator) -> Iterator[str]:
    def row(name: str) -> list[object]:
        trials = run_trials(recordings, ATTACKS.get(name), rng, JURIES[:-1])
        mild = [trial for trial in trials if trial.skew > 0.1]
        errors = [100 * error for trial in trials for error in trial.errors]
        return [
            name,
            caught(mild),
            caught(trial for trial in trials if trial.skew == 0.1),
            accused(trials),
            percent(flag for trial in trials for flag in trial.bounded),
            f"{np.mean(errors):.1f}",
            f"{max(errors):.1f}",
        ]

    header = ["attack", "out, %", "at skew 0.1", "honest out, %", "within bound, %"]
    header += ["mean error", "worst error"]
    title = "Every tester attack, at 5, 10 and 20 sites of about 600 examples"
    yield from table(title, header, map(row, ["nobody lies", *ATTACKS]))


def nobody_lies(recordings: Sequence[Recording], rng: np.random.Generator) -> Iterator[str]:
    def row(name: str, trials: Sequence[Trial]) -> list[object]:
        rounds = range(max(len(trial.accused) for trial in trials))
        by_round = [[t for t in trials if r < len(t.accused)] for r in rounds]
        out = [np.mean([f for t in ts for f in t.accused[r]]) for r, ts in enumerate(by_round)]
        held = sum(sum(t.held_out) for t in trials) / sum(
            t.trainers * len(t.held_out) for t in trials
        )
        return [name, len(trials), f"{100 * max(out):.2f}", f"{100 * held:.2f}"]

    longest = max(len(recording.rounds) for recording in recordings)
    trials = run_trials(recordings, None, rng, tuple(PANELS)[:-1], 2, longest)
    trials += run_trials(recordings, None, rng, (190,))
    rows = [row(name, part) for name, part in _slices(trials)]
    odd = run_odd_site(recordings, rng, 3)
    header = ["", "panels", "testers out in the worst round, %", "updates held out, %"]
    yield from table("Nobody lies", header, [*rows, row("one odd site", odd)])
    out = percent(flags[-1] for trial in odd for flags in trial.accused)
    yield f"\nThe odd site itself was out in {out}% of rounds."


def coverage(recordings: Sequence[Recording], rng: np.random.Generator) -> Iterator[str]:
    """One panel's errors persist from round to round, so each panel judges the last one only."""

    def cell(testers: int, skew: float) -> str:
        last = [replace(r, rounds=r.rounds[-1:]) for r in recordings if r.skew == skew]
        repeats = 120 // PANELS[testers][1]
        trials = run_trials(last * repeats, None, rng, (testers,))
        return percent(flag for trial in trials for flag in trial.covered)

    rows = ([f"{count} testers", *(cell(count, skew) for skew in SKEWS)] for count in PANELS)
    title = "How often the 95% interval covers, in %"
    yield from table(title, ["", *(f"skew {skew}" for skew in SKEWS)], rows)


def other_systems(recordings: Sequence[Recording], rng: np.random.Generator) -> Iterator[str]:
    attacks = ("noise", "noise-0.05", "constant", "constant-0.9", "random", "inverted", "tenth")

    def row(name: str, laid: Sequence[Recording], judge: Judge) -> list[object]:
        columns = [run_trials(laid, ATTACKS[lie], rng, (10,), judge=judge) for lie in attacks]
        calm = run_trials(laid, None, rng, (5, 10), rounds=6, judge=judge)
        every = [trial for column in columns for trial in column]
        return [name, *map(caught, columns), accused(every), accused(calm)]

    def rows() -> Iterator[list[object]]:
        for layout in LAYOUTS[1:]:
            laid = [recording.laid_out(layout) for recording in recordings]
            yield row(layout, laid, Jury())
        for judge in (PublishedJudge(), PublishedJudge(delta="learned")):
            yield row(f"{layout}, published ({judge.delta})", laid, judge)

    header = ["reports", *attacks, "honest out", "the same with no liar"]
    yield from table("With less data: % out after round 3, at 10 sites", header, rows())


THREATS = (
    "label-flip",
    "sign-flip",
    "scale",
    "sign-flip-scale",
    "late label-flip",
    "late sign-flip",
    "random-labels",
    "one-label",
    "noise",
    "unchanged",
    "inflated-size",
    "label-flip + shield",
    "sign-flip + shield",
    "honest + frame",
    "honest",
    "balanced",
    "sole holder",
    "sole holder of nothing else",
)


def _job(setting: Setting, skew: float, threat: str, seed: int) -> tuple[float, float, float, int]:
    """Points gained over the honest alone, by us and by plain averaging; bad out; honest out."""
    rng = np.random.default_rng(seed)
    labels = setting.corpus.train_labels
    holdings = split(labels, setting.trainers, skew, rng)
    if threat.startswith("sole"):
        holdings = sole_holder(holdings, labels, nothing_else=threat.endswith("else"))
    chosen = [site(n) for n in rng.choice(len(holdings), 3 * len(holdings) // 10, replace=False)]
    start = LATE if threat.startswith("late") else 1
    conduct, _, lie = threat.removeprefix("late ").partition(" + ")
    conducts = dict.fromkeys(chosen, conduct)
    bad = [] if conduct.startswith(("honest", "balanced", "sole")) else chosen
    liars = dict.fromkeys(chosen, ATTACKS[lie]) if lie else {}
    ours = judged(setting, holdings, seed, ROUNDS, conducts, liars, start)
    plain = averaged(setting, holdings, seed, ROUNDS, conducts, start=start)
    alone = averaged(setting, holdings, seed, ROUNDS, conducts, bad) if bad else plain
    third = ours.verdicts[start + 1].held_out_trainers
    out = len(set(bad) & set(third)) / len(bad) if bad else np.nan
    wronged = {name for verdict in ours.verdicts for name in verdict.held_out_trainers} - set(bad)
    return 100 * (ours.accuracy - alone), 100 * (plain - alone), 100 * out, len(wronged)


def harmful_trainers(setting: Setting, seeds: Sequence[int]) -> Iterator[str]:
    def cell(skew: float, threat: str) -> str:
        if threat.startswith("sole") and skew != SKEWS[-1]:
            return ""
        jobs = np.array([_job(setting, skew, threat, seed) for seed in seeds])
        ours, plain, out, _ = jobs.mean(axis=0)
        text = f"{ours:+.1f}" if np.isnan(out) else f"{ours:+.1f} ({plain:+.1f}), {out:.0f}% out"
        return text + (f", **{jobs[:, 3].sum():.0f} honest**" if jobs[:, 3].any() else "")

    cells = {(threat, skew): cell(skew, threat) for threat, skew in product(THREATS, SKEWS)}
    rows = ([threat, *(cells[threat, skew] for skew in SKEWS)] for threat in THREATS)
    title = f"Harmful trainers: {setting.name}, {setting.trainers} sites, {len(seeds)} seeds"
    yield from table(title, ["", *(f"skew {skew}" for skew in SKEWS)], rows)


def long_jobs(settings: Sequence[Setting], seeds: Sequence[int]) -> Iterator[str]:
    def cell(setting: Setting, skew: float) -> str:
        labels, testers, updates = setting.corpus.train_labels, [], []
        for seed in seeds:
            holdings = split(labels, setting.trainers, skew, np.random.default_rng(seed))
            for verdict in judged(setting, holdings, seed, LONG, {}, {}).verdicts:
                testers += [name in verdict.excluded_testers for name in verdict.reputation]
                updates += [site(n) in verdict.held_out_trainers for n in range(len(holdings))]
        return f"{percent(testers)}, {percent(updates)}"

    rows = (
        [f"{setting.name}, {setting.trainers} sites", *(cell(setting, s) for s in LONG_SKEWS)]
        for setting in settings
    )
    title = f"Honest jobs of {LONG} rounds: % of reports, then of updates, left out"
    yield from table(title, ["", *(f"skew {skew:g}" for skew in LONG_SKEWS)], rows)
