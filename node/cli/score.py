"""`fedjury score`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fedjury.node import score as scoring
from fedjury.node.cli.output import AsJson, say, show_json, show_table
from fedjury.node.runtime.text import listed
from fedjury.node.score import ScoredRound
from fedjury.protocol.evidence import Estimate, Verdict


def score(
    reports: Annotated[
        Path, typer.Argument(help="A CSV file: round,tester,task,kind,examples,correct[,loss].")
    ],
    judge: Annotated[str, typer.Option(help="The judging rule: jury, published or none.")] = "jury",
    as_json: AsJson = False,
) -> None:
    rounds = scoring.score(reports, judge)
    for scored in rounds:
        for note in scored.notes:
            say(f"round {scored.verdict.round}: {note}", stderr=True)
    if as_json:
        show_json({"rounds": [_document(scored) for scored in rounds]})
        return
    _show_rounds([scored.verdict for scored in rounds])
    _show_sites(rounds[-1].verdict)


def _document(scored: ScoredRound) -> dict[str, Any]:
    verdict = scored.verdict
    accuracy = verdict.quality.get("accuracy")
    return {
        "round": verdict.round,
        "accuracy": accuracy.value if accuracy else None,
        "excluded_testers": list(verdict.excluded_testers),
        "held_out_trainers": list(verdict.held_out_trainers),
        "unused_updates": verdict.unused_updates,
        "contributions": {name: gain.value for name, gain in verdict.contributions.items()},
        "reasons": {"testers": verdict.excluded_testers, "trainers": verdict.held_out_trainers},
        "quality": verdict.quality,
        "quality_range": verdict.quality_range,
        "site_quality": verdict.site_quality,
        "leave_one_out": verdict.leave_one_out,
        "agreement": verdict.agreement,
        "reputation": verdict.reputation,
        "capped_testers": verdict.capped_testers,
        "credits": verdict.credits,
        "notes": scored.notes,
    }


def _interval(figure: Estimate | None, form: str, scale: float = 1) -> str:
    if figure is None:
        return "-"
    value, low, high = (format(scale * x, form) for x in (figure.value, figure.low, figure.high))
    return f"{value} ({low} to {high})"


def _show_rounds(verdicts: list[Verdict]) -> None:
    show_table(
        "The global model, with 95% intervals",
        ["round", "accuracy", "excluded testers", "unused updates"],
        (
            [
                verdict.round,
                _interval(verdict.quality.get("accuracy"), ".1%"),
                listed(verdict.excluded_testers),
                listed([*verdict.held_out_trainers, *verdict.unused_updates]),
            ]
            for verdict in verdicts
        ),
    )


def _show_sites(verdict: Verdict) -> None:
    remarks = verdict.capped_testers | {
        name: f"excluded: {reason}" for name, reason in verdict.excluded_testers.items()
    }
    show_table(
        f"Testers in round {verdict.round}",
        ["tester", "own accuracy", "agreement", "remark"],
        (
            [
                name,
                f"{own['accuracy']:.1%}",
                f"{verdict.agreement[name]:.2f}" if name in verdict.agreement else "-",
                remarks.get(name, ""),
            ]
            for name, own in verdict.site_quality.items()
        ),
    )
    held = {name: f"held out: {reason}" for name, reason in verdict.held_out_trainers.items()}
    held |= {name: f"unused: {reason}" for name, reason in verdict.unused_updates.items()}
    if verdict.contributions:
        show_table(
            f"Trainers in round {verdict.round}",
            ["trainer", "points of accuracy added", "remark"],
            (
                [name, _interval(gain, "+.2f", 100), held.get(name, "")]
                for name, gain in verdict.contributions.items()
            ),
        )
