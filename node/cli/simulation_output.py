"""Simulations and replays, as people read them."""

from collections.abc import Iterator, Sequence
from statistics import median_low

from fedjury.node.cli.output import figure, say, show_table
from fedjury.node.runtime.text import listed
from fedjury.node.simulation.results import Results
from fedjury.node.simulation.summary import Detection, RoundSummary, Summary, turns_out

MAX_ROUNDS = 20
MAX_REASONS = 12


def show(results: Results) -> None:
    _show_summary(results.summaries[0])
    if len(results.summaries) > 1 or results.divergences[0] is not None:
        show_comparison(results.summaries)
    for summary, round in zip(results.summaries, results.divergences, strict=True):
        if round is not None:
            say(
                f"The judge {summary.judge_name} would have averaged other updates in "
                f"round {round}; to see the model that it leads to, run a scenario under it."
            )


def _show_summary(summary: Summary) -> None:
    rounds = summary.rounds
    # Every so many, but never without the last.
    shown = rounds[:: -(-len(rounds) // MAX_ROUNDS)]
    show_table(
        f"Rounds: {summary.metric} of the model under test, judged by {summary.judge_name}",
        (
            "round",
            "testers",
            "pooled",
            "honest testers",
            "hold-out",
            "excluded",
            "held out",
            "unused",
        ),
        map(_round, (*shown, rounds[-1]) if shown[-1] is not rounds[-1] else shown),
    )
    show_table(
        "Planted against caught. A turn is one site's report or update in one round",
        ("attack", "role", "sites", "accused", "median first round", "turns accused", "unused"),
        (_detection(found) for found in summary.catches if found.attack or found.turns),
    )
    if first := sorted(_false_positives(summary))[:MAX_REASONS]:
        title = f"Honest sites that were accused: the first {len(first)}"
        show_table(title, ("round", "site", "role", "why"), first)
    if summary.final_holdout is not None:
        say(f"Final {summary.metric} on the hold-out: {figure(summary.final_holdout)}")


def show_comparison(summaries: Sequence[Summary]) -> None:
    show_table(
        "Judges on the same reports: the share of turns left out, and the largest pooled error",
        ("judge", "liars", "honest testers", "harmful trainers", "honest trainers", "error"),
        (
            (
                summary.judge_name,
                *(
                    _share_out(summary, side, planted)
                    for side in ("tester", "trainer")
                    for planted in (True, False)
                ),
                _error(summary),
            )
            for summary in summaries
        ),
    )


def _error(summary: Summary) -> str:
    gaps = summary.rounds_without_figure
    return figure(summary.largest_error) + f", no figure in {gaps} rounds" * bool(gaps)


def _round(round: RoundSummary) -> tuple[object, ...]:
    return (
        round.round,
        round.testers,
        figure(round.pooled.value if round.pooled else None),
        figure(round.honest),
        figure(round.holdout),
        _names(list(round.excluded_testers)),
        _names(list(round.held_out_trainers)),
        _names(list(round.unused_updates)),
    )


def _names(names: Sequence[str]) -> str:
    return f"{len(names)} sites" if len(names) > 2 else listed(names) or "-"


def _detection(detection: Detection) -> tuple[object, ...]:
    return (
        detection.attack or "(honest)",
        detection.side,
        len(detection.sites),
        len(detection.first_out),
        median_low(detection.first_out.values()) if detection.first_out else "-",
        f"{detection.turns_out} of {detection.turns}",
        detection.turns_unused,
    )


def _false_positives(summary: Summary) -> Iterator[tuple[int, str, str, str]]:
    rounds = {round.round: round for round in summary.rounds}
    for detection in summary.catches:
        for name, number in () if detection.attack else detection.first_out.items():
            round = rounds[number]
            reasons = (
                round.excluded_testers if detection.side == "tester" else round.held_out_trainers
            )
            yield number, name, detection.side, reasons[name]


def _share_out(summary: Summary, side: str, planted: bool) -> str:
    out, turns = turns_out([summary], side, planted)
    return f"{out / turns:.1%}" if turns else "-"
